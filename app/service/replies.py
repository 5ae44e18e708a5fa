"""Replies and refusals as HTTP responses."""

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ..errors import Refusal
from ..messages.http import STATUSES
from ..messages.identity import Identity


@dataclass(frozen=True)
class Call:
    request: Request
    identity: Identity
    costs: dict[str, float]


@dataclass(frozen=True)
class Route:
    """One path's handler. If it has no `roles`, anyone may call it."""

    method: str
    roles: tuple[str, ...]
    handle: Callable[[Call], Awaitable[Response]]
    summary: str
    other_methods: tuple[str, ...] = ()

    @property
    def methods(self) -> tuple[str, ...]:
        head = ("HEAD",) if self.method == "GET" else ()
        return (self.method, *head, *self.other_methods)


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def refusal_response(refusal: Refusal, for_a_browser: bool = False) -> Response:
    headers = {}
    if refusal.code == "unauthorized":
        headers["WWW-Authenticate"] = 'Basic realm="Kernelyard"' if for_a_browser else "Bearer"
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(refusal.retry_after))
    body = {"code": refusal.code, "message": refusal.message, "retry_after": refusal.retry_after}
    return as_json(body, STATUSES.get(refusal.code, 400), headers)
