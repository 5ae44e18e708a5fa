"""The transport over HTTP."""

import json
import math
import os
import ssl
import time
import uuid
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from socket import socket
from typing import Any, cast
from urllib.parse import SplitResult, quote, urlsplit

import numpy as np

from ...config.client import ClientSettings
from ...config.secrets import masked
from ..errors import ConnectionFailed, Refusal, TensorError
from ..messages.http import CLIENT, EARLIER, GUEST, MESSAGE, TENSORS
from ..messages.identity import checked_id
from ..messages.requests import Assignment, GetModel, Heartbeat, Reply, Request, StartJob, UpdateModel
from ..tensors.wire import decode, encode
from .progress import tracked
from .tls import context_for, is_distrust, refusal_advice, refuses_certificate
from .transport import Transport

_PIECE = 1 << 20
_WAIT = 20
_IDLE = 2.0  # after so many seconds, a server may have closed the connection
_FOLLOWING: dict[type[Request], list[type[Request]]] = {
    UpdateModel: [StartJob, GetModel],
    StartJob: [GetModel],
}
_PASSING = (408, 429, 500, 502, 503, 504)


class HttpTransport(Transport):
    """Keeps one connection. In a plain job, each request also asks for the replies to the next ones."""

    def __init__(self, settings: ClientSettings) -> None:
        url = settings.url.rstrip("/")
        self._shown_url: str = masked("url", url)
        self._headers = _credentials(settings)
        try:
            address = urlsplit(url)
            self._http = _connection_to(address, settings)
        except (OSError, ValueError, HTTPException) as error:
            raise ConnectionFailed(f"can't connect to {self}: {error}") from error
        self._prefix = quote(address.path, "/%")
        self._settings = settings
        self._was_answered = False
        self._ahead: list[Reply] = []
        self._reads_ahead = False
        self._last_used = 0.0
        self._process = os.getpid()
        self._max_idle = _IDLE
        self._for_heartbeats: HttpTransport | None = None

    def __str__(self) -> str:
        return self._shown_url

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
        self._http.close()
        if self._for_heartbeats:
            self._for_heartbeats.close()

    def _heartbeat(self, request: Heartbeat) -> Reply:
        """Heartbeats keep a connection of their own, since a new one would cost the server a handshake."""
        if self._for_heartbeats is None:
            self._for_heartbeats = HttpTransport(self._settings)
            self._for_heartbeats._headers = self._headers
            self._for_heartbeats._max_idle = math.inf
        with suppress(ConnectionError):  # the server may have closed it meanwhile
            return self._for_heartbeats._replies_to(request)[0]
        return self._for_heartbeats._replies_to(request)[0]

    def _replies_to(self, request: Request) -> list[Reply]:
        try:
            return self._exchange(request)
        except BaseException as error:
            self._http.close()  # it may be in the middle of a message
            self._check_tls(error)
            if isinstance(error, OSError):
                raise
            if isinstance(error, HTTPException):
                raise ConnectionError(repr(error)) from error
            if isinstance(error, ValueError | TensorError):
                raise ConnectionFailed(f"{self} gave a reply that can't be read: {error}") from error
            raise

    def _check_tls(self, error: BaseException) -> None:
        """Raises a `ConnectionFailed` if one side doesn't trust the other, which waiting won't mend."""
        if not isinstance(self._http, HTTPSConnection):
            return
        if refuses_certificate(error, self._http, self._prefix, self._settings):
            message = f"TLS with {self} failed: {refusal_advice(self._settings)}"
            if self._was_answered and self._settings.cert and not is_distrust(error):
                raise ConnectionError(message) from error  # the certificate has worked, so this may pass
            raise ConnectionFailed(message) from error
        if is_distrust(error):
            raise ConnectionFailed(f"TLS with {self} failed: {error}") from error

    def _exchange(self, request: Request) -> list[Reply]:
        """Returns the reply, and any that the server gave to the requests that usually follow."""
        following = _FOLLOWING.get(type(request), []) if self._reads_ahead else []
        path = f"{self._prefix}/v1/{quote(request.kernel)}?wait={_WAIT}"
        path += "".join(f"&then={kind.kernel}" for kind in following)
        message = json.dumps(request.model_dump(mode="json"))
        tensors = vars(request).get("tensors")
        if tensors is None:
            response = self._post(path, message.encode(), {"Content-Type": "application/json"})
        else:
            pieces = encode(tensors)
            size = sum(map(len, pieces))
            headers = {"Content-Type": TENSORS, "Content-Length": str(size), MESSAGE: message}
            response = self._post(path, tracked(pieces, "sending", size), headers)
        if response.status != 200:
            raise self._failure(response)
        if MESSAGE in response.headers:
            last = json.loads(response.headers[MESSAGE]) | {"tensors": decode(_download(response))}
        else:
            last = json.loads(response.read())
        messages = [*json.loads(response.headers.get(EARLIER, "[]")), last]
        kinds = [type(request), *following]
        return [kind.reply.model_validate(fields) for kind, fields in zip(kinds, messages, strict=False)]

    def _post(self, path: str, body: Any, headers: dict[str, str]) -> HTTPResponse:
        if time.monotonic() - self._last_used > self._max_idle or self._process != os.getpid():
            self._http.close()  # a forked child must not read its parent's replies
            self._process = os.getpid()
        if self._http.sock is None:
            self._http.connect()
            cast(socket, self._http.sock).settimeout(_WAIT + 100)
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):  # a refusal can come early
            self._http.request("POST", path, body, self._headers | headers)
        response = self._http.getresponse()
        self._was_answered = True
        self._last_used = time.monotonic()
        return response

    def _failure(self, response: HTTPResponse) -> Exception:
        text = response.read(65536)
        if response.status in _PASSING:
            return ConnectionError(f"status {response.status}: {text[:300]!r}")
        try:
            about = json.loads(text)
            return Refusal(about["code"], about["message"], about["retry_after"])
        except (ValueError, LookupError, TypeError):
            answer = f"status {response.status}, {text[:200]!r}"
            return ConnectionFailed(f"{self} is no Kernelyard service, or a proxy refused: {answer}")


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


def _connection_to(address: SplitResult, settings: ClientSettings) -> HTTPConnection:
    host = address.hostname
    port = address.port
    wants_tls = settings.ca or settings.cert
    if host and address.scheme == "http" and not wants_tls:
        return HTTPConnection(host, 80 if port is None else port, timeout=30)
    if not (host and address.scheme == "https"):
        raise ValueError("it should start with https://" + ("" if wants_tls else " or http://"))
    return HTTPSConnection(host, 443 if port is None else port, timeout=30, context=context_for(settings))
