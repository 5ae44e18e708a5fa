"""The cryptography of secure aggregation. Every primitive is a library's, and every secret the system's."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ProtocolError
from ...extras import needs_extra
from ...pool import Pool
from ...tensors.model import Array

with needs_extra("privacy", "protocol secure"):
    from Crypto.Protocol.SecretSharing import Shamir
    from cryptography.exceptions import InvalidSignature, InvalidTag
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_CHUNK = 1 << 15
_ZEROS = bytes(8 * _CHUNK)


def new_secret() -> bytes:
    return os.urandom(32)


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, public: bytes, purpose: str) -> bytes:
    try:
        shared = X25519PrivateKey.from_private_bytes(secret).exchange(
            X25519PublicKey.from_public_bytes(public)
        )
    except ValueError:
        raise ProtocolError("a public key is not a usable X25519 key") from None
    return HKDF(hashes.SHA256(), 32, None, f"kernelyard {purpose}".encode()).derive(shared)


def statement(*parts: Any) -> bytes:
    """Returns a digest of JSON values, to sign or to bind a ciphertext to."""
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def seal(key: bytes, text: bytes, context: bytes) -> bytes:
    nonce = os.urandom(12)
    return nonce + AESGCM(key).encrypt(nonce, text, context)


def unseal(key: bytes, box: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(box[:12], box[12:], context)
    except (InvalidTag, ValueError):
        raise ProtocolError(
            "a peer's shares don't decrypt: they were altered, or it was shown another cohort"
        ) from None


def split_secret(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Returns shares 1 to `count`. The library shares 16 bytes, so each half of a key is shared apart."""
    halves = (Shamir.split(threshold, count, half) for half in (secret[:16], secret[16:]))
    return [first[1] + second[1] for first, second in zip(*halves, strict=True)]


def join_secret(shares: Mapping[int, bytes]) -> bytes:
    halves = slice(16), slice(16, 32)
    return b"".join(
        Shamir.combine([(index, share[half]) for index, share in shares.items()]) for half in halves
    )


def apply_masks(vector: Array, keys: Sequence[tuple[bytes, bool]]) -> None:
    """Adds each key's AES-256-CTR stream to a uint64 vector, modulo 2**64. False subtracts it instead."""
    span = 16 * _CHUNK

    def mask(start: int) -> None:
        part = vector[start : start + span]
        scratch = np.empty(_CHUNK + 2, "<u8")
        output = scratch.view(np.uint8).data
        counter = modes.CTR((start // 2).to_bytes(16))
        streams = [(Cipher(algorithms.AES(key), counter).encryptor(), add) for key, add in keys]
        for offset in range(0, len(part), _CHUNK):
            chunk = part[offset : offset + _CHUNK]
            zeros = memoryview(_ZEROS)[: chunk.nbytes]
            values = scratch[: len(chunk)]
            for stream, add in streams:
                stream.update_into(zeros, output)
                operation = np.add if add else np.subtract
                operation(chunk, values, out=chunk)

    pool = Pool()
    pool.map(mask, range(0, len(vector), span))
    pool.close()


class Identities:
    """A client's Ed25519 key, and a folder with every client's public key as `<id>.pem`."""

    def __init__(self, key: Path, peers: Path) -> None:
        try:
            self._key: Any = serialization.load_pem_private_key(key.read_bytes(), None)
            self._peers: dict[str, Any] = {
                path.stem: serialization.load_pem_public_key(path.read_bytes())
                for path in peers.glob("*.pem")
            }
            kinds = [
                isinstance(self._key, Ed25519PrivateKey),
                *(isinstance(k, Ed25519PublicKey) for k in self._peers.values()),
            ]
            if not (self._peers and all(kinds)):
                raise ValueError("they should be Ed25519 keys in PEM files")
        except (OSError, TypeError, ValueError) as error:
            raise ProtocolError(f"can't read the identity keys {key} and {peers}: {error}") from error

    def sign(self, message: bytes) -> bytes:
        signature: bytes = self._key.sign(message)
        return signature

    def vouches(self, client: str, signature: bytes, message: bytes) -> bool:
        try:
            self._peers[client].verify(signature, message)
        except (KeyError, InvalidSignature):
            return False
        return True
