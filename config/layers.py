"""Values that remember their origin, and how a later layer goes over an earlier one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..app.errors import Key
from .choices import normal_kind
from .origins import Origin


@dataclass(frozen=True)
class Layer:
    """A scalar, a list of layers or a dictionary of layers."""

    value: Any
    origin: Origin

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: item.plain() for name, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def origins(self, at: Key = ()) -> Iterator[tuple[Key, Origin]]:
        yield at, self.origin
        if isinstance(self.value, dict | list):
            for name, item in self.value.items() if isinstance(self.value, dict) else enumerate(self.value):
                yield from item.origins((*at, name))

    def over(self, old: "Layer | None") -> "Layer":
        """Sections merge key by key, unless the kind changes. All else is replaced."""
        if old is None or not (isinstance(self.value, dict) or isinstance(old.value, dict)):
            return self
        before, after = old._section(), self._section()
        if before is None or after is None:
            return self
        if len({normal_kind(str(side["kind"].value)) for side in (before, after) if "kind" in side}) > 1:
            return self
        if isinstance(self.value, str) and self.value.lower() == "none":
            return self
        merged = before | {name: item.over(before.get(name)) for name, item in after.items()}
        return Layer(merged, self.origin)

    def _section(self) -> "dict[str, Layer] | None":
        if isinstance(self.value, str):
            return {"kind": self}
        return self.value if isinstance(self.value, dict) else None
