"""The cost measurements."""

from ..app.cost.measurements import Bytes, CpuTime, NoOp, WallTime

MEASUREMENTS = {
    "wall": WallTime,
    "cpu": CpuTime,
    "bytes": Bytes,
    "no_op": NoOp,
}
