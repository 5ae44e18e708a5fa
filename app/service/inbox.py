"""All that a service stages: the uploads that are under way, and the updates that it has accepted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import StateError
from ..rounds.dispatcher import Dispatcher
from ..rounds.presence import Direction
from ..state.staging import Staging
from ..state.tokens import Tokens
from .transfers import Progress
from .update_log import UpdateLog
from .uploads import Note, Uploads


class Inbox:
    """Open it after the job, and before any request is served."""

    def __init__(self, staging: Staging, dispatcher: Dispatcher, tokens: Tokens) -> None:
        self.staging = staging
        self.log = UpdateLog(staging, dispatcher, tokens)
        self.uploads = Uploads(staging, dispatcher.coordinator.settings.server.stall, self._progress_of)
        self._dispatcher = dispatcher

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self.staging.opened():
            wanted = self.uploads.load()
            wanted |= self.log.replay(self.uploads.notes())
            for name in set(self.staging.names()) - wanted:
                self.staging.delete(name)
            yield
            with suppress(StateError):  # the next start will see to it
                self.tidy()

    def tidy(self) -> None:
        """Deletes what is no longer needed. Call it often."""
        self.log.tidy()
        self.uploads.tidy(self._is_useless)

    def is_watched(self, kernel: str) -> bool:
        """Only a model's transfers are watched. A client may have any number of processes that use tables."""
        kernels = self._dispatcher.kernels
        return kernel in kernels and kernels[kernel].max_bytes is None

    def progress(self, client: str, kernel: str, direction: Direction, total: int) -> Progress:
        job = self._dispatcher.coordinator.job
        return Progress(job, client if self.is_watched(kernel) else None, direction, total)

    def _is_useless(self, note: Note) -> bool:
        """An update that can no longer count holds a client's raw work, so it goes at once."""
        job = self._dispatcher.coordinator.job
        if note.iteration is None:
            return False
        is_late = note.iteration <= job.commit.iteration and not job.protocol.holds_place(note.client)
        return is_late or job.state == "finished"

    def _progress_of(self, note: Note) -> Progress:
        return self.progress(note.client, note.kernel, "upload", note.size)
