"""What a client and a server tell each other so that a model can travel as a difference."""

from typing import Annotated

from pydantic import BaseModel, Field

from ..tensors.difference import Checksum, Estimate

DIFFERENCE = "Kernelyard-Difference"
"""This header holds a `Wish` in a request, and a `Version` in a response that holds a model."""
UNKNOWN_BASE = "unknown_base"
"""The code that refuses an upload whose base the server doesn't hold."""

MIN_BYTES = 1 << 16
"""A smaller model always travels whole."""
MAX_PRICE = 3.0
"""The price on the fastest links. A difference pays there if over three quarters of a model is unchanged."""

_MIN_SAVING = 0.03
_SETTING_UP = 1 << 20  # any difference takes as long to start as so many bytes take to code


class Wish(BaseModel, frozen=True):
    """Asks for a download as a difference, if that pays."""

    base: Checksum | None = None
    """The model that the client holds."""
    price: Annotated[float, Field(ge=0, le=MAX_PRICE)] = 0
    """How many bytes the link carries in the time that it takes to code and restore one."""


class Version(BaseModel, frozen=True):
    """Describes the model in a response, whether that holds it whole or as a difference."""

    checksum: Checksum
    crowd: Annotated[float, Field(ge=0, le=1e9)]
    """How many clients share each of the server's threads."""
    uploads: bool
    """True if an update may be sent as a difference from it."""


def pays(estimate: Estimate, price: float) -> bool:
    """Says whether a difference saves more time on the link than it takes to code and restore."""
    work = estimate.coded + _SETTING_UP / max(1, estimate.size)
    return estimate.saved > _MIN_SAVING + price * work
