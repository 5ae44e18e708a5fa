"""The aggregation and optimizer kernels. Each class lists its own candidates, by dtype and role."""

from ..app.kernels.aggregation.bulyan import Bulyan
from ..app.kernels.aggregation.krum import Krum
from ..app.kernels.aggregation.mean import FedAvg, Mean
from ..app.kernels.aggregation.median import Median
from ..app.kernels.aggregation.trimmed_mean import TrimmedMean
from ..app.kernels.optimizers.adagrad import Adagrad
from ..app.kernels.optimizers.adam import Adam, AdamW
from ..app.kernels.optimizers.ftrl import Ftrl
from ..app.kernels.optimizers.sgd import Sgd
from ..app.kernels.optimizers.yogi import Yogi

AGGREGATIONS = {
    "fedavg": FedAvg,
    "mean": Mean,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
    "bulyan": Bulyan,
}

OPTIMIZERS = {
    "sgd": Sgd,
    "adam": Adam,
    "adamw": AdamW,
    "adagrad": Adagrad,
    "yogi": Yogi,
    "ftrl": Ftrl,
}
