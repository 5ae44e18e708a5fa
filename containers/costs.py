"""The cost measurements."""

from ..app.cost.measurements import Bytes, CpuTime, GpuTime, NoOp, WallTime

MEASUREMENTS = {
    "wall": WallTime,
    "cpu": CpuTime,
    "gpu": GpuTime,
    "bytes": Bytes,
    "no_op": NoOp,
}
