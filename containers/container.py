"""The wiring. Nothing here is a singleton, so an override reaches all that is built after it."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from dependency_injector.providers import Callable, Factory, Object, Provider, Selector

from ..app.cache.devices.device import CacheDevice
from ..app.cache.initializers import Initializer
from ..app.cache.stores.store import RowStore
from ..app.cost.ledger import Ledger
from ..app.cost.measurements import CostMeasurement
from ..app.cost.timing import CostMiddleware
from ..app.kernels.aggregation.kernel import AggregationKernel
from ..app.kernels.optimizers.kernel import OptimizerKernel
from ..app.kernels.params_info import serves
from ..app.messages.task import Task
from ..app.pool import Pool
from ..app.rounds import hooks
from ..app.rounds.dispatcher import Dispatcher
from ..app.rounds.job import Job
from ..app.rounds.kernels import RoundKernel
from ..app.rounds.protocols import Protocol
from ..app.service.identity import Authenticator, by_claim, by_token
from ..app.service.tokens import Tokens
from ..app.simulation.executors.executor import Blueprint, Executor
from ..app.simulation.simulation import Simulation, first_model
from ..app.split.operators.info import OperatorInfo
from ..app.stages.pipeline import Pipeline, chosen_stages
from ..app.stages.stage import Stage
from ..app.state.store import Store
from ..app.tensors.model import Model
from ..config.loading import Source, load
from ..config.settings import Settings
from .base import Instance, TypedContainer, rewire
from .cache import DEVICES, INITIALIZERS, ROW_STORES, DeviceSelector
from .checked import CheckedSettings, Setting, owner, unchosen
from .costs import MEASUREMENTS
from .executors import EXECUTORS, blueprint_of
from .family import Family
from .inspection import description
from .kernels import AGGREGATIONS, OPTIMIZERS
from .matched import MatchedSelector, Matcher
from .references import deferred
from .rounds import PROTOCOLS, ROUND_KERNELS
from .split import OPERATOR_INFOS
from .stages import COMPRESSIONS, CORRECTIONS, MECHANISMS
from .tasks import TASKS, chosen_task

if TYPE_CHECKING:
    from ..app.aggregator.aggregator import Aggregator
    from ..app.cache.table import Table
    from ..app.service.service import Service
    from ..app.split.session import SplitSession
    from ..app.split.splitter import Splitter


class Container(TypedContainer):
    """Every part of Kernelyard, as its `settings` choose them."""

    instance_type = Instance
    __init_subclass__ = classmethod(rewire)

    settings: Provider[Settings] = Object(Settings())
    checked: Provider[Settings] = CheckedSettings()

    # What a host or a test takes over.
    aggregation_matcher: Provider[Matcher] = Object(serves)
    optimizer_matcher: Provider[Matcher] = Object(serves)
    clock: Provider[hooks.Clock] = Object(time.monotonic)
    selection: Provider[hooks.Selection] = Object(hooks.select_at_random)
    plan: Provider[hooks.Planner] = Callable(hooks.fixed_plan, checked)
    on_commit: Provider[hooks.OnCommit] = Object(hooks.ignore_commit)
    tokens: Provider[Tokens] = Factory(Tokens, checked)
    authenticator: Provider[Authenticator] = Selector(
        Setting(checked, "server.auth"), token=Callable(by_token, tokens), none=Object(by_claim)
    )

    # The families.
    ps_cache: DeviceSelector[CacheDevice] = DeviceSelector(
        Setting(checked, "device"), DEVICES, interface=CacheDevice
    )
    aggregation_kernels: MatchedSelector[AggregationKernel] = MatchedSelector(
        aggregation_matcher, AGGREGATIONS, interface=AggregationKernel, chosen=Setting(checked, "aggregation")
    )
    optimizer_kernels: MatchedSelector[OptimizerKernel] = MatchedSelector(
        optimizer_matcher, OPTIMIZERS, interface=OptimizerKernel, chosen=Setting(checked, "optimizer")
    )
    round_kernels: Family[RoundKernel] = Family(
        ROUND_KERNELS, interface=RoundKernel, chosen=Setting(checked, "rounds.extra")
    )
    cost_measurements: Family[CostMeasurement] = Family(
        MEASUREMENTS, interface=CostMeasurement, chosen=Setting(checked, "cost.measurements")
    )
    operator_infos: Family[OperatorInfo] = Family(
        OPERATOR_INFOS, interface=OperatorInfo, chosen=unchosen(checked)
    )
    protocols: Family[Protocol] = Family(PROTOCOLS, interface=Protocol, chosen=Setting(checked, "protocol"))
    compressions: Family[Stage] = Family(
        COMPRESSIONS, interface=Stage, chosen=Setting(checked, "compression")
    )
    corrections: Family[Stage] = Family(CORRECTIONS, interface=Stage, chosen=Setting(checked, "correction"))
    mechanisms: Family[Stage] = Family(MECHANISMS, interface=Stage, chosen=Setting(checked, "privacy"))
    tasks: Family[Task] = Family(TASKS, interface=Task, chosen=Setting(checked, "job.task"))
    executors: Family[Executor] = Family(
        EXECUTORS, interface=Executor, chosen=Setting(checked, "simulation.executor")
    )
    row_stores: Family[RowStore] = Family(ROW_STORES, interface=RowStore, chosen=unchosen(checked))
    initializers: Family[Initializer] = Family(INITIALIZERS, interface=Initializer, chosen=unchosen(checked))

    # What is built from them.
    protocol: Provider[Protocol] = protocols.provider.provided.call(Setting(checked, "protocol.kind"))
    task: Provider[Task] = Callable(chosen_task, checked, tasks.provider)
    first_model: Provider[Model] = Callable(first_model, checked, task.provider)
    stages: Provider[Pipeline] = Callable(chosen_stages, checked, compressions, corrections, mechanisms)
    pool: Provider[Pool] = Factory(Pool, Setting(checked, "compute.threads"))
    ledger: Provider[Ledger] = Factory(Ledger, checked, cost_measurements.provider)
    store: Provider[Store] = Factory(Store, settings=checked)
    aggregator: "Provider[Aggregator]" = Factory(
        deferred("aggregator.aggregator:Aggregator"),
        settings=checked,
        protocol=protocol,
        aggregation_kernels=aggregation_kernels.provider,
        optimizer_kernels=optimizer_kernels.provider,
        pool=pool,
    )
    embedding_table: "Provider[Table]" = Factory(
        deferred("cache.table:Table"),
        settings=checked,
        device=ps_cache,
        optimizer_kernels=optimizer_kernels.provider,
        initializers=initializers.provider,
        row_stores=row_stores.provider,
    )
    splitter: "Provider[Splitter]" = Factory(
        deferred("split.splitter:Splitter", "split"),
        checked,
        operator_infos.provider,
        cost_measurements.provider,
    )
    split_session: "Provider[SplitSession]" = Factory(
        deferred("split.session:SplitSession", "split"), splitter=splitter
    )
    job: Provider[Job] = Factory(
        Job,
        settings=checked,
        protocol=protocol,
        aggregators=aggregator.provider,
        stores=store.provider,
        tables=embedding_table.provider,
        stages=stages,
        ledger=ledger,
        selection=selection,
        planner=plan,
        on_commit=on_commit,
        clock=clock,
        description=Callable(description, owner(checked)).provider,
    )
    dispatcher: Provider[Dispatcher] = Factory(Dispatcher, round_kernels=round_kernels.provider)
    executor: Provider[Executor] = executors.provider.provided.call(
        Setting(checked, "simulation.executor.kind")
    )
    blueprint: Provider[Blueprint] = Callable(blueprint_of, owner(checked))
    simulation: Provider[Simulation] = Factory(
        Simulation, checked, task, job.provider, dispatcher.provider, executor, blueprint.provider
    )
    service: "Provider[Service]" = Factory(
        deferred("service.service:Service"),
        settings=checked,
        first_model=first_model.provider,
        task=task.provider,
        jobs=job.provider,
        dispatchers=dispatcher.provider,
        authenticator=authenticator,
        tokens=tokens,
    )
    cost_middleware: Provider[CostMiddleware] = Factory(CostMiddleware, ledger=ledger)


def build_container(settings: Settings | None = None) -> Container:
    """A container whose choices and options are all checked. It opens nothing."""
    container = Container()
    if settings is not None:
        # Not an override, which `reset_override()` would undo.
        container.settings.set_provides(settings)  # type: ignore[attr-defined]
    container.checked()
    return container


def load_settings(
    *sources: Source, set: Iterable[str] = (), environ: Mapping[str, str] | None = None
) -> Settings:
    """Read files or presets in order, then `KERNELYARD_` variables, then `section.key=value` texts."""
    return load(sources, set, os.environ if environ is None else environ, check_further=build_container)
