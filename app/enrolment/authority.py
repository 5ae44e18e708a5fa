"""The federation's own certificate authority."""

import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from ..extras import needs_extra
from ..files import as_state_error
from . import layout
from .keys import PEM, PublicKey, new_tls_key, private_pem, subject_of
from .layout import EnrolmentError

with needs_extra("enrol", "enrolment"):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = timedelta(days=3653)
_CLOCK_SKEW = timedelta(days=1)


class Authority:
    """Signs the certificates of a server and its clients. Each lasts as long as the authority does."""

    def __init__(self, folder: Path) -> None:
        """Opens the authority in an enrolment's folder, and creates it if there is none."""
        self._folder = folder
        with as_state_error(f"open the authority in {folder}", ValueError, TypeError):
            if not (folder / layout.AUTHORITY_CERT).exists():
                _create(folder)
            self.pem = (folder / layout.AUTHORITY_CERT).read_bytes()
            self._certificate = x509.load_pem_x509_certificate(self.pem)
            key = serialization.load_pem_private_key((folder / layout.AUTHORITY_KEY).read_bytes(), None)
            is_its_own = key.public_key() == self._certificate.public_key()
            if not (isinstance(key, ec.EllipticCurvePrivateKey) and is_its_own):
                raise ValueError(f"{layout.AUTHORITY_KEY} is not the key of {layout.AUTHORITY_CERT}")
        self._key = key
        if self._certificate.not_valid_after_utc <= datetime.now(UTC):
            raise EnrolmentError(f"the authority in {folder} has expired. Enrol every site in a new folder")

    def certify_client(self, client: str, key: PublicKey) -> bytes:
        """Returns a certificate, as PEM, that names the client and can't be used as a server's."""
        return self._sign(subject_of(client), key, ExtendedKeyUsageOID.CLIENT_AUTH, [])

    def certify_server(self, host: str) -> bool:
        """Makes the server's certificate valid for one more host. Returns True if it replaced one."""
        path = self._folder / layout.SERVER_KEY_AND_CERT
        name = host_name(host)
        with as_state_error(f"write {path}", ValueError, x509.ExtensionNotFound):
            earlier: list[x509.GeneralName] = []
            if path.exists():
                extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
                earlier += extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            if name in earlier:
                return False
            key = new_tls_key()
            subject = _named("Kernelyard server")
            pem = self._sign(subject, key.public_key(), ExtendedKeyUsageOID.SERVER_AUTH, [*earlier, name])
            layout.write_over(path, pem + private_pem(key))
        return bool(earlier)

    def _sign(
        self, subject: x509.Name, key: PublicKey, use: x509.ObjectIdentifier, hosts: list[x509.GeneralName]
    ) -> bytes:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = _draft(subject, key, self._certificate.not_valid_after_utc, is_authority=False)
        draft = draft.issuer_name(self._certificate.subject)
        draft = draft.add_extension(issuer, critical=False)
        draft = draft.add_extension(x509.ExtendedKeyUsage([use]), critical=False)
        if hosts:
            draft = draft.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def host_name(host: str) -> x509.GeneralName:
    """Returns a host as a certificate names it. Raises an `EnrolmentError` if none can."""
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        pass
    try:
        name = host.encode("idna").decode()
    except UnicodeError:
        name = ""
    if not (name and all(letter.isalnum() or letter in ".-_" for letter in name)):
        raise EnrolmentError(f"{host!r:.100} is neither a host's name nor an IP address")
    return x509.DNSName(name)


def certificates_in(text: bytes) -> bytes:
    """Returns the certificates in PEM text, and nothing else. Raises a `ValueError` if it has none."""
    return b"".join(certificate.public_bytes(PEM) for certificate in x509.load_pem_x509_certificates(text))


def _create(folder: Path) -> None:
    key = new_tls_key()
    name = _named(f"Kernelyard federation {secrets.token_hex(4)}")
    draft = _draft(name, key.public_key(), datetime.now(UTC) + _LIFETIME, is_authority=True)
    certificate = draft.issuer_name(name).sign(key, hashes.SHA256())
    (folder / layout.AUTHORITY_KEY).parent.mkdir(mode=0o700, exist_ok=True)
    layout.write_new(folder / layout.AUTHORITY_KEY, private_pem(key))
    layout.write_new(folder / layout.AUTHORITY_CERT, certificate.public_bytes(PEM))


def _draft(subject: x509.Name, key: PublicKey, end: datetime, is_authority: bool) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
