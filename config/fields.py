"""Finds what a settings model declares at a key."""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from ..app.errors import Key


class ListShorthand(BeforeValidator):
    """The validator that marks a `OneOrMore` field, and widens the field's JSON Schema."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        as_list = handler(schema)
        return {"anyOf": [as_list["items"], as_list, {"type": "string", "pattern": any_case_pattern("none")}]}


def any_case_pattern(*words: str) -> str:
    """Return a JSON Schema pattern that matches any of the words in any letter case."""

    def spell(character: str) -> str:
        if character.isalpha():
            return f"[{character.lower()}{character.upper()}]"
        return f"\\{character}" if character in r"^$\.*+?()[]{}|" else character

    spellings = ("".join(map(spell, word)) for word in words)
    return f"^({'|'.join(spellings)})$"


def types_in(annotation: Any) -> Iterator[Any]:
    """Yield the annotation and each of its arguments, at any depth."""
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def type_at(annotation: Any, key: Key) -> Any:
    """Return the type of the value at `key`, without `| None`. Return None if nothing is declared there."""
    annotation = _bare(annotation)
    if not key:
        return annotation
    if is_model(annotation):
        field = annotation.model_fields.get(key[0])
        return type_at(field.annotation, key[1:]) if field else None
    if get_origin(annotation) is dict:
        return type_at(get_args(annotation)[1], key[1:])
    if get_origin(annotation) is list:
        has_index = str(key[0]).isdecimal()  # a single item is written without one
        return type_at(get_args(annotation)[0], key[1:] if has_index else key)
    return None


def fields_at(model: type[BaseModel], key: Key) -> Mapping[str, FieldInfo]:
    """Return the fields of the section at `key`, or of its items if it is a list. Other values have none."""
    section = type_at(model, key)
    if get_origin(section) is list:
        section = type_at(section, (0,))
    return section.model_fields if is_model(section) else {}


def takes_one_or_more(model: type[BaseModel], key: Key) -> bool:
    """Tell whether the field at `key` is a `OneOrMore`."""
    field = fields_at(model, key[:-1]).get(str(key[-1])) if key else None
    if field is None:
        return False
    return any(isinstance(part, ListShorthand) for part in [*field.metadata, *types_in(field.annotation)])


def single_items(model: type[BaseModel], value: Any, at: Key = ()) -> Iterator[Key]:
    """Yield the key of each `OneOrMore` field to which `value` gives a single item in place of a list."""
    if value is None or type_at(model, at) is None:
        return
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from single_items(model, item, (*at, index))
    elif takes_one_or_more(model, at):
        yield at
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from single_items(model, item, (*at, name))


def _bare(annotation: Any) -> Any:
    """Strip `Annotated` and `| None`."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        alternatives = [argument for argument in get_args(annotation) if argument is not NoneType]
        if len(alternatives) == 1:
            return _bare(alternatives[0])
    return annotation
