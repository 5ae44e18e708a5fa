"""What all contracts share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ....config.settings import Settings
from ....containers.container import Container
from ...tensors.model import Array, Model, dtype_of

KIND = "under_test"

_SHAPES = {"matrix": (5, 7), "vector": (11,), "scalar": (), "empty": (0, 3)}


class Contract:
    family: ClassVar[str]
    implementation: ClassVar[Any]
    """The class to test, or a provider of it."""
    options: ClassVar[Mapping[str, Any]] = {}

    def container(self, **sections: Any) -> Container:
        """Returns a container with these settings, in which the implementation is the kind `under_test`."""
        container = Container(settings=Settings(**sections))
        self.register(container)
        return container

    def register(self, container: Container) -> None:
        getattr(container, self.family).register(KIND, type(self).implementation)

    @property
    def choice(self) -> dict[str, Any]:
        return {"kind": KIND, **self.options}


def random_model(seed: int, dtype: str = "float32") -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    return {
        name: np.array(rng.normal(0, 9, shape)).astype(dtype_of(dtype)) for name, shape in _SHAPES.items()
    }


def assert_close(actual: Model, expected: Model, tolerance: float = 1e-5) -> None:
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name].astype(float), array.astype(float), tolerance, tolerance)
