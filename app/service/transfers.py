"""Shows the job that a client's transfer is moving, which keeps the client alive."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..rounds.job import Job
from ..rounds.presence import Direction

Moved = Callable[[int], None]
"""Is told of the bytes in each piece."""
Watch = Callable[[Direction, int], AbstractContextManager[Moved]]
"""Watches a transfer of so many bytes for the length of a block."""


def unwatched(direction: Direction, total: int) -> AbstractContextManager[Moved]:
    return nullcontext(lambda count: None)


@contextmanager
def watched(job: Job, client: str, direction: Direction, total: int) -> Iterator[Moved]:
    record = job.presence.records.get(client)
    if record is None:
        yield lambda count: None
        return
    transfer = record.begin(direction, total, job.clock())

    def moved(count: int) -> None:
        transfer.bytes += count
        record.last_seen = job.clock()

    try:
        yield moved
    finally:
        record.end(transfer)
