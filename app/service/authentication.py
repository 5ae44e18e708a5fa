"""Finds out who is calling."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ..messages.http import CLIENT, GUEST
from ..messages.identity import Identity
from ..state.tokens import Tokens

if TYPE_CHECKING:
    from starlette.requests import Request

Verdict = Identity | str | None
"""None turns the caller away, and a string is a client's id."""
Authenticator = Callable[["Request"], Verdict | Awaitable[Verdict]]
"""One that isn't async is called on a thread."""


def claimed_id(request: "Request") -> str | None:
    claim = request.headers.get(CLIENT)
    return None if claim is None else unquote(claim)


def by_token(tokens: Tokens) -> Authenticator:
    async def authenticate(request: "Request") -> Verdict:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return tokens.verify(token.strip()) if scheme.lower() == "bearer" else None

    return authenticate


async def by_claim(request: "Request") -> Verdict:
    """Believes everyone except web pages, which could otherwise reach a server on loopback."""
    if "Origin" in request.headers:
        return None
    return Identity(claimed_id(request) or request.headers.get(GUEST, "anonymous"), "any")
