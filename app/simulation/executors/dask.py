import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, Field

from ....config.options import Options as BaseOptions, Seconds
from ....config.settings import Settings
from ...errors import ConnectionFailed, KernelyardError, TaskError, cause
from ...extras import needs_extra
from ...messages.task import Task
from ...messages.training import Training, Update
from ...pool import usable_cores
from ..clients import SimulatedClient
from . import worker
from .executor import Blueprint, Executor, refuse_changes

_PIECES = 4  # of each worker's part, so that a quick worker can take over from a slow one

_OWN_CLUSTER = {
    "distributed.worker.daemon": False,  # so that a DataLoader can have processes
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,  # it slows training down
    "distributed.scheduler.work-stealing-interval": "50ms",
    "distributed.worker.profile.enabled": False,
}


class Dask(Executor):
    """Clients train on a Dask cluster. Its tasks have no side effects, so any may run again."""

    class Options(BaseOptions):
        address: str | None = None
        """Of a scheduler, as in `tcp://host:8786`. Without it, a cluster is started on loopback."""
        workers: int | None = Field(None, ge=1, le=4096)
        """How many to start, one for each core by default. With an address, how many to wait for."""
        patience: Seconds = 60.0
        """How long to wait for the scheduler and its workers."""

    options: Options

    def problems(self, settings: Settings) -> Iterator[str]:
        with needs_extra("dask", "the dask executor"):
            import distributed  # noqa: F401
        if settings.tables:
            yield "can't work with tables: a task that is run again would push twice"

    def note_built(self, task: Task) -> None:
        self._as_built = _attributes(task)

    @contextmanager
    def opened(self, blueprints: Callable[[], Blueprint], task: Task) -> Iterator[None]:
        import dask
        from distributed import Client

        refuse_changes(_attributes(task), self._as_built)
        options = self.options
        self._blueprint = blueprints()
        self._blueprint.container()  # an error is quicker and clearer here than on a worker
        self._models: dict[int, Any] = {}
        with ExitStack() as stack:
            # The model travels in a task, and is not scattered, so that it outlives every worker.
            stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}))
            try:
                address = options.address or stack.enter_context(self._cluster())
                client: Any = Client(address, timeout=options.patience, set_as_default=False)
                self._client = stack.enter_context(client)
                client.wait_for_workers(options.workers or 1, timeout=options.patience)
            except (OSError, RuntimeError, ValueError) as error:
                place = options.address or "loopback. A script needs `if __name__ == '__main__':`"
                raise ConnectionFailed(f"there is no Dask cluster at {place} ({cause(error)})") from error
            stack.callback(self._models.clear)
            self._lanes = sum(client.nthreads().values())  # fixed, so that a lost worker changes no rounding
            yield

    def start(self, trainings: Sequence[Training], may_sum: bool) -> list[Callable[[], Update]]:
        clients = [cast(SimulatedClient, training.train) for training in trainings]
        models = self._shipped(trainings)
        count = min(len(clients), _PIECES * self._lanes) if may_sum else len(clients)
        name = uuid.uuid4().hex
        pieces = []
        for piece in range(count):
            orders = [worker.Order(clients[n], trainings[n].plan) for n in range(piece, len(clients), count)]
            work = partial(worker.train, self._blueprint, orders, may_sum)
            pieces.append(self._client.submit(work, models[piece], key=(f"train-{name}", piece)))
        if may_sum:
            merge = partial(worker.merge, self._blueprint)
            lanes = min(count, self._lanes)
            pieces = [
                self._client.submit(merge, models[0], *pieces[lane::lanes], key=(f"merge-{name}", lane))
                for lane in range(lanes)
            ]
        batches = [_Awaited(piece) for piece in pieces]
        by_piece = [batches[piece % len(batches)] for piece in range(count)]
        return [partial(by_piece[n % count].update_of, client) for n, client in enumerate(clients)]

    def _shipped(self, trainings: Sequence[Training]) -> list[Any]:
        """All who train for an iteration start from the same model, so it is sent once."""
        models = {training.plan.iteration: training.model for training in trainings}
        for iteration in self._models.keys() - models.keys():
            del self._models[iteration]
        for iteration in models.keys() - self._models.keys():
            self._models[iteration] = self._client.submit(worker.Shipment(models[iteration]), pure=False)
        return [self._models[training.plan.iteration] for training in trainings]

    @contextmanager
    def _cluster(self) -> Iterator[Any]:
        import dask
        from distributed import LocalCluster

        environment = set(os.environ)
        with dask.config.set(_OWN_CLUSTER):
            cluster: Any = LocalCluster(
                n_workers=self.options.workers or usable_cores(),
                threads_per_worker=1,
                memory_limit=None,
                silence_logs=logging.CRITICAL,
                # With any other values of these, Dask looks up an outside address or listens on all.
                host="127.0.0.1",
                protocol="tcp://",
                processes=True,
                scheduler_port=0,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            )
            try:
                with cluster:
                    yield cluster
            finally:
                for name in os.environ.keys() - environment:  # Dask sets its workers' variables here
                    del os.environ[name]


def _attributes(task: Task) -> dict[str, object]:
    """Returns the attributes that a user might set by hand."""
    plain = (int, float, str, Path, list, tuple, dict, BaseModel)
    public = {name: value for name, value in vars(task).items() if name[0] != "_" and name != "tables"}
    shown = {f"task.{name}": repr(value) for name, value in public.items() if isinstance(value, plain)}
    return {"task": id(task), **shown}


class _Awaited:
    """A batch of updates, fetched when the first is asked for."""

    def __init__(self, future: Any) -> None:
        self._future = future
        self._batch = worker.Batch()

    def update_of(self, client: SimulatedClient) -> Update:
        if self._future:
            try:
                self._batch = self._future.result()
                self._future = None
            except KernelyardError:
                raise
            except Exception as error:
                raise TaskError(f"the Dask cluster failed to train the clients: {cause(error)}") from error
        client.state.clear()
        client.state.update(self._batch.states.pop(client.index))
        return self._batch.updates.pop(client.index)
