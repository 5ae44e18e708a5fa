"""Finds out who is calling."""

import ssl
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ..errors import Refusal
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


def client_certificate(request: "Request") -> bytes | None:
    """Returns the caller's certificate as DER, if the server reports one through ASGI's TLS extension."""
    extensions = request.scope.get("extensions") or {}
    chain = extensions.get("tls", {}).get("client_cert_chain", ())
    own = next(iter(chain), None)
    return None if own is None else ssl.PEM_cert_to_DER_cert(own)


def by_token(tokens: Tokens) -> Authenticator:
    """Believes a valid token, unless it comes with a certificate that isn't its own."""

    async def authenticate(request: "Request") -> Verdict:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        grant = tokens.grant_of(token.strip()) if scheme.lower() == "bearer" else None
        if grant is None:
            return None
        if tokens.has_expired(grant):
            advice = "Ask the job's operator for a new one"
            raise Refusal(
                "unauthorized", f"the token of {grant.client!r} expired at {grant.expiry}. {advice}"
            )
        certificate = client_certificate(request)
        if certificate and not tokens.goes_with(grant, certificate):
            raise Refusal("forbidden", "this client certificate was not issued to the holder of this token")
        return grant.identity

    return authenticate


async def by_claim(request: "Request") -> Verdict:
    """Believes everyone except web pages, which could otherwise reach a server on loopback."""
    if "Origin" in request.headers:
        return None
    return Identity(claimed_id(request) or request.headers.get(GUEST, "anonymous"), "any")
