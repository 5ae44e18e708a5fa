"""A request, and those that its caller asked to have follow it, which saves it round trips."""

from typing import Any

from starlette.responses import Response

from ..errors import Refusal, TensorError
from ..messages.requests import Reply, Request
from ..rounds.dispatcher import Dispatcher
from ..rounds.job import NotYet
from ..tensors.model import Owned
from ..tensors.wire import decode
from .replies import Call, reply_response

_MAX_EARLIER_BYTES = 1024  # earlier replies travel in a header, and proxies allow few kilobytes of those


class Exchange:
    """Takes its steps, each a kernel's name and a request, as far as the job allows."""

    def __init__(self, dispatcher: Dispatcher, call: Call, steps: list[tuple[str, Request]]) -> None:
        self._dispatcher = dispatcher
        self._call = call
        self._steps = steps
        self._response: Response | None = None
        self.exclusive = any(dispatcher.kernels[name].exclusive for name, _ in steps)
        self.answered: list[Reply] = []
        self.pending: Reply | None = None
        """The reply to the next step, if it says "not yet"."""
        self.blocked = False
        """True if the coordinator must advance before anything more is done or sent."""
        self.news = 0
        """The job's `news` just before the last step."""

    @property
    def is_complete(self) -> bool:
        return self._response is not None

    def answer_at_once(self) -> Response | None:
        """Returns the response to a lone request that its kernel can answer with no work."""
        name, request = self._steps[0]
        job = self._dispatcher.coordinator.job
        reply = self._dispatcher.kernels[name].answer_at_once(job, self._call.identity.client, request)
        return reply_response(reply, ()) if reply and len(self._steps) == 1 else None

    def admit(self) -> None:
        """Raises the `Refusal` that the first request would get whatever its tensors are."""
        name, request = self._steps[0]
        try:
            self._dispatcher.admit(self._call.identity, request, name)
            self.blocked = False
        except NotYet:
            self.blocked = True

    def proceed(self, data: Any = None) -> None:
        """Goes on until it is complete, pending or blocked. `data` holds the first request's tensors."""
        self.pending = None
        self.blocked = False
        while not (self.is_complete or self.pending or self.blocked):
            name, request = self._steps[len(self.answered)]
            if data is not None and not self.answered:
                request = request.model_copy(update={"tensors": _decoded(data)})
            try:
                self._take(name, request)
            except NotYet:
                self.blocked = True
            except Refusal:
                if not self.answered:
                    raise
                self._response = (
                    self.response()
                )  # the earlier steps stand, and it can ask for this one itself

    def response(self) -> Response:
        if self._response:
            return self._response
        *earlier, last = [*self.answered, self.pending] if self.pending else self.answered
        return reply_response(last, earlier)

    def _take(self, name: str, request: Request) -> None:
        job = self._dispatcher.coordinator.job
        self.news = job.news
        chores = job.chores
        reply = self._dispatcher.answer(self._call.identity, request, name, self._call.costs)
        self.blocked = job.chores != chores and self._dispatcher.kernels[name].exclusive
        if reply.pending:
            self.pending = reply
            return
        self.answered.append(reply)
        if len(self.answered) == len(self._steps) or not _fits_a_header(reply):
            self._response = self.response()


def _fits_a_header(reply: Reply) -> bool:
    return vars(reply).get("tensors") is None and len(reply.model_dump_json()) <= _MAX_EARLIER_BYTES


def _decoded(data: Any) -> Any:
    try:
        return Owned(decode(data))
    except TensorError as error:
        raise Refusal("malformed", str(error)) from None
