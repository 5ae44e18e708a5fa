"""One HTTP connection to a service, and what its failures mean."""

import json
import os
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from socket import socket
from typing import Any, cast
from urllib.parse import SplitResult, quote, urlsplit

from ...config.client import ClientSettings
from ...config.secrets import masked
from ..errors import ConnectionFailed, Refusal, TensorError, TooLargeForProxy
from .tls import context_for, is_distrust, refusal_advice, refuses_certificate

_WAIT = 20
_IDLE = 2.0  # after so many seconds, a server may have closed the connection
_PASSING = (408, 429, 500, 502, 503, 504)


class Connection:
    """Sends one request at a time. One that has been idle for `max_idle` seconds is opened anew."""

    def __init__(self, settings: ClientSettings, max_idle: float = _IDLE) -> None:
        url = settings.url.rstrip("/")
        self._shown_url: str = masked("url", url)
        try:
            address = urlsplit(url)
            self._http = _connection_to(address, settings)
        except (OSError, ValueError, HTTPException) as error:
            raise ConnectionFailed(f"can't connect to {self}: {error}") from error
        self._prefix = quote(address.path, "/%")
        self._settings = settings
        self._was_answered = False
        self._last_used = 0.0
        self._process = os.getpid()
        self._max_idle = max_idle
        self.wait: float = _WAIT
        """How many seconds a request may ask the server to hold a reply of "not yet"."""

    def __str__(self) -> str:
        return self._shown_url

    @contextmanager
    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: Any = None
    ) -> Iterator[HTTPResponse]:
        """Gives a successful response, which the block must read to its end.

        The body is bytes, or else pieces of the `Content-Length` that the headers give. This raises the
        server's `Refusal`, an `OSError` for trouble that may pass, or else a `ConnectionFailed`.
        A proxy's 413 is a `TooLargeForProxy`, which is a `Refusal` with the code `too_large`.
        """
        try:
            response = self._send(method, self._prefix + path, dict(headers), body)
            if response.status >= 300 and response.status != 304:
                raise self._failure(response)
            yield response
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

    def close(self) -> None:
        self._http.close()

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

    def _send(self, method: str, path: str, headers: dict[str, str], body: Any) -> HTTPResponse:
        if time.monotonic() - self._last_used > self._max_idle or self._process != os.getpid():
            self._http.close()  # a forked child must not read its parent's replies
            self._process = os.getpid()
        if self._http.sock is None:
            self._http.connect()
            cast(socket, self._http.sock).settimeout(_WAIT + 100)
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):  # a refusal can come early
            self._http.request(method, path, body, headers)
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
            if response.status == 413:
                return TooLargeForProxy("too_large", f"a proxy before {self} refuses a body this large (413)")
            answer = f"status {response.status}, {text[:200]!r}"
            return ConnectionFailed(f"{self} is no Kernelyard service, or a proxy refused: {answer}")


def _connection_to(address: SplitResult, settings: ClientSettings) -> HTTPConnection:
    host = address.hostname
    port = address.port
    wants_tls = settings.ca or settings.cert
    if host and address.scheme == "http" and not wants_tls:
        return HTTPConnection(host, 80 if port is None else port, timeout=30)
    if not (host and address.scheme == "https"):
        raise ValueError("it should start with https://" + ("" if wants_tls else " or http://"))
    return HTTPSConnection(host, 443 if port is None else port, timeout=30, context=context_for(settings))
