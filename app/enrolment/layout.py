"""Where an enrolment and a site keep their files. A server needs only this, and no extra."""

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

from ...config.settings import TlsSettings
from ..errors import KernelyardError, Problem, SettingsError
from ..state.store import StateStore

# In an enrolment's folder.
AUTHORITY_CERT = "authority/ca.pem"
AUTHORITY_KEY = "authority/ca.key"
SERVER_KEY_AND_CERT = "authority/server.pem"

# In a site's folder.
TOKEN = "token"
CA = "ca.pem"
CERT = "client.pem"
KEY = "client.key"
IDENTITY = "identity.key"
REQUEST = "request.pem"

# In both.
PEERS = "peers"

_MAX_NAME_BYTES = 200


class EnrolmentError(KernelyardError):
    """A site can't be enrolled as asked."""


def enrolment_folder(store: StateStore) -> Path:
    """Returns the folder of the store that holds the tokens. Raises a `SettingsError` if it has none."""
    if store.folder is None:
        message = f"is required: {store} has no folder for certificates and keys"
        raise SettingsError([Problem(("server", "enrolment"), message)])
    return store.folder


def served_tls(tls: TlsSettings | None, store: StateStore) -> TlsSettings | None:
    """Returns `server.tls`, with the enrolment's files in place of `enrolled`."""
    if not (tls and tls.enrolled):
        return tls
    folder = enrolment_folder(store)
    if not os.path.exists(folder / AUTHORITY_CERT):
        message = f"{folder} has no authority yet. Run `kernelyard enrol` first"
        raise SettingsError([Problem(("server", "tls", "enrolled"), message)])
    cert = tls.cert or folder / SERVER_KEY_AND_CERT
    return TlsSettings(cert=cert, key=tls.key, client_ca=folder / AUTHORITY_CERT)


def folder_name(client: str) -> str:
    """Returns one harmless file name for a client's id. No two ids get the same."""
    name = "".join(letter if letter.isalnum() else quote(letter, safe="") for letter in client)
    if name[0] in ".-~":
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return f"{name[:32]}+{hashlib.sha256(client.encode()).hexdigest()[:32]}"
    return name


def peer_file(client: str) -> str | None:
    """Returns the name of a client's public key among `peers`, or None if no file can have that name."""
    fits = "/" not in client and len(client.encode()) <= _MAX_NAME_BYTES
    return f"{client}.pem" if fits else None


def write_new(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read. Raises a `FileExistsError` if there is one already."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(descriptor)


def write_over(path: Path, data: bytes) -> None:
    """Replaces a file in one step, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.unlink(missing_ok=True)
    write_new(draft, data)
    draft.replace(path)
