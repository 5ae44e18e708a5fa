"""Shows the job that a client's transfer is moving, which keeps the client alive."""

from ..rounds.job import Job
from ..rounds.presence import Direction, Transfer


class Progress:
    """Reports one transfer of `total` bytes. With no `client`, nobody is told."""

    def __init__(self, job: Job, client: str | None, direction: Direction, total: int) -> None:
        self._records = job.presence.records
        self._clock = job.clock
        self._client = client or ""
        self._direction = direction
        self._total = total
        self._transfer: Transfer | None = None

    def reach(self, count: int) -> None:
        """Notes how many bytes have come through. The first call, or the first after `end`, begins it."""
        record = self._records.get(self._client)
        if record is None:
            return
        now = self._clock()
        transfer = self._transfer or record.begin(self._direction, self._total, now)
        transfer.bytes = count
        record.transfer = self._transfer = transfer
        record.last_seen = now

    def end(self) -> None:
        record = self._records.get(self._client)
        if record and self._transfer:
            record.end(self._transfer)
        self._transfer = None
