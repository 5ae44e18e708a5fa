import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from ....config.options import Options as BaseOptions, Seconds
from ....config.secrets import masked
from ...errors import StateError
from ...extras import needs_extra
from ...tensors.model import Array
from .store import Notes, RowStore, fill_found


class RedisStore(RowStore):
    """A Redis server or cluster, with a key for each row."""

    class Options(BaseOptions):
        url: str = "redis://127.0.0.1:6379"
        """Of the server, or of any node of a cluster."""
        prefix: str = Field("kernelyard", pattern=r"^[\w.:-]+$")
        """Keys start with this and the table's name."""
        lease: Seconds = 10.0
        """How long a writer that has died keeps others out."""

    options: Options

    def open(self, table: str, width: int, state_dir: Path | None) -> None:
        with needs_extra("redis", "the redis store"):
            import redis

        self._errors = (
            redis.RedisError,
            redis.exceptions.RedisClusterException,
            OSError,
            TypeError,
            ValueError,
        )
        self._prefix = f"{self.options.prefix}:{table}:".encode()
        self._token = secrets.token_bytes(16)
        timeouts = {"socket_timeout": 60, "socket_connect_timeout": 10}
        with self._translate_errors("open"):
            self._redis: Any = redis.Redis.from_url(self.options.url, **timeouts)
            self._get = self._redis.mget
            self._set = self._redis.mset
            server = self._redis.info()
            if server.get("maxmemory") and server["maxmemory_policy"] != "noeviction":
                raise ValueError("it drops keys when it is full. Set its maxmemory-policy to noeviction")
            if server.get("cluster_enabled"):
                self._redis.close()
                self._redis = redis.RedisCluster.from_url(self.options.url, **timeouts)
                self._get = self._redis.mget_nonatomic
                self._set = self._redis.mset_nonatomic
            if not self._lease(only_if_free=True):
                raise ValueError(f"it has another writer, or had one in the last {self.options.lease:g}s")
            self._redis.set(self._prefix + b"writer", self._token)
        self._closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="kernelyard-lease", daemon=True)
        self._renewer.start()

    def read(self, ids: Array, rows: Array) -> Array:
        with self._translate_errors("read"):
            values: Any = self._get(self._keys(ids))
            self._check_writer()  # a server that came back empty must not pass for one with new rows
        return fill_found(rows, np.arange(len(ids)), values)

    def write(self, ids: Array, rows: Array, notes: Notes) -> None:
        values = dict(zip(self._keys(ids), map(np.ndarray.tobytes, rows), strict=True))
        values |= {self._note_key(name): note for name, note in notes.items()}
        with self._translate_errors("write"):
            self._check_writer()
            self._lease()
            self._set(values)

    def note(self, name: str) -> bytes | None:
        with self._translate_errors("read"):
            note: bytes | None = self._redis.get(self._note_key(name))
            return note

    def ids(self) -> Array:
        with self._translate_errors("read"):
            self._check_writer()
            keys = self._redis.scan_iter(self._prefix + b"row:*", count=10_000)
            return np.unique(np.fromiter((int(key.rpartition(b":")[2]) for key in keys), np.int64))

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        with suppress(*self._errors):  # then the lease runs out by itself
            self._check_writer()
            self._redis.delete(self._prefix + b"lease")
        self._redis.close()

    def _keys(self, ids: Array) -> list[bytes]:
        pattern = self._prefix + b"row:%d"
        return [pattern % row_id for row_id in ids.tolist()]

    def _note_key(self, name: str) -> bytes:
        return self._prefix + b"note:" + name.encode()

    def _lease(self, only_if_free: bool = False) -> Any:
        milliseconds = round(self.options.lease * 1000)
        return self._redis.set(self._prefix + b"lease", self._token, px=milliseconds, nx=only_if_free)

    def _check_writer(self) -> None:
        if self._redis.get(self._prefix + b"writer") != self._token:
            raise ValueError("another writer has taken over, or the server has lost its data")

    def _renew(self) -> None:
        while not self._closed.wait(self.options.lease / 3):
            with suppress(*self._errors):  # the next read or write reports it
                self._check_writer()
                self._lease()

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            table = self._prefix.decode().rstrip(":")
            place = masked("url", self.options.url)
            raise StateError(f"can't {action} the table {table} at {place}: {str(error)[:300]}") from error
