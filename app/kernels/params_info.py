"""What a candidate serves, and the default matcher."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Dtypes = str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ParamsInfo:
    """This declares a kernel's inputs, workspaces and outputs with their dtypes, and where it applies.

    The first input is the tensor that is matched. With no inputs, or None for `device`, `layout`
    or `role`, anything goes. A device without an index, such as `cuda`, covers `cuda:1`.
    """

    inputs: Mapping[str, Dtypes] = field(default_factory=dict)
    workspaces: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, Dtypes] = field(default_factory=dict)
    device: Dtypes | None = "cpu"
    layout: str | None = "dense"
    role: str | None = None
    dtypes: tuple[str, ...] = field(init=False, repr=False, compare=False)
    devices: tuple[str, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        first_input = next(iter(self.inputs.values()), None)
        object.__setattr__(self, "dtypes", _as_tuple(first_input))
        object.__setattr__(self, "devices", _as_tuple(self.device))

    def __hash__(self) -> int:
        return hash((self.dtypes, self.devices, self.layout, self.role))

    def differences(self, spec: object) -> list[str]:
        """Returns a phrase for each way in which `spec` differs from what is served."""
        served = {
            "dtype": self.dtypes,
            "device": self.devices,
            "layout": _as_tuple(self.layout),
            "role": _as_tuple(self.role),
        }
        phrases = []
        for name, values in served.items():
            if not values:
                continue
            given = getattr(spec, name, values[0])
            if given in values or (name == "device" and _without_index(given) in values):
                continue
            phrases.append(f"{name} is {given}, not {' or '.join(values)}")
        return phrases

    def __str__(self) -> str:
        words = ["/".join(self.dtypes), "/".join(self.devices), self.layout, self.role]
        return " ".join(word for word in words if word)


def serves(params_info: ParamsInfo, spec: Any) -> bool:
    """Returns whether the spec's dtype, role, layout and device are all served. It is the default matcher."""
    dtypes = params_info.dtypes
    devices = params_info.devices
    return (
        (not dtypes or spec.dtype in dtypes)
        and params_info.role in (None, spec.role)
        and params_info.layout in (None, spec.layout)
        and (not devices or spec.device in devices or _without_index(spec.device) in devices)
    )


def _as_tuple(value: Dtypes | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def _without_index(device: str) -> str:
    return device.rstrip("0123456789").removesuffix(":")
