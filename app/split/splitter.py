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
    def __init__(
        self, settings: Settings, operator_infos: Any, measurements: Callable[..., CostMeasurement]
    ) -> None:
        self.settings, self._infos, self._measurements = settings.split, operator_infos, measurements

    def split(self, proto: Any, shapes: Shapes) -> tuple[Any, Outcome, list[float]]:
        """The split model, what became of its nodes, and the rates that were used."""
        if any(entry.key == DEVICES for entry in proto.metadata_props):
            raise SplitError("the model is already split")
        for device in self.settings.device_names:
            provider_of(device)
        model, rates = prepared(proto, shapes), self.settings.rates or [1.0] * len(self.settings.device_names)
        if isinstance(rates, str):
            rates = self._measured(proto, sample_feeds(proto, shapes))
        return model, Rewrite(model, self.settings, rates, self._infos.or_none).run(), rates

    def split_file(
        self, source: str | os.PathLike[str], target: str | os.PathLike[str], shapes: Shapes | None = None
    ) -> Summary:
        """Write the split model, if it gives the original's answers on ONNX Runtime."""
        source, target, shapes = Path(source), Path(target), shapes or {}
        proto = read_onnx(source)
        if target.exists() and any(map(target.samefile, _files_of(source))):
            raise SplitError(f"{target} is the input, which is never overwritten")
        model, outcome, rates = self.split(proto, shapes)
        result = ir.to_proto(model)
        difference = _largest_difference(proto, result, sample_feeds(proto, shapes))
        with as_state_error(f"write {target}"):
            write_file(draft := target.with_name(f"{target.name}.draft"), [result.SerializeToString()])
            draft.replace(target)
        done = sum(outcome.work.values())
        return Summary(
            devices=self.settings.device_names,
            rates=rates,
            shares=[outcome.work[device] / (done or 1) for device in range(len(rates))],
            halo_overhead=done / outcome.split_work - 1 if done else 0.0,
            unsplit_share=outcome.left_work / (outcome.left_work + outcome.split_work or 1),
            largest_difference=difference,
            split=outcome.split,
            left=outcome.left,
        )

    def _measured(self, proto: Any, feeds: Mapping[str, Any]) -> list[float]:
        """Runs of the whole model a second, on each device: the best of three."""

        def seconds(runner: Runner) -> float:
            measurement = self._measurements("wall", CostContext("split"))
            runner.run(None, feeds)
            return measurement.total()

        devices = self.settings.device_names
        rates = {
            device: 1 / min(map(seconds, [Runner(proto, device)] * 3)) for device in dict.fromkeys(devices)
        }
        return [rates[device] / (devices.count(device)) for device in devices]


def sample_feeds(proto: Any, shapes: Shapes) -> dict[str, Any]:
    """Seeded inputs. A size that is not given is 1 for the batch, and 64 otherwise."""
    rng, feeds = np.random.default_rng(0), {}
    for name, tensor in inputs_of(proto).items():
        shape = shapes.get(name) or [
            size or (64 if axis else 1) for axis, size in enumerate(sizes_of(tensor))
        ]
        if not tensor.elem_type or math.prod(shape) > 2**31:
            raise SplitError(
                f"the input {name} should be a tensor of at most 2**31 values, to check the result with"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = (
            rng.standard_normal(shape)
            if dtype.kind == "f"
            else rng.integers(256 if dtype.itemsize == 1 else 2, size=shape)
        )
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds


def _largest_difference(original: Any, result: Any, feeds: Mapping[str, Any]) -> float:
    """Sums in another order round otherwise, so each output may differ by a small part of its range."""
    kinds = {tensor.data_type for tensor in result.graph.initializer}
    coarse = onnx.TensorProto.FLOAT16 in kinds or any(
        "QuantizeLinear" in n.op_type for n in result.graph.node
    )
    largest = 0.0
    outputs = zip(
        original.graph.output, *(Runner(proto).run(None, feeds) for proto in (original, result)), strict=True
    )
    for info, expected, actual in outputs:
        if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "biuf":
            continue
        if expected.shape != actual.shape:
            raise SplitError(
                f"the split model gives {info.name} the shape {actual.shape}, not {expected.shape}"
            )
        finite = np.isfinite(expected)
        wanted, given = expected[finite].astype(float), actual[finite].astype(float)
        difference, scale = np.abs(wanted - given).max(initial=0), np.abs(wanted).max(initial=1e-2)
        allowed = (
            scale * (2e-2 if coarse or expected.itemsize == 2 else 1e-3) if expected.dtype.kind == "f" else 1
        )
        if not difference <= allowed:
            raise SplitError(
                f"the split model's {info.name} is off by {difference:.3g}, so nothing was written"
            )
        largest = max(largest, float(difference))
    return largest


def _files_of(source: Path) -> Sequence[Path]:
    tensors = onnx.load(source, format="protobuf", load_external_data=False).graph.initializer
    return [
        source,
        *{source.parent / e.value for t in tensors for e in t.external_data if e.key == "location"},
    ]
