"""The two interfaces of an aggregation kernel, and the adapters that make them exact on integers."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...tensors.model import Array
from ...tensors.spec import FULL_FLOATS, HALF_FLOATS, INTEGERS, TensorSpec
from ..kernel import Kernel, Variant
from ..params_info import ParamsInfo

Workspace = Mapping[str, Array]


class AggregationKernel(Kernel):
    """Subclass `StreamingKernel` or `CollectingKernel`. Both are written for floats alone."""

    weighted: bool = False
    """If False, the kernel sees a weight of 1 for every update."""

    @property
    def fewest_updates(self) -> int:
        return 1

    @classmethod
    @abstractmethod
    def variants(cls) -> list[Variant]:
        """Returns the candidates that one registration of this class stands for."""


class StreamingKernel(AggregationKernel):
    """This kernel folds updates into running sums as they come, so memory doesn't grow with their number."""

    sums: ClassVar[tuple[str, ...]] = ("sum",)
    linear: bool = False
    """True if the sums are linear in the updates, so that workers can each fold some of them.

    A subclass with a `fold` of its own must say so again.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "fold" in vars(cls) and "linear" not in vars(cls):
            cls.linear = False

    @abstractmethod
    def fold(self, updates: Sequence[Array], weights: Array, workspace: Workspace) -> bool:
        """Adds the weighted updates to the workspace, and returns False if a value was not finite."""

    @abstractmethod
    def finish(self, workspace: Workspace, total_weight: float) -> Any:
        """Returns the aggregate, as an array or the like. It must leave the workspace as it is."""

    def merge(self, other: Workspace, weight: float, workspace: Workspace) -> None:
        """Adds sums that a `linear` kernel folded elsewhere, from updates of this total weight."""
        for name in self.sums:
            workspace[name][...] += other[name]

    @classmethod
    def variants(cls) -> list[Variant]:
        sums = dict.fromkeys(cls.sums, "float64")
        return _by_dtype(sums, StreamingIntegers, sums | {"origin": "uint64", "anchored": "bool"})


class CollectingKernel(AggregationKernel):
    """This kernel sees all of an iteration's updates at once. They are finite and read-only."""

    judges: bool = False
    """True if it chooses among whole updates, by `measure` and `choose`, before it reduces them."""

    def measure(self, updates: Sequence[Array]) -> Array:
        """Returns the evidence in one part of the model. `choose` gets the sum over all the parts."""
        return np.zeros(len(updates))

    def choose(self, evidence: Array) -> Sequence[int]:
        """Returns the positions of the updates that go on to `reduce`."""
        return range(len(evidence))

    @abstractmethod
    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        """Returns the aggregate, which is rounded to the tensor's dtype afterwards."""

    @classmethod
    def variants(cls) -> list[Variant]:
        return _by_dtype({}, CollectingIntegers, {})


def _by_dtype(
    workspaces: Mapping[str, str],
    on_integers: Callable[[Any, Any], Any],
    integer_workspaces: Mapping[str, str],
) -> list[Variant]:
    return [
        (ParamsInfo({"update": FULL_FLOATS}, workspaces, {"aggregate": "float64"}), None),
        (ParamsInfo({"update": HALF_FLOATS}, workspaces, {"aggregate": "float64"}), None),
        (ParamsInfo({"update": INTEGERS}, integer_workspaces, {"aggregate": "uint64"}), on_integers),
    ]


# float64 can't tell large integers apart, so the adapters show a kernel each value's offset from a
# nearby origin. Origins are the bits of a uint64, whose wrapping suits every integer dtype, and
# are even, so that a half rounds as the value itself would. Values that float64 holds have origin 0.
_EXACT = 2.0**32


def _origin(values: Array) -> Array:
    fits_float = np.abs(values.astype(np.float64)) < _EXACT
    even = (values.astype(np.uint64) >> 1) << 1
    return np.where(fits_float, 0, even)


def _offsets(values: Array, origin: Array) -> Array:
    rough = values.astype(np.float64)
    if not origin.any():
        return rough
    rough -= origin.astype(values.dtype)
    exact = (values.astype(np.uint64) - origin).view(np.int64)
    return np.where(np.abs(rough) < 2.0**62, exact, rough)


def _from_offsets(offsets: Array, origin: Array) -> Array:
    whole = np.rint(offsets)
    distance = np.minimum(np.abs(whole), np.nextafter(2.0**64, 0)).astype(np.uint64)
    return np.where(whole < 0, np.subtract(origin, distance), np.add(origin, distance))


class StreamingIntegers(StreamingKernel):
    """This runs a streaming kernel on integers and bools. The origin is the first update with any weight."""

    def __init__(self, kernel: StreamingKernel, spec: TensorSpec) -> None:
        self.kernel = kernel
        self.options = kernel.options
        self.elementwise = kernel.elementwise
        self.weighted = kernel.weighted
        self.linear = kernel.linear
        self._dtype = spec.dtype

    @property
    def fewest_updates(self) -> int:
        return self.kernel.fewest_updates

    def fold(self, updates: Sequence[Array], weights: Array, workspace: Workspace) -> bool:
        origin = workspace["origin"]
        anchored = workspace["anchored"]
        if weights.any() and not anchored.all():
            first_weighted = np.flatnonzero(weights)[0]
            origin[...] = _origin(updates[first_weighted])
            anchored[...] = True
        offsets = _offsets(np.array(updates), origin)
        return self.kernel.fold(_unstack(offsets), weights, workspace)

    def finish(self, workspace: Workspace, total_weight: float) -> Array:
        return _from_offsets(self.kernel.finish(workspace, total_weight), workspace["origin"])

    def merge(self, other: Workspace, weight: float, workspace: Workspace) -> None:
        """The other sums are of offsets from their own origin, so that counts as an update too."""
        self.fold([other["origin"].astype(self._dtype)], np.array([weight]), workspace)
        self.kernel.merge(other, weight, workspace)


class CollectingIntegers(CollectingKernel):
    """This runs a collecting kernel on integers and bools. Outliers can't move its origin, the median."""

    def __init__(self, kernel: CollectingKernel, spec: object) -> None:
        self.kernel = kernel
        self.options = kernel.options
        self.elementwise = kernel.elementwise
        self.weighted = kernel.weighted
        self.judges = kernel.judges

    @property
    def fewest_updates(self) -> int:
        return self.kernel.fewest_updates

    def measure(self, updates: Sequence[Array]) -> Array:
        offsets, _ = self._centred(updates)
        return self.kernel.measure(offsets)

    def choose(self, evidence: Array) -> Sequence[int]:
        return self.kernel.choose(evidence)

    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        offsets, origin = self._centred(updates)
        return _from_offsets(self.kernel.reduce(offsets, weights), origin)

    @staticmethod
    def _centred(updates: Sequence[Array]) -> tuple[list[Array], Array]:
        stack = np.array(updates)
        if stack.itemsize == 8:
            middle = len(updates) // 2
            origin = _origin(np.partition(stack, middle, axis=0)[middle])
        else:  # float64 holds every narrower integer, so any update gives the origin 0
            origin = _origin(stack[0])
        return _unstack(_offsets(stack, origin)), origin


def _unstack(stack: Array) -> list[Array]:
    return [stack[index, ...] for index in range(len(stack))]
