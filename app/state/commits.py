"""One commit as a folder of three files. `commit.json` holds the checksums of all three."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field, ValidationError

from ..errors import StateError, TensorError
from ..files import checksum, mapped, sync_folder, write_file
from ..tensors.encoded import encode
from ..tensors.model import Array
from ..tensors.wire import decode
from .seals import DamageError, seal_json, unseal_json
from .store import FORMAT, Manifest, Snapshot

MODEL = "model.safetensors"
STATE = "optimizer.safetensors"
MANIFEST = "commit.json"


class _Stored(Manifest, frozen=True):
    files: dict[str, str] = Field(default_factory=dict)
    """The checksum of each of the other files. Format 1 has none."""


def write_commit(folder: Path, snapshot: Snapshot) -> None:
    """Writes a commit's files into a folder, and returns once they are on the disk."""
    files = {MODEL: encode(snapshot.model), STATE: encode(snapshot.state)}
    for name, encoded in files.items():
        write_file(folder / name, encoded)
    checksums = {name: encoded.checksum for name, encoded in files.items()}
    stored = _Stored(**dict(snapshot.manifest) | {"format": FORMAT}, files=checksums)
    write_file(folder / MANIFEST, [seal_json(stored.model_dump_json().encode())])
    sync_folder(folder)


def read_commit(folder: Path, with_state: bool) -> Snapshot:
    """Returns a commit whose arrays are mapped from its files. A `DamageError` names a file that is amiss."""
    stored = _read_manifest(folder / MANIFEST)
    # All are mapped before any is checked, since a running job may remove them at any time.
    files = {}
    for name in (MODEL, STATE) if with_state else (MODEL,):
        with _as_damage(folder / name):
            files[name] = mapped(folder / name)
    tensors: dict[str, dict[str, Array]] = {}
    for name, data in files.items():
        with _as_damage(folder / name):
            if stored.format > 1 and checksum([data]) != stored.files.get(name):
                raise ValueError(f"it doesn't match its checksum in {MANIFEST}")
            tensors[name] = dict(sorted(decode(data).items()))
    manifest = Manifest(**{field: getattr(stored, field) for field in Manifest.model_fields})
    return Snapshot(manifest, tensors[MODEL], tensors.get(STATE, {}))


def _read_manifest(path: Path) -> _Stored:
    with _as_damage(path):
        text = path.read_bytes().rstrip()
        try:
            stored = _Stored.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",) and first["type"] == "literal_error":
                verdict = "it is damaged, or needs a later Kernelyard"
                raise StateError(f"{path} has format {first['input']!r}: {verdict}") from None
            raise ValueError(f"it can't be read: {first['msg']}") from None
        if unseal_json(text) == text and stored.format > 1:
            raise ValueError("it has lost its checksum")
        if stored.record.iteration != int(path.parent.name):
            raise ValueError(f"it is that of iteration {stored.record.iteration}")
        return stored


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    except (ValueError, TensorError) as error:
        raise DamageError(f"{path} is damaged: {error}") from None
