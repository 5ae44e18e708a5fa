"""The stages that an update can pass on its way to the aggregator."""

from ..app.privacy.gaussian import Gaussian
from ..app.stages.compression import Int8, TopK
from ..app.stages.corrections import FedProx, Scaffold

COMPRESSIONS = {
    "int8": Int8,
    "top_k": TopK,
}

CORRECTIONS = {
    "fedprox": FedProx,
    "scaffold": Scaffold,
}

MECHANISMS = {
    "gaussian": Gaussian,
}
