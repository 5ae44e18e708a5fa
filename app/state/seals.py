"""Checksums that travel inside what they guard, which stays plain JSON or a plain safetensors file.

A seal is a mark followed by a checksum, at a fixed place. Earlier releases wrote none. Data counts as
unsealed only if the mark and the checksum are both wrong, so that damage to the mark is found too.
"""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from ..errors import StateError
from ..files import checksum

Pieces = Iterable[bytes | memoryview]

_DIGITS = 32
_JSON_MARK = b', "checksum": "'
_JSON_END = b'"}'
_JSON_SEAL = len(_JSON_MARK) + _DIGITS + len(_JSON_END)

_KEY = "kernelyard.checksum"
_LENGTH = 8  # the bytes that give the length of a safetensors header
_TENSORS_MARK = f'{{"__metadata__":{{"{_KEY}":"'.encode()
_SUM = slice(_LENGTH + len(_TENSORS_MARK), _LENGTH + len(_TENSORS_MARK) + _DIGITS)


class DamageError(StateError):
    """Something that was stored has changed since, or is gone."""


class BrokenSeal(ValueError):
    """Data doesn't match its checksum."""

    def __init__(self) -> None:
        super().__init__("its checksum doesn't match")


def seal_json(text: bytes) -> bytes:
    """Adds a last key, `checksum`, to the text of a JSON object. Any other text is left as it is."""
    if not (text.startswith(b'{"') and text.endswith(b"}")):
        return text
    return text[:-1] + _JSON_MARK + checksum([text]).encode() + _JSON_END


def unseal_json(text: bytes) -> bytes:
    """Returns the text as it was before it was sealed, if it was. Raises `BrokenSeal` if it has changed."""
    original = text[:-_JSON_SEAL] + b"}"
    seal = text[-_JSON_SEAL:]
    has_mark = seal.startswith(_JSON_MARK)
    has_sum = seal[len(_JSON_MARK) : -len(_JSON_END)] == checksum([original]).encode()
    if has_mark and has_sum and seal.endswith(_JSON_END):
        return original
    if has_mark or has_sum:
        raise BrokenSeal
    return text


def write_sealed_tensors(path: Path, pieces: Pieces) -> None:
    """Writes a safetensors file with its checksum in its metadata, and returns once it is on the disk."""
    rest = iter(pieces)
    head = _with_blank_seal(rest)
    digest = xxhash.xxh3_128(head[:_LENGTH] + head[_SUM.stop :])
    with path.open("wb") as file:
        file.write(head)
        for piece in rest:
            digest.update(piece)
            file.write(piece)
        file.seek(_SUM.start)
        file.write(digest.hexdigest().encode())
        file.flush()
        os.fsync(file.fileno())


def check_tensors(data: memoryview) -> None:
    """Raises `BrokenSeal` if a sealed safetensors file has changed."""
    has_mark = data[_LENGTH : _SUM.start] == _TENSORS_MARK
    has_sum = data[_SUM] == checksum([data[:_LENGTH], data[_SUM.stop :]]).encode()
    if has_mark != has_sum:
        raise BrokenSeal


def _with_blank_seal(pieces: Iterator[bytes | memoryview]) -> bytes:
    """Takes the pieces that hold a file's header, and returns them with room for the checksum."""
    head = bytearray()
    end = _LENGTH
    for piece in pieces:
        head += piece
        end = _LENGTH + int.from_bytes(head[:_LENGTH], "little")
        if len(head) >= end:
            break
    header = json.loads(head[_LENGTH:end])
    metadata = header.pop("__metadata__", {})
    metadata.pop(_KEY, None)
    sealed = {"__metadata__": {_KEY: "0" * _DIGITS, **metadata}, **header}
    text = json.dumps(sealed, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH)
    return len(text).to_bytes(_LENGTH, "little") + text + head[end:]
