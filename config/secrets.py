"""Keeps secrets out of what is printed."""

import re
from typing import Any

MASK = "**********"

_SECRET_NAME = re.compile(
    r"(^|[_-]|(?-i:(?<=[a-z])(?=[A-Z])))(password|passphrase|secret|token|credentials?|(api|access|secret)_?key)$",
    re.I,
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^\s]*(?=@)|([?&]\w*(?:token|password|secret|key)=)[^&\s]*", re.I)


def masked(name: object, value: Any) -> Any:
    """Return `value`, with a mask for whatever is named like a secret and for any password in a URL."""
    if value is not None and _SECRET_NAME.search(str(name)):
        return MASK
    if isinstance(value, dict):
        return {key: masked(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(name, item) for item in value]
    return _URL_PASSWORD.sub(rf"\1\2{MASK}", value) if isinstance(value, str) else value
