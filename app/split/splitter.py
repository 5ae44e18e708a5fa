"""Splits a model under the settings, and checks the result against the original."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...config.settings import Settings
from ..cost.measurements import CostContext, CostMeasurement
from ..errors import SplitError
from ..files import as_state_error, write_file
from .reading import Shapes, inputs_of, prepared, read_onnx, sizes_of
from .rewrite import DEVICES, Outcome, Rewrite
from .runtime import Runner, provider_of


@dataclass(frozen=True)
class Summary:
    """`split_file` returns this account of the model that it wrote."""

    devices: list[str]
    rates: list[float]
    shares: list[float]
    """Each device's part of the work that was split."""
    halo_overhead: float
    """The extra work, as a part of what the split nodes cost before."""
    unsplit_share: float
    largest_difference: float
    split: list[str]
    left: dict[str, str]


class Splitter:
    """A splitter rewrites models under the `split` settings, with the rules in `operator_infos`."""

    def __init__(
        self, settings: Settings, operator_infos: Any, measurements: Callable[..., CostMeasurement]
    ) -> None:
        self.settings = settings.split
        self._infos = operator_infos
        self._measurements = measurements

    def split(self, proto: Any, shapes: Shapes) -> tuple[Any, Outcome, list[float]]:
        """Returns the split model, what became of its nodes, and the rates that were used.

        It raises `SplitError` if the model can't be split, and `UnavailableError` if a device is absent.
        """
        if any(entry.key == DEVICES for entry in proto.metadata_props):
            raise SplitError("the model is already split")
        for device in self.settings.device_names:
            provider_of(device)
        model = prepared(proto, shapes)
        rates = self.settings.rates or [1.0] * len(self.settings.device_names)
        if isinstance(rates, str):
            rates = self._measure_rates(proto, sample_feeds(proto, shapes))
        outcome = Rewrite(model, self.settings, rates, self._infos.or_none).run()
        return model, outcome, rates

    def split_file(
        self, source: str | os.PathLike[str], target: str | os.PathLike[str], shapes: Shapes | None = None
    ) -> Summary:
        """Splits `source` for these input shapes, writes it to `target`, and returns a summary.

        It raises `SplitError`, and writes nothing, unless ONNX Runtime gives the same answers for both.
        """
        source = Path(source)
        target = Path(target)
        shapes = shapes or {}
        proto = read_onnx(source)
        if target.exists() and any(map(target.samefile, _files_of(source))):
            raise SplitError(f"{target} is the input, which is never overwritten")
        model, outcome, rates = self.split(proto, shapes)
        result = ir.to_proto(model)
        difference = _largest_difference(proto, result, sample_feeds(proto, shapes))
        draft = target.with_name(f"{target.name}.draft")
        with as_state_error(f"write {target}"):
            write_file(draft, [result.SerializeToString()])
            draft.replace(target)
        done = sum(outcome.work.values())
        original_work = outcome.left_work + outcome.split_work
        return Summary(
            devices=self.settings.device_names,
            rates=rates,
            shares=[outcome.work[device] / (done or 1) for device in range(len(rates))],
            halo_overhead=done / outcome.split_work - 1 if done else 0.0,
            unsplit_share=outcome.left_work / (original_work or 1),
            largest_difference=difference,
            split=outcome.split,
            left=outcome.left,
        )

    def _measure_rates(self, proto: Any, feeds: Mapping[str, Any]) -> list[float]:
        """Returns how many times a second each device runs the whole model, from the best of three runs."""

        def seconds(runner: Runner) -> float:
            measurement = self._measurements("wall", CostContext("split"))
            runner.run(None, feeds)
            return measurement.total()

        devices = self.settings.device_names
        rates = {}
        for device in dict.fromkeys(devices):
            runner = Runner(proto, device)
            rates[device] = 1 / min(seconds(runner) for _ in range(3))
            del runner  # frees its memory before the next device loads the model
        return [rates[device] / devices.count(device) for device in devices]


def sample_feeds(proto: Any, shapes: Shapes) -> dict[str, Any]:
    """Returns seeded inputs. A size that is not given is 1 for the batch, and 64 otherwise."""
    rng = np.random.default_rng(0)
    feeds = {}
    for name, tensor in inputs_of(proto).items():
        shape = shapes.get(name) or _sample_shape(tensor)
        if not tensor.elem_type or math.prod(shape) > 2**31:
            raise SplitError(
                f"the input {name} should be a tensor of at most 2**31 values, to check the result with"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values: Any
        if dtype.kind == "f":
            values = rng.standard_normal(shape)
        else:
            limit = 256 if dtype.itemsize == 1 else 2
            values = rng.integers(limit, size=shape)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds


def _sample_shape(tensor: Any) -> list[int]:
    shape = []
    for axis, size in enumerate(sizes_of(tensor)):
        default = 1 if axis == 0 else 64
        shape.append(size or default)
    return shape


def _largest_difference(original: Any, result: Any, feeds: Mapping[str, Any]) -> float:
    """Runs both models, and raises `SplitError` if they differ by more than rounding explains."""
    has_halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in result.graph.initializer)
    is_quantised = any("QuantizeLinear" in node.op_type for node in result.graph.node)
    expected_outputs = Runner(original).run(None, feeds)
    actual_outputs = Runner(result).run(None, feeds)
    largest = 0.0
    for info, expected, actual in zip(original.graph.output, expected_outputs, actual_outputs, strict=True):
        if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "biuf":
            continue
        if expected.shape != actual.shape:
            raise SplitError(
                f"the split model gives {info.name} the shape {actual.shape}, not {expected.shape}"
            )
        finite = np.isfinite(expected)
        wanted = expected[finite].astype(float)
        difference = np.abs(wanted - actual[finite].astype(float)).max(initial=0)
        if expected.dtype.kind == "f":
            coarse = has_halves or is_quantised or expected.itemsize == 2
            tolerance = 2e-2 if coarse else 1e-3
            allowed = tolerance * np.abs(wanted).max(initial=1e-2)
        else:
            allowed = 1
        if not difference <= allowed:
            raise SplitError(
                f"the split model's {info.name} is off by {difference:.3g}, so nothing was written"
            )
        largest = max(largest, float(difference))
    return largest


def _files_of(source: Path) -> Sequence[Path]:
    """Returns the model's file and those that hold its external data."""
    tensors = onnx.load(source, format="protobuf", load_external_data=False).graph.initializer
    locations = {
        entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
    }
    return [source, *(source.parent / location for location in locations)]
