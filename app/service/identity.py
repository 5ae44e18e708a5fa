"""Who is calling."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

from ..errors import Refusal
from ..messages.http import CLIENT, GUEST

if TYPE_CHECKING:
    from starlette.requests import Request

    from .tokens import Tokens


@dataclass(frozen=True)
class Identity:
    """The role `any` may call every route."""

    client: str
    role: Literal["client", "worker", "admin", "any"] = "client"

    def require(self, roles: tuple[str, ...]) -> None:
        if self.role != "any" and self.role not in roles:
            raise Refusal("forbidden", f"this takes the role {' or '.join(roles)}, not {self.role}")


Verdict = Identity | str | None
Authenticator = Callable[["Request"], Verdict | Awaitable[Verdict]]
"""None turns the caller away, and a string is a client's id. Unless it is async, it runs on a thread."""


def claimed_id(request: "Request") -> str | None:
    claim = request.headers.get(CLIENT)
    return None if claim is None else unquote(claim)


def by_token(tokens: "Tokens") -> Authenticator:
    async def authenticate(request: "Request") -> Verdict:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return tokens.verify(token.strip()) if scheme.lower() == "bearer" else None

    return authenticate


async def by_claim(request: "Request") -> Verdict:
    """Believes everyone, except web pages, which could otherwise reach a server on loopback."""
    return (
        None
        if "Origin" in request.headers
        else Identity(claimed_id(request) or request.headers.get(GUEST, "anonymous"), "any")
    )
