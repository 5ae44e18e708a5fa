"""A served table."""

import secrets
import threading
from typing import Any, Self

from ..cache.batches import checked_ids
from ..messages.requests import PullRows, PushRows
from ..tensors.model import Array, as_model
from .transport import Transport


class RemoteTable:
    """Offers `pull` and `push`, as a local table does. A push that is sent again still applies once."""

    def __init__(self, transport: Transport, name: str) -> None:
        self.name = name
        self._transport = transport
        self._lock = threading.Lock()

    def pull(self, ids: Any) -> Array:
        with self._lock:
            reply = self._transport.call(PullRows(table=self.name, tensors={"ids": checked_ids(ids)}))
        rows: Array = reply.tensors["rows"]
        return rows

    def push(self, ids: Any, gradients: Any) -> None:
        tensors = as_model({"ids": checked_ids(ids), "gradients": gradients})
        with self._lock:
            self._transport.call(PushRows(table=self.name, receipt=secrets.token_hex(12), tensors=tensors))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()
