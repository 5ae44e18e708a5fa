"""The transport over HTTP."""

import json
import math
import uuid
from contextlib import suppress
from http.client import HTTPResponse
from typing import Any
from urllib.parse import quote

import numpy as np

from ...config.client import ClientSettings
from ..errors import ConnectionFailed
from ..messages.http import CLIENT, EARLIER, GUEST, MESSAGE, TENSORS
from ..messages.identity import checked_id
from ..messages.requests import Assignment, GetModel, Heartbeat, Reply, Request, StartJob, UpdateModel
from ..tensors.encoded import encode
from ..tensors.wire import decode
from .connection import Connection
from .progress import tracked
from .transport import Transport

_PIECE = 1 << 20
_FOLLOWING: dict[type[Request], list[type[Request]]] = {
    UpdateModel: [StartJob, GetModel],
    StartJob: [GetModel],
}


class HttpTransport(Transport):
    """Keeps one connection. In a plain job, each request also asks for the replies to the next ones."""

    def __init__(self, settings: ClientSettings) -> None:
        self._headers = _credentials(settings)
        self._connection = Connection(settings)
        self._settings = settings
        self._ahead: list[Reply] = []
        self._reads_ahead = False
        self._for_heartbeats: HttpTransport | None = None

    def __str__(self) -> str:
        return str(self._connection)

    def call(self, request: Request) -> Any:
        if type(request) is Heartbeat:
            return self._heartbeat(request)
        if not (self._ahead and type(self._ahead[0]) is request.reply):
            self._ahead = []
            self._ahead = self._replies_to(request)
        reply = self._ahead.pop(0)
        if type(reply) is Assignment and not reply.pending:
            self._reads_ahead = not (reply.terms or reply.packaged)
        return reply

    def close(self) -> None:
        self._connection.close()
        if self._for_heartbeats:
            self._for_heartbeats.close()

    def _heartbeat(self, request: Heartbeat) -> Reply:
        """Heartbeats keep a connection of their own, since a new one would cost the server a handshake."""
        if self._for_heartbeats is None:
            self._for_heartbeats = HttpTransport(self._settings)
            self._for_heartbeats._headers = self._headers
            self._for_heartbeats._connection = Connection(self._settings, max_idle=math.inf)
        with suppress(ConnectionError):  # the server may have closed it meanwhile
            return self._for_heartbeats._replies_to(request)[0]
        return self._for_heartbeats._replies_to(request)[0]

    def _replies_to(self, request: Request) -> list[Reply]:
        """Returns the reply, and any that the server gave to the requests that usually follow."""
        following = _FOLLOWING.get(type(request), []) if self._reads_ahead else []
        path = f"/v1/{quote(request.kernel)}?wait={self._connection.wait:g}"
        path += "".join(f"&then={kind.kernel}" for kind in following)
        message = json.dumps(request.model_dump(mode="json"))
        tensors = vars(request).get("tensors")
        body: Any = message.encode()
        headers = {"Content-Type": "application/json"}
        if tensors is not None:
            file = encode(tensors)
            headers = {"Content-Type": TENSORS, "Content-Length": str(file.size), MESSAGE: message}
            body = tracked(file, "sending", file.size)
        with self._connection.request("POST", path, self._headers | headers, body) as response:
            if MESSAGE in response.headers:
                last = json.loads(response.headers[MESSAGE]) | {"tensors": decode(_download(response))}
            else:
                last = json.loads(response.read())
            messages = [*json.loads(response.headers.get(EARLIER, "[]")), last]
            kinds = [type(request), *following]
            return [kind.reply.model_validate(fields) for kind, fields in zip(kinds, messages, strict=False)]


def _credentials(settings: ClientSettings) -> dict[str, str]:
    headers = {GUEST: f"guest-{uuid.uuid4().hex}"}
    if settings.client_id is not None:
        headers[CLIENT] = quote(checked_id(settings.client_id))
    token = settings.token.get_secret_value().strip() if settings.token else ""
    if not (token.isascii() and token.isprintable()):
        raise ConnectionFailed("the token holds characters that no token has")
    if token:
        headers["Authorization"] = f"Bearer {token}"
    return headers


def _download(response: HTTPResponse) -> Any:
    if response.length is None:  # a proxy sends it in chunks
        return bytearray(response.read())
    data = np.empty(response.length, np.uint8).data
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    for piece in tracked(pieces, "receiving", len(data)):
        if response.readinto(piece) < len(piece):
            raise ConnectionResetError("the reply was cut short")
    return data
