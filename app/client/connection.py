"""Sends requests over HTTP, and sends them again while the server is away."""

import json
import logging
import os
import random
import ssl
import time
import uuid
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from socket import socket
from typing import Any, cast
from urllib.parse import SplitResult, quote, urlsplit

import numpy as np

from ...config.secrets import masked
from ..errors import ConnectionFailed, Refusal, TensorError
from ..messages.http import CLIENT, EARLIER, GUEST, MESSAGE, TENSORS, checked_id
from ..messages.requests import GetModel, Reply, Request, StartJob, UpdateModel
from ..tensors.wire import decode, encode
from .progress import tracked

logger = logging.getLogger("kernelyard")

File = str | os.PathLike[str] | None

_PIECE = 1 << 20
_WAIT = 20
_IDLE = 2  # after so many seconds, a server may have closed the connection
_FOLLOWING: dict[type[Request], list[type[Request]]] = {
    UpdateModel: [StartJob, GetModel],
    StartJob: [GetModel],
}
_PASSING = (408, 429, 500, 502, 503, 504)


class Connection:
    def __init__(
        self,
        url: str,
        client_id: str | None,
        token: str | None,
        patience: float,
        ca: File,
        cert: File,
        key: File,
    ) -> None:
        self.url, self._patience = masked("url", str(url).rstrip("/")), patience
        self._headers = (
            {CLIENT: quote(checked_id(client_id))}
            if client_id is not None
            else {GUEST: f"guest-{uuid.uuid4().hex}"}
        )
        if token:
            if not (token.strip().isascii() and token.strip().isprintable()):
                raise ConnectionFailed("the token holds characters that no token has")
            self._headers["Authorization"] = f"Bearer {token.strip()}"
        try:
            address = urlsplit(str(url).rstrip("/"))
            self._http = _connection_to(address, ca, cert, key)
        except (OSError, ValueError, HTTPException) as error:
            raise ConnectionFailed(f"can't connect to {self.url}: {error}") from error
        self._prefix = quote(address.path, "/%")
        self._ahead: list[Reply] = []
        self._last_used, self._process = 0.0, os.getpid()
        self.reads_ahead = False
        """Whether to ask, with a request, for those that follow it in a plain turn."""

    def call(self, request: Request) -> Any:
        """The reply, once it is no longer pending. A refusal is raised."""
        while True:
            if not (self._ahead and type(self._ahead[0]) is request.reply):
                self._ahead = self._persistently(request)
            if not (reply := self._ahead.pop(0)).pending:
                return reply

    def close(self) -> None:
        self._http.close()

    def _persistently(self, request: Request) -> list[Reply]:
        pause, give_up = 0.05, None
        while True:
            try:
                return self._once(request)
            except (HTTPException, OSError) as error:
                if _is_distrust(error):
                    raise ConnectionFailed(f"TLS with {self.url} failed: {error}") from error
                if give_up is None:
                    give_up = time.monotonic() + self._patience
                    logger.info("%s did not answer %s, trying again: %s", self.url, request.kernel, error)
                if (left := give_up - time.monotonic()) <= 0:
                    raise ConnectionFailed(
                        f"gave up on {self.url} after {self._patience:g}s: {error}"
                    ) from error
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, 5)

    def _once(self, request: Request) -> list[Reply]:
        """The reply, and those to as many of the requests that usually follow as the server got to."""
        kinds = [type(request), *(_FOLLOWING.get(type(request), ()) if self.reads_ahead else ())]
        message = json.dumps(request.model_dump(mode="json"))
        body: Any = message.encode()
        headers = self._headers | {"Content-Type": "application/json"}
        if (tensors := getattr(request, "tensors", None)) is not None:
            size = sum(map(len, pieces := encode(tensors)))
            body = tracked(pieces, "sending", size)
            headers |= {"Content-Type": TENSORS, "Content-Length": str(size), MESSAGE: message}
        path = f"{self._prefix}/v1/{quote(request.kernel)}?wait={_WAIT}"
        path += "".join(f"&then={kind.kernel}" for kind in kinds[1:])
        try:
            response = self._post(path, body, headers)
            if response.status != 200:
                raise self._failure(response)
            if MESSAGE in response.headers:
                last = json.loads(response.headers[MESSAGE]) | {"tensors": decode(_download(response))}
            else:
                last = json.loads(response.read())
            messages = [*json.loads(response.headers.get(EARLIER, "[]")), last]
            return [kind.reply.model_validate(fields) for kind, fields in zip(kinds, messages, strict=False)]
        except BaseException as error:
            self._http.close()  # it may be in the middle of a message
            if isinstance(error, ValueError | TensorError) and not isinstance(error, OSError):
                raise ConnectionFailed(f"{self.url} gave a reply that can't be read: {error}") from error
            raise

    def _post(self, path: str, body: Any, headers: dict[str, str]) -> HTTPResponse:
        if time.monotonic() - self._last_used > _IDLE or self._process != os.getpid():
            self._http.close()  # a forked child must not read its parent's replies
            self._process = os.getpid()
        if self._http.sock is None:
            self._http.connect()
            cast(socket, self._http.sock).settimeout(_WAIT + 100)
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):  # a refusal can come early
            self._http.request("POST", path, body, headers)
        response, self._last_used = self._http.getresponse(), time.monotonic()
        return response

    def _failure(self, response: HTTPResponse) -> Exception:
        text = response.read(65536)
        if response.status in _PASSING:
            return ConnectionError(f"status {response.status}: {text[:300]!r}")
        try:
            about = json.loads(text)
            return Refusal(about["code"], about["message"], about["retry_after"])
        except (ValueError, LookupError, TypeError):
            return ConnectionFailed(
                f"{self.url} is no Kernelyard service, or a proxy refused: "
                f"status {response.status}, {text[:200]!r}"
            )


def _download(response: HTTPResponse) -> Any:
    if response.length is None:  # a proxy sends it in chunks
        return bytearray(response.read())
    data = np.empty(response.length, np.uint8).data
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    for piece in tracked(pieces, "receiving", len(data)):
        if response.readinto(piece) < len(piece):
            raise ConnectionResetError("the reply was cut short")
    return data


def _connection_to(address: SplitResult, ca: File, cert: File, key: File) -> HTTPConnection:
    host, port = address.hostname, address.port
    if host and address.scheme == "http" and not (ca or cert):
        return HTTPConnection(host, 80 if port is None else port, timeout=30)
    if not (host and address.scheme == "https"):
        raise ValueError("it should start with https://" + ("" if ca or cert else " or http://"))
    context = ssl.create_default_context(cafile=ca)
    if cert:
        context.load_cert_chain(cert, key)
    return HTTPSConnection(host, 443 if port is None else port, timeout=30, context=context)


def _is_distrust(error: Exception) -> bool:
    """A certificate or a handshake that was refused, which waiting won't mend."""
    cut = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
    return isinstance(error, ssl.SSLError) and not isinstance(error, cut)
