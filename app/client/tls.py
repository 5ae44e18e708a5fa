"""A client's TLS, and how it tells a refused certificate from a server that is away."""

import ssl
from contextlib import closing, suppress
from http.client import HTTPException

from ...config.client import ClientSettings
from .route import Route

# The numbers of record types, handshake messages and alerts, from RFC 8446.
_ALERT = 21
_HANDSHAKE = 22
_CERTIFICATE_REQUEST = 13
_FINISHED = 20
_CLOSE_NOTIFY = 0

_PROBES = 2  # a server that is killed during one handshake is gone by the next
_PROBE_SECONDS = 5


def context_for(settings: ClientSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ca)
    if settings.cert:
        context.load_cert_chain(settings.cert, settings.key)
    return context


def is_distrust(error: BaseException) -> bool:
    """Tells whether a certificate or a handshake was refused in so many words."""
    cut = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
    return isinstance(error, ssl.SSLError) and not isinstance(error, cut)


def refusal_advice(settings: ClientSettings) -> str:
    if settings.cert:
        reasons = "It may have expired, or come from another authority"
        return f"the server refuses the client certificate {settings.cert}. {reasons}"
    return (
        "the server needs a client certificate, and this client has none. "
        "Use the site.yaml from `kernelyard enrol`, or give `cert` and `key`"
    )


def refuses_certificate(error: BaseException, route: Route, settings: ClientSettings) -> bool:
    """Tells whether a connection failed because the server wants a certificate that this client lacks.

    A server on asyncio hangs up on such a client with no alert, just as one that is stopping does.
    So this connects again, and watches how far the handshake gets.
    """
    was_turned_away = isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError)
    if not (route.is_secure and was_turned_away) or isinstance(error, ssl.SSLCertVerificationError):
        return False
    return all(_is_refused(route, settings) for _ in range(_PROBES))


class _Handshake:
    """Follows the messages of one connection."""

    def __init__(self) -> None:
        self.asked = False
        """True once the server has asked for a certificate."""
        self.accepted = False
        """True once it has said anything but an error after the client's answer."""
        self._answered = False

    def __call__(self, _: object, direction: str, version: int, record: int, kind: int, data: bytes) -> None:
        if direction == "write":
            self._answered |= (record, kind) == (_HANDSHAKE, _FINISHED)
        elif (record, kind) == (_HANDSHAKE, _CERTIFICATE_REQUEST):
            self.asked = True
        elif record == _HANDSHAKE or (record, kind) == (_ALERT, _CLOSE_NOTIFY):
            self.accepted |= self._answered


def _is_refused(route: Route, settings: ClientSettings) -> bool:
    handshake = _Handshake()
    try:
        context = context_for(settings)
        # `ssl` has no public way to see the server's request. Without this hook, the client just waits.
        context._msg_callback = handshake  # type: ignore[attr-defined]
        with closing(route.connection(context, _PROBE_SECONDS)) as probe:
            probe.connect()
            with suppress(ConnectionError, ssl.SSLEOFError):  # what it said before it hung up still counts
                probe.request("GET", f"{route.prefix}/v1/health")
            probe.getresponse()
    except TimeoutError:
        return False
    except (OSError, HTTPException):
        return handshake.asked and not handshake.accepted
    return False
