"""Passes a connection's client certificate to the app, which uvicorn doesn't do."""

import asyncio
import re
import ssl
from typing import Any

from .limits import BoundedProtocol

_VERSIONS = {"TLSv1.2": 0x0303, "TLSv1.3": 0x0304}
_SHORT_NAMES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "STREET",
    "userId": "UID",
}
_SPECIAL = re.compile(r'["+,;<>\\]|^[ #]| $')


class ReportingTls(BoundedProtocol):
    """Adds ASGI's TLS extension to the scope of each request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._tls = _extension(transport.get_extra_info("ssl_object"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope.setdefault("extensions", {})["tls"] = self._tls


def _extension(connection: ssl.SSLObject) -> dict[Any, Any]:
    certificate = connection.getpeercert(binary_form=True)
    fields: Any = connection.getpeercert()
    return {
        "server_cert": None,
        "client_cert_chain": (ssl.DER_cert_to_PEM_cert(certificate),) if certificate else (),
        "client_cert_name": _distinguished_name(fields["subject"]) if fields else None,
        "client_cert_error": None,  # a certificate that fails ends the handshake
        "tls_version": _VERSIONS.get(connection.version() or ""),
        "cipher_suite": None,
    }


def _distinguished_name(subject: Any) -> str:
    """Writes a certificate's subject as RFC 4514 says."""
    parts = ["+".join(_attribute(*pair) for pair in part) for part in subject]
    return ",".join(reversed(parts))


def _attribute(name: str, value: str) -> str:
    escaped = _SPECIAL.sub(r"\\\g<0>", value)
    return f"{_SHORT_NAMES.get(name, name)}={escaped}"
