"""Replies and refusals as HTTP responses."""

import json
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..errors import Refusal
from ..messages.http import EARLIER, MESSAGE, STATUSES, TENSORS
from ..messages.identity import Identity
from ..messages.requests import Reply
from ..tensors.encoded import Encoded, encode
from .transfers import Watch, unwatched

_PIECE = 1 << 18  # what a slow reader's connection may have to buffer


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
    also_by_post: bool = False

    @property
    def methods(self) -> tuple[str, ...]:
        return (self.method, "POST") if self.also_by_post else (self.method,)


class TensorResponse(Response):
    """Sends a safetensors file, and tells its `watch` of the progress."""

    def __init__(self, pieces: Encoded, headers: dict[str, str]) -> None:
        self._pieces = pieces
        self._size = pieces.size
        self.watch: Watch = unwatched
        super().__init__(None, 200, headers | {"Content-Length": str(self._size)}, TENSORS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with self.watch("download", self._size) as moved:
            for piece in self._pieces:
                for start in range(0, len(piece), _PIECE):
                    body = piece[start : start + _PIECE]
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    moved(len(body))
        await send({"type": "http.response.body", "body": b""})


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def reply_response(reply: Reply, earlier: Sequence[Reply]) -> Response:
    headers = {EARLIER: json.dumps([before.model_dump(mode="json") for before in earlier])} if earlier else {}
    tensors = vars(reply).get("tensors")
    if tensors is None:
        return Response(reply.model_dump_json(), 200, headers, "application/json")
    return TensorResponse(encode(tensors), headers | {MESSAGE: json.dumps(reply.model_dump(mode="json"))})


def refusal_response(refusal: Refusal, for_a_browser: bool = False) -> Response:
    headers = {}
    if refusal.code == "unauthorized":
        headers["WWW-Authenticate"] = 'Basic realm="Kernelyard"' if for_a_browser else "Bearer"
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(refusal.retry_after))
    body = {"code": refusal.code, "message": refusal.message, "retry_after": refusal.retry_after}
    return as_json(body, STATUSES.get(refusal.code, 400), headers)
