"""Defaults, then files in order, then variables, then `--set`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..app.errors import Key, Problem, SettingsError, suggest
from .layers import Layer
from .options import holds_text
from .origins import Origin, Origins
from .reading import MAX_BYTES, read_yaml
from .settings import Settings

PREFIX = "KERNELYARD_"
PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}

Source = str | os.PathLike[str]


def load(
    sources: Iterable[Source],
    assignments: Iterable[str],
    environ: Mapping[str, str],
    check_further: Callable[[Settings], object],
) -> Settings:
    """Merge every layer and validate the result.

    When there are mistakes, `check_further` is given the sound remainder, so that the ones
    it raises are reported with them.
    """
    problems: list[Problem] = []
    files = [layer for source in sources if (layer := _file(source, problems))]
    variables = _merged(_variables(environ, problems))
    flags = _merged(_flag(assignment, problems) for assignment in assignments)
    root = _merged([*files, variables, flags])
    origins = Origins(dict(root.origins()), tuple(layer.origin.folder for layer in reversed(files)))

    settings, dropped = _sound_part(root.plain(), problems)
    settings = settings.read_from(origins)
    if not problems:
        return settings
    try:
        check_further(settings)
    except SettingsError as error:
        # A section that lost a key fell back on a default, so complaints about it may be false.
        problems += [problem for problem in error.problems if problem.key[:1] not in dropped]
    raise SettingsError(origins.locate(problems))


def _merged(layers: Iterable[Layer]) -> Layer:
    merged = Layer({}, Origin("defaults", Path.cwd()))
    for layer in layers:
        merged = layer.over(merged)
    return merged


def _file(source: Source, problems: list[Problem]) -> Layer | None:
    if not isinstance(source, str | os.PathLike):
        raise SettingsError(
            [Problem((), f"a source is a file or a preset, not {source!r:.60}. See ky.Settings")]
        )
    path, name = Path(source), os.fspath(source)
    origin = Origin(name, path.absolute().parent, line=1)
    if name in PRESETS and not path.is_file():
        path, origin = PRESETS[name], Origin(f"preset {name}", Path.cwd(), line=1)
    try:
        with path.open("rb") as file:
            layer = read_yaml(file.read(MAX_BYTES + 1), origin, problems)
    except OSError as error:
        nearby = [*PRESETS, *map(str, path.parent.glob("*.y*ml"))]
        raise SettingsError([Problem((), f"{error.strerror}. {suggest(name, nearby)}", name)]) from None
    if layer is None or layer.value is None:
        return None
    if not isinstance(layer.value, dict):
        raise SettingsError([Problem((), "should hold `key: value` lines", str(layer.origin))])
    # As in Compose files, a top-level `x-` key is a place to define anchors.
    return Layer({key: item for key, item in layer.value.items() if not key.startswith("x-")}, origin)


def _variables(environ: Mapping[str, str], problems: list[Problem]) -> Iterator[Layer]:
    for name in sorted(name for name in environ if name.startswith(PREFIX)):
        key = name.removeprefix(PREFIX).lower().split("__")
        # Others share the prefix: Kubernetes sets KERNELYARD_PORT for a service of our name.
        if len(key) > 1 or get_close_matches(key[0], Settings.model_fields, cutoff=0.85):
            yield _assignment(key, environ[name], Origin(name, Path.cwd()), problems)


def _flag(assignment: str, problems: list[Problem]) -> Layer:
    name, equals, text = assignment.partition("=")
    if not (name and equals):
        raise SettingsError([Problem((), "should be section.key=value", f"--set {assignment}")])
    return _assignment(name.strip().split("."), text, Origin(f"--set {name}", Path.cwd()), problems)


def _assignment(key: list[str], text: str, origin: Origin, problems: list[Problem]) -> Layer:
    """Brackets, quotes, numbers, bools and null are read as YAML. Other text is kept as typed."""
    layer = Layer(text or None, origin)
    if text.lstrip().startswith(tuple("[{\"'")):
        layer = read_yaml(text, origin, problems) or layer
    elif text == "null" or not ("#" in text or holds_text(Settings, tuple(key))):
        with suppress(SettingsError):
            scalar = read_yaml(text, origin, [])
            layer = scalar if scalar and isinstance(scalar.value, int | float | None) else layer
    for name in reversed(key):
        layer = Layer({name: layer}, origin)
    return layer


def _sound_part(values: dict[str, Any], problems: list[Problem]) -> tuple[Settings, set[Key]]:
    """The settings that are left once each mistake is taken out, and the sections that lost a key."""
    try:
        return Settings(**values), set()
    except SettingsError as error:
        problems += error.problems
        keys = [problem.key for problem in error.problems]
    for section, name in {key[:2] for key in keys if len(key) > 1}:
        if isinstance(values.get(str(section)), dict) and name != "kind":
            values[str(section)].pop(name, None)
        else:
            values.pop(str(section), None)
    for key in keys:
        if len(key) == 1:
            values.pop(str(key[0]), None)
    settings, dropped = _sound_part(values, [])
    return settings, dropped | {key[:1] for key in keys if key[0] == "rounds" or len(key) == 1}
