# The public names. Type checkers read this file, and so does `__init__.py` when it is imported.

from .app.adapters.flower import FlowerClient as FlowerClient
from .app.adapters.pytorch import TorchModel as TorchModel, TorchTask as TorchTask
from .app.cache.devices.device import CacheDevice as CacheDevice
from .app.cache.initializers import Initializer as Initializer
from .app.cache.modules import Embedding as Embedding, EmbeddingBag as EmbeddingBag
from .app.cache.stores.store import RowStore as RowStore
from .app.client.client import Client as Client
from .app.cost.ledger import split_cost as split_cost
from .app.cost.measurements import CostContext as CostContext, CostMeasurement as CostMeasurement
from .app.errors import (
    KernelyardError as KernelyardError,
    Refusal as Refusal,
    SettingsError as SettingsError,
)
from .app.kernels.aggregation.kernel import (
    CollectingKernel as CollectingKernel,
    StreamingKernel as StreamingKernel,
)
from .app.kernels.optimizers.kernel import OptimizerKernel as OptimizerKernel
from .app.kernels.optimizers.rule import RuleKernel as RuleKernel
from .app.kernels.params_info import ParamsInfo as ParamsInfo, serves as serves
from .app.messages.requests import Reply as Reply, Request as Request, Tensors as Tensors
from .app.messages.task import Share as Share, Task as Task
from .app.messages.training import Evaluation as Evaluation, Plan as Plan, Update as Update
from .app.rounds.hooks import Draw as Draw
from .app.rounds.kernels import RoundKernel as RoundKernel
from .app.rounds.protocols import Protocol as Protocol
from .app.service.identity import Identity as Identity
from .app.simulation.partitions import dirichlet as dirichlet, iid as iid, label_shards as label_shards
from .app.split.operators.info import OperatorInfo as OperatorInfo, Unsplittable as Unsplittable
from .app.split.strategy import SplitOpKey as SplitOpKey, SplitStrategy as SplitStrategy
from .app.stages.stage import Stage as Stage
from .app.state.commit import Commit as Commit
from .app.tensors.spec import TensorSpec as TensorSpec
from .config.options import Options as Options
from .config.settings import Settings as Settings
from .containers.base import TypedContainer as TypedContainer
from .containers.container import (
    Container as Container,
    build_container as build_container,
    load_settings as load_settings,
)
from .containers.family import Family as Family
from .containers.matched import MatchedSelector as MatchedSelector
