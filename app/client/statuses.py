"""What a reply that is no success means, by RFC 9110."""

import json
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse

from ...config.secrets import masked
from ..errors import ConnectionFailed, Refusal, TooLargeForProxy, escaped
from .proxies import Proxy
from .transport import TryLater

_PASSING = {408, 421, 425, 429, *range(500, 600)} - {501, 505, 506, 508, 510, 511}
_MAX_TEXT_BYTES = 65536


def failure(response: HTTPResponse, server: str, forwarder: Proxy | None) -> Exception:
    """Returns the exception for a response. `forwarder` is the proxy that may have written it."""
    status = response.status
    try:
        text = response.read(_MAX_TEXT_BYTES)
        is_cut = bool(response.length) and len(text) < _MAX_TEXT_BYTES
    except (OSError, HTTPException):  # a proxy that refuses a request unread ends with a reset
        text = b""
        is_cut = True
    if status in _PASSING:
        return TryLater(f"status {status}: {text[:300]!r}", _retry_after(response))
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        about = json.loads(text)
        return Refusal(about["code"], about["message"], about["retry_after"])
    if is_cut and "json" in response.headers.get("Content-Type", ""):
        return ConnectionResetError(f"a reply of status {status} was cut short")
    if status == 413:
        return TooLargeForProxy("too_large", f"a proxy in front of {server} refuses a body this large (413)")
    if forwarder and status in (401, 407):
        return proxy_failure(forwarder, status)
    if status < 400 and "Location" in response.headers:
        location = escaped(masked("url", response.headers["Location"])[:300])
        advice = "A token is sent only to the address that you give, so give the new one if you trust it"
        return ConnectionFailed(f"{server} redirects to {location} (status {status}). {advice}")
    answer = f"status {status}, {text[:200]!r}"
    return ConnectionFailed(f"{server} is no Kernelyard service, or a proxy refused: {answer}")


def proxy_failure(proxy: Proxy, status: int) -> Exception:
    """Returns the exception for a status that a forward proxy gave in place of a way to the server."""
    if status in _PASSING:
        return ConnectionError(f"the proxy can't reach it: status {status}")
    if status not in (401, 407):  # tinyproxy answers a wrong password with 401
        return ConnectionFailed(f"{proxy} refuses a tunnel to the server (status {status})")
    if proxy.headers:
        return ConnectionFailed(f"{proxy} refuses the user name and password (status {status})")
    advice = f"Give them as {proxy.variable}={proxy.scheme}://user:password@host:port"
    return ConnectionFailed(f"{proxy} needs a user name and password (status {status}). {advice}")


def _retry_after(response: HTTPResponse) -> float:
    """Returns the seconds that the sender asks for, or 0. A date is read by the sender's own clock."""
    value = response.headers.get("Retry-After", "").strip()
    if value.isascii() and value.isdecimal():
        return float(value)
    now = _moment(response.headers.get("Date", "")) or time.time()
    return max(0.0, _moment(value) - now)


def _moment(date: str) -> float:
    """Returns an HTTP date as a time stamp, or 0 if it is none."""
    with suppress(ValueError, OverflowError):
        if fields := parsedate_tz(date):
            return mktime_tz(fields)
    return 0.0
