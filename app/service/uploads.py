"""The uploads that are coming in pieces, and that may be resumed."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..errors import Refusal, StateError
from ..state.staging import Staging
from .received import Received
from .transfers import Progress

MAX_UPLOADS = 4
"""How many uploads one client may have under way, and how many unfinished ones for each kernel."""
MAX_IDLE = 3600.0
"""An unfinished upload is dropped once no byte of it has come for so many seconds."""

_NOTE = ".json"


class Note(BaseModel, frozen=True):
    """Says whose an upload is and what it will hold. It is stored beside the bytes."""

    format: Literal[1] = 1
    client: str
    kernel: str
    size: int
    checksum: str
    iteration: int | None = None
    """The iteration that it is an update for, if it is one."""


def new_id() -> str:
    return secrets.token_hex(16)


def too_many(client: str) -> Refusal:
    return Refusal("busy", f"{client} already has {MAX_UPLOADS} uploads under way", 1)


class Upload:
    """One file, which is staged under its `id`. Bytes are only ever added to its end."""

    def __init__(self, id: str, note: Note, staging: Staging, progress: Progress) -> None:
        self.id = id
        self.note = note
        self.offset = staging.size(id)
        """How many of its bytes are staged."""
        self.progress = progress
        self.last_moved = time.monotonic()
        self._staging = staging
        self._lock = threading.Lock()
        self._is_deleted = False

    def reach(self, count: int) -> None:
        """Notes that bytes up to `count` have come. Those that it already has don't count as movement."""
        if count > self.offset:
            self.last_moved = time.monotonic()
            self.progress.reach(count)

    def write(self, start: int, pieces: Sequence[bytes]) -> None:
        """Adds what is new of the pieces. A request that was cut may still be adding the same bytes."""
        with self._lock:
            if self._is_deleted:
                raise no_upload()
            self.check_start(start)
            if start < self.offset:
                pieces = [b"".join(pieces)[self.offset - start :]]
            try:
                self._staging.append(self.id, pieces)
            except StateError:
                self.offset = self._staging.size(self.id)
                raise
            self.offset += sum(map(len, pieces))

    def check_start(self, start: int) -> None:
        if start > self.offset:
            raise Refusal("offset", f"the server has {self.offset:,} bytes of this upload, not {start:,}", 0)

    def verified(self) -> Received:
        """Returns the file, or raises a `Refusal` unless it is the one that was announced."""
        if self._staging.size(self.id) == self.note.size:
            tensors = Received(self._staging.read(self.id), self.id)
            if tensors.checksum == self.note.checksum:
                return tensors
        raise Refusal("damaged", "the upload doesn't have the checksum that was announced", 0)

    def delete(self, keeping_bytes: bool) -> None:
        self.progress.end()
        with self._lock:
            self._is_deleted = True
            self._staging.delete(self.id + _NOTE)
            if not keeping_bytes:
                self._staging.delete(self.id)


def no_upload() -> Refusal:
    return Refusal("no_upload", "this client has no such upload. Announce it again", 0)


class Uploads:
    """Keeps each client's unfinished uploads, also across a restart. Any thread may use it.

    One that has not moved for `stall` seconds no longer holds a deadline back, and gives way to a new one.
    """

    def __init__(self, staging: Staging, stall: float, progress: Callable[[Note], Progress]) -> None:
        self._staging = staging
        self._stall = stall
        self._progress = progress
        self._by_client: dict[str, dict[str, Upload]] = {}
        self._lock = threading.Lock()

    def load(self) -> set[str]:
        """Takes up the uploads that were staged before, and returns the names of their files."""
        names = set()
        for name in self._staging.names():
            if name.endswith(_NOTE) and (note := self._stored_note(name)):
                upload = self._add(name.removesuffix(_NOTE), note)
                upload.last_moved -= self._stall
                names |= {name, upload.id}
        return names

    def begin(self, note: Note) -> Upload:
        """Returns the upload that has this note, which is made if it is new."""

        def gives_way(old: Upload) -> bool:
            return self._is_stalled(old) and old.note != note and old.note.kernel == note.kernel

        self._drop(gives_way, note.client)
        with self._lock:
            own = self._by_client.get(note.client, {})
            upload = next((upload for upload in own.values() if upload.note == note), None)
            if upload is None:
                if sum(old.note.kernel == note.kernel for old in own.values()) >= MAX_UPLOADS:
                    raise too_many(note.client)
                upload = self._add(self._store(note), note)
            elif not self._is_stalled(upload):
                return upload
            upload.last_moved = time.monotonic()
        upload.progress.end()
        upload.progress.reach(upload.offset)
        return upload

    def find(self, client: str, id: str) -> Upload:
        upload = self._by_client.get(client, {}).get(id)
        if upload is None:
            raise no_upload()
        return upload

    def take(self, client: str, id: str, kernel: str) -> Upload:
        """Hands over a complete upload, which the caller must delete or `put_back`."""
        with self._lock:
            upload = self.find(client, id)
            if upload.note.kernel != kernel:
                raise Refusal("malformed", f"this upload was announced for {upload.note.kernel}")
            upload.check_start(upload.note.size)
            self._remove(upload)
        return upload

    def put_back(self, upload: Upload) -> None:
        upload.progress.end()
        with self._lock:
            upload.last_moved = time.monotonic() - self._stall
            self._by_client.setdefault(upload.note.client, {})[upload.id] = upload

    def notes(self) -> list[Note]:
        with self._lock:
            return [upload.note for upload in self._uploads()]

    def tidy(self, is_useless: Callable[[Note], bool]) -> None:
        with self._lock:
            for upload in self._uploads():
                if self._is_stalled(upload):
                    upload.progress.end()
        oldest = time.monotonic() - max(MAX_IDLE, self._stall)
        self._drop(lambda upload: upload.last_moved < oldest or is_useless(upload.note))

    def _drop(self, is_unwanted: Callable[[Upload], bool], client: str | None = None) -> None:
        with self._lock:
            unwanted = list(filter(is_unwanted, self._uploads(client)))
            for upload in unwanted:
                self._remove(upload)
        for upload in unwanted:
            upload.delete(keeping_bytes=False)

    def _uploads(self, client: str | None = None) -> list[Upload]:
        groups = self._by_client.values() if client is None else [self._by_client.get(client, {})]
        return [upload for own in groups for upload in own.values()]

    def _is_stalled(self, upload: Upload) -> bool:
        return time.monotonic() - upload.last_moved >= self._stall

    def _add(self, id: str, note: Note) -> Upload:
        upload = Upload(id, note, self._staging, self._progress(note))
        self._by_client.setdefault(note.client, {})[id] = upload
        return upload

    def _remove(self, upload: Upload) -> None:
        own = self._by_client[upload.note.client]
        del own[upload.id]
        if not own:
            del self._by_client[upload.note.client]

    def _store(self, note: Note) -> str:
        """Returns the id of the new upload."""
        id = new_id()
        try:
            self._staging.append(id + _NOTE, [note.model_dump_json().encode()])
        except StateError:
            self._staging.delete(id + _NOTE)
            raise
        return id

    def _stored_note(self, name: str) -> Note | None:
        try:
            note = Note.model_validate_json(bytes(self._staging.read(name)))
        except ValidationError:
            return None
        return note if self._staging.size(name.removesuffix(_NOTE)) <= note.size else None
