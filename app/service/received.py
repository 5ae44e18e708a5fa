"""A request's message and its tensors, as they have arrived."""

from functools import cached_property, partial
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from ...config.options import validate
from ..errors import Refusal, SettingsError, TensorError
from ..files import checksum
from ..messages.requests import Request
from ..tensors.model import Model, Owned
from ..tensors.wire import decode

M = TypeVar("M", bound=BaseModel)


def takes_tensors(kind: type[BaseModel]) -> bool:
    return "tensors" in kind.model_fields


def message_of(kind: type[M], text: bytes | str, place: str) -> M:
    """Reads a message, still without tensors. If it is malformed, a `Refusal` names its `place`."""
    try:
        return validate(kind, from_json(text or "{}") | ({"tensors": None} if takes_tensors(kind) else {}))
    except SettingsError as error:
        raise Refusal("malformed", f"in {place}, {error.problems[0]!s:.400}") from None
    except (ValueError, TypeError) as error:
        raise Refusal("malformed", f"the message in {place} should be a JSON object: {error}") from None


class Received:
    """A whole safetensors file that nobody will change. `staged` is its name, if it is in the staging."""

    def __init__(self, data: Any, staged: str | None = None) -> None:
        self.data = data
        self.staged = staged
        self.checksum = checksum([data])
        self.is_logged = False
        """True once the log of updates has taken it over, and will delete it."""

    @cached_property
    def model(self) -> Model:
        """Its tensors, or those that they stand for. Raises a `Refusal` if the file is malformed."""
        try:
            model = Owned(decode(self.data))
        except TensorError as error:
            raise Refusal("malformed", str(error)) from None
        if self.staged:
            model.damage = partial(_damage, self.staged, self.data, self.checksum)
        return model

    def within(self, request: Request) -> Request:
        return request.model_copy(update={"tensors": self.model})


def _damage(name: str, data: Any, expected: str) -> str | None:
    return None if checksum([data]) == expected else f"the upload {name} was damaged on the server's disk"
