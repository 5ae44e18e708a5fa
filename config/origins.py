"""Where each setting came from, for error messages and relative paths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..app.errors import Key, Problem


@dataclass(frozen=True)
class Origin:
    """A file and line, a variable or a flag, and the folder that its paths start from."""

    source: str
    folder: Path
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Origins:
    """The origin of every key that was set, and the folders of the files. It never affects equality."""

    by_key: Mapping[Key, Origin] = field(default_factory=dict, compare=False)
    folders: tuple[Path, ...] = field(default=(), compare=False)

    def nearest(self, key: Key) -> Origin | None:
        """The origin of `key`, or else of the closest section around it."""
        return next((self.by_key[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.by_key), None)

    def locate(self, problems: Iterable[Problem]) -> list[Problem]:
        return [replace(p, where=p.where or str(self.nearest(p.key) or "")) for p in problems]

    def anchor(self, value: Any, at: Key = ()) -> Any:
        """`value`, with each path in it made absolute from the file that set it."""
        if isinstance(value, Path) and at in self.by_key:
            return self.by_key[at].folder / value.expanduser()
        if isinstance(value, list):
            return [self.anchor(item, (*at, index)) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self.anchor(item, (*at, name)) for name, item in value.items()}
        if isinstance(value, BaseModel):
            given = {name: item for name, item in value if name in value.model_fields_set}
            return value.model_copy(update={k: self.anchor(item, (*at, k)) for k, item in given.items()})
        return value
