"""A site's keys, and the request that carries their public halves to the operator."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..extras import needs_extra
from ..files import as_state_error
from ..messages.identity import checked_id
from . import layout
from .layout import EnrolmentError

with needs_extra("enrol", "enrolment"):
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
    from cryptography.x509.oid import NameOID

PublicKey = ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey | rsa.RSAPublicKey

PEM = serialization.Encoding.PEM

_MAX_REQUEST_BYTES = 64 * 1024
_MAX_COMMON_NAME_BYTES = 64
_PUBLIC_KEY = re.compile(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.S)


@dataclass(frozen=True)
class SiteKeys:
    """The public keys of one site. The private ones are there too, if they were made in this process."""

    client: str
    tls: PublicKey
    identity: bytes | None
    """The public half of its identity key, as PEM."""
    private: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Maps the name of each private key's file to its contents."""

    @property
    def digest(self) -> str:
        """A short text that the site and the operator compare, to know that a request came unchanged."""
        digits = hashlib.sha256(public_pem(self.tls) + (self.identity or b"")).hexdigest()
        return "-".join(digits[start : start + 4] for start in range(0, 32, 4))


def new_tls_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def new_keys(client: str, tls: ec.EllipticCurvePrivateKey | None = None) -> SiteKeys:
    """Makes a site's identity key, and its TLS key unless that is given."""
    tls = tls or new_tls_key()
    identity = ed25519.Ed25519PrivateKey.generate()
    private = {layout.KEY: private_pem(tls), layout.IDENTITY: private_pem(identity)}
    return SiteKeys(client, tls.public_key(), public_pem(identity.public_key()), private)


def write_request(client: str, folder: Path) -> SiteKeys:
    """Writes new private keys and a request to have them enrolled. It overwrites nothing."""
    tls = new_tls_key()
    keys = new_keys(checked_id(client), tls)
    request = x509.CertificateSigningRequestBuilder(subject_of(client)).sign(tls, hashes.SHA256())
    files = keys.private | {layout.REQUEST: request.public_bytes(PEM) + (keys.identity or b"")}
    with as_state_error(f"write the request to {folder}"):
        for name in files:
            if (folder / name).exists():
                raise EnrolmentError(f"{folder / name} exists already. Choose another folder with --output")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, data in files.items():
            layout.write_new(folder / name, data)
    return keys


def read_request(path: Path) -> SiteKeys:
    """Returns the id and the public keys in a request. Whatever else it asks for is ignored."""
    with as_state_error(f"read the request {path}"), path.open("rb") as file:
        text = file.read(_MAX_REQUEST_BYTES)
    try:
        request = x509.load_pem_x509_csr(text)
    except (ValueError, x509.InvalidVersion):
        raise EnrolmentError(f"{path} is not a request. Make one with `kernelyard request`") from None
    try:
        if not request.is_signature_valid:
            raise ValueError("it is not signed by its own key")
        return SiteKeys(_id_in(request.subject), _strong_key(request), _identity_in(text))
    except (ValueError, UnsupportedAlgorithm) as error:
        raise EnrolmentError(f"can't use the request {path}: {error}") from None


def subject_of(client: str) -> x509.Name:
    """Returns the name on a client's certificate. The id is its UID, as a common name may be too short."""
    attributes = [x509.NameAttribute(NameOID.USER_ID, client)]
    if len(client.encode()) <= _MAX_COMMON_NAME_BYTES:
        attributes.append(x509.NameAttribute(NameOID.COMMON_NAME, client))
    return x509.Name(attributes)


def private_pem(key: ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: PublicKey) -> bytes:
    return key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _id_in(subject: x509.Name) -> str:
    for oid in NameOID.USER_ID, NameOID.COMMON_NAME:
        for attribute in subject.get_attributes_for_oid(oid):
            return str(attribute.value)
    raise ValueError("it names no client")


def _strong_key(request: x509.CertificateSigningRequest) -> PublicKey:
    key = request.public_key()
    if isinstance(key, ed25519.Ed25519PublicKey):
        return key
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        return key
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1):
        return key
    raise ValueError("its key should be P-256, P-384, Ed25519, or RSA of 2,048 bits or more")


def _identity_in(text: bytes) -> bytes | None:
    block = _PUBLIC_KEY.search(text)
    if block is None:
        return None
    key = serialization.load_pem_public_key(block[0])
    if not isinstance(key, ed25519.Ed25519PublicKey):
        raise ValueError("its identity key should be Ed25519")
    return public_pem(key)
