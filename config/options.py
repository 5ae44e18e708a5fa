"""The base of every settings model, and how pydantic's complaints become ours."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..app.errors import Key, Problem, SettingsError, suggest
from .secrets import masked

M = TypeVar("M", bound=BaseModel)


class Options(BaseModel):
    """Immutable settings that refuse unknown keys, non-finite numbers and `true` for a number."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _bools_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, bool) for item in items):
            types = list(_types_in(cls.model_fields[str(info.field_name)].annotation))
            if (int in types or float in types) and not any(t in types for t in (bool, Any, JsonValue)):
                raise ValueError("should be a number, not true or false")
        return value


class Section(Options):
    """Settings in which `null` stands for the default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}


class Configurable:
    """An implementation whose options are the nested class `Options`."""

    Options: ClassVar[type[BaseModel]] = Options
    options: Any = None

    def __init__(self, options: BaseModel | None = None) -> None:
        if options is not None:
            self.options = options
        elif self.Options is not Options:
            self.options = validate(self.Options, {})


_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|sec|min|s|m|h|d) ?")


def _seconds(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str) or value.replace(".", "", 1).isdecimal():
        return value
    if len(value) > 40 or _SPAN.sub("", value.lower()):
        raise ValueError(f"should be seconds, or a span such as 500ms, 60s, 5m or 1h30m, not {value!r:.60}")
    return sum(float(count) * _SECONDS[unit] for count, unit in _SPAN.findall(value.lower()))


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]


def validate(model: type[M], values: Mapping[str, Any], at: Key = ()) -> M:
    """Build `model`, or raise a `SettingsError` whose keys start with `at`."""
    try:
        return model.model_validate(values, extra="forbid")
    except ValidationError as error:
        raise SettingsError(problems_of(error, model, at)) from None


def problems_of(error: ValidationError, model: type[BaseModel], at: Key = ()) -> list[Problem]:
    """Reword each of pydantic's errors for someone who is looking at a YAML file."""
    problems = []
    for detail in error.errors(include_url=False):
        key = detail["loc"]
        given = masked(key[-1] if key else "", detail["input"])
        match detail["type"]:
            case "extra_forbidden":
                message = f"unknown key. {suggest(key[-1], keys_at(model, key[:-1]))}"
            case "default_factory_not_called":  # an echo of another mistake
                continue
            case "missing":
                message = "is required"
            case "value_error":
                message = str(detail["ctx"]["error"])
            case "model_type" | "dict_type":
                message = f"should be a section of `key: value` lines, not {given!r:.60}"
            case "string_type" | "path_type":
                message = f"should be text, but was read as {given!r:.60}. Put it in quotes"
            case _:
                message = f"{detail['msg'].removeprefix('Input ')}, not {given!r:.60}"
        problems.append(Problem((*at, *key), message))
    return problems


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types_in(argument)


def keys_at(model: type[BaseModel], key: Key) -> list[str]:
    return list(_section_at(model, key).model_fields)


def holds_text(model: type[BaseModel], key: Key) -> bool:
    field = _section_at(model, key[:-1]).model_fields.get(str(key[-1]))
    return field is not None and field.annotation in (str, Path, str | None, Path | None)


def _section_at(model: type[BaseModel], key: Key) -> type[BaseModel]:
    for part in key:
        if isinstance(part, str) and part in model.model_fields:
            nested = _types_in(model.model_fields[part].annotation)
            model = next((t for t in nested if isinstance(t, type) and issubclass(t, BaseModel)), model)
    return model
