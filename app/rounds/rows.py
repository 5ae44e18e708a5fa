"""The round kernels that serve a job's tables."""

from ..errors import Refusal, suggest
from ..messages.requests import MAX_ROW_BYTES, PullRows, PushRows, Reply, Rows
from .job import Job
from .kernels import RoundKernel


class _RowsKernel(RoundKernel):
    exclusive = False  # a table has a lock of its own
    max_bytes = MAX_ROW_BYTES

    def admit(self, job: Job, client: str, request: PullRows | PushRows) -> None:
        if request.table not in job.tables:
            raise Refusal(
                "unknown", f"there is no table {request.table!r}. {suggest(request.table, job.tables)}"
            )

    @staticmethod
    def expect(request: PullRows | PushRows, *names: str) -> None:
        if set(request.tensors) != set(names):
            raise Refusal("malformed", f"the tensors should be {' and '.join(names)}")


class PullRowsKernel(_RowsKernel):
    """Returns the `rows` of a table's `ids`."""

    request = PullRows

    def handle(self, job: Job, client: str, request: PullRows) -> Rows:
        self.expect(request, "ids")
        table = job.tables[request.table]
        ids = request.tensors["ids"]
        if ids.size * table.dim * 4 > MAX_ROW_BYTES:
            raise Refusal("too_large", f"the rows would be larger than the limit of {MAX_ROW_BYTES:,} bytes")
        return Rows(tensors={"rows": table.pull(ids)})


class PushRowsKernel(_RowsKernel):
    """Applies `gradients` to the rows of a table's `ids`, once for each receipt."""

    request = PushRows

    def handle(self, job: Job, client: str, request: PushRows) -> Reply:
        self.expect(request, "ids", "gradients")
        table = job.tables[request.table]
        tensors = request.tensors
        durable = table.settings.flush_interval is None
        table.push_once(client, request.receipt, tensors["ids"], tensors["gradients"], flush=durable)
        return Reply()
