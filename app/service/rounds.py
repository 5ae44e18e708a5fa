"""The route of one round kernel."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs

from pydantic_core import from_json
from starlette.responses import Response

from ...config.options import validate
from ..errors import Refusal, SettingsError, TensorError, suggest
from ..messages.http import MAX_WAIT, MESSAGE
from ..messages.requests import Reply, Request
from ..rounds.dispatcher import Dispatcher
from ..tensors.wire import decode
from .bodies import SMALL, Bodies, declared_size
from .engine import Engine
from .replies import Call, reply_response

_MAX_FOLLOWING = 3
_MAX_EARLIER = 1024  # earlier replies travel in a header, and proxies allow few kilobytes of those


@dataclass
class Exchange:
    """A request, and those that the caller asked to have follow it. That saves it round trips."""

    dispatcher: Dispatcher
    call: Call
    steps: list[tuple[str, Request]]
    answered: list[Reply] = field(default_factory=list)
    pending: Reply | None = None

    def proceed(self, data: Any = None) -> Response | None:
        """Take steps until a reply needs the body. None if one is pending. `data` holds the first tensors."""
        self.pending = None
        for name, request in self.steps[len(self.answered) :]:
            if data is not None and not self.answered:
                request = request.model_copy(update={"tensors": _decoded(data)})
            try:
                reply = self.dispatcher.call(self.call.identity.client, request, name, self.call.costs)
            except Refusal:
                if not self.answered:
                    raise
                break  # the earlier steps stand, and the caller can ask for this one itself
            if reply.pending:
                self.pending = reply
                return None
            self.answered.append(reply)
            if len(self.answered) == len(self.steps) or not _fits_a_header(reply):
                break
        return self.response()

    def response(self) -> Response:
        *earlier, last = [*self.answered, self.pending] if self.pending else self.answered
        return reply_response(last, earlier)


class RoundRoute:
    def __init__(self, name: str, engine: Engine, bodies: Bodies) -> None:
        self._name, self._engine, self._bodies = name, engine, bodies
        self._kernels = engine.dispatcher.kernels
        self._with_tensors = {
            name for name, kernel in self._kernels.items() if "tensors" in kernel.request.model_fields
        }
        self._takes_tensors = name in self._with_tensors
        self._limit = self._kernels[name].max_bytes(engine.job) if self._takes_tensors else 0

    async def __call__(self, call: Call) -> Response:
        engine, request, client = self._engine, call.request, call.identity.client
        wait, following = _query(request.scope["query_string"])
        size = declared_size(request, self._limit) if self._takes_tensors else 0
        text = request.headers.get(MESSAGE, "").encode("latin-1")
        message = self._message(
            self._name, text if self._takes_tensors else await self._bodies.small(request)
        )
        exchange = Exchange(engine.dispatcher, call, [(self._name, message)])
        exchange.steps += [self._follower(name, call) for name in following]
        exclusive = any(self._kernels[name].exclusive for name, _ in exchange.steps)

        seen = engine.changes
        if self._takes_tensors:
            if size > SMALL:
                await engine.run(engine.dispatcher.admit, client, message, self._name, exclusive=exclusive)
            async with self._bodies.large(request, client, size) as data:
                response = await engine.run(exchange.proceed, data, exclusive=exclusive)
            del data
        else:
            response = await engine.run(exchange.proceed, exclusive=exclusive)

        until = time.monotonic() + wait
        while exchange.pending and (exchange.answered or not self._takes_tensors):
            if wait and engine.draining and not exchange.answered:
                raise Refusal("unavailable", "the service is stopping", 1)
            if engine.draining or not await self._news(call, seen, until - time.monotonic()):
                break
            seen = engine.changes
            response = await engine.run(exchange.proceed, exclusive=exclusive)
        return response or exchange.response()

    async def _news(self, call: Call, seen: int, seconds: float) -> bool:
        """Wait for the job to change. False if the time runs out, or the caller hangs up, first."""
        if seconds <= 0:
            return False
        with self._engine.change_after(seen) as change:
            gone: asyncio.Future[Any] = asyncio.ensure_future(call.request.receive())
            try:
                done, _ = await asyncio.wait([change, gone], timeout=seconds, return_when="FIRST_COMPLETED")
            finally:
                gone.cancel()
        if gone in done:
            await self._engine.run(self._engine.job.leave, call.identity.client, exclusive=True)
        return done == {change}

    def _follower(self, name: str, call: Call) -> tuple[str, Request]:
        if name not in self._kernels or name in self._with_tensors:
            raise Refusal("malformed", f"`then` can't name {name!r:.60}. {suggest(name, self._kernels)}")
        call.identity.require(self._kernels[name].roles)
        return name, self._message(name, b"")

    def _message(self, name: str, text: bytes) -> Request:
        kind = self._kernels[name].request
        place, more = (
            (f"the {MESSAGE} header", {"tensors": None}) if name in self._with_tensors else (name, {})
        )
        try:
            return validate(kind, from_json(text or b"{}") | more)
        except SettingsError as error:
            raise Refusal("malformed", f"in {place}, {error.problems[0]!s:.400}") from None
        except (ValueError, TypeError) as error:
            raise Refusal("malformed", f"the message in {place} should be a JSON object: {error}") from None


def _fits_a_header(reply: Reply) -> bool:
    return vars(reply).get("tensors") is None and len(reply.model_dump_json()) <= _MAX_EARLIER


def _decoded(data: Any) -> Any:
    try:
        return decode(data)
    except TensorError as error:
        raise Refusal("malformed", str(error)) from None


@lru_cache(maxsize=16)
def _query(text: bytes) -> tuple[float, list[str]]:
    """The seconds to wait, and the kernels that follow."""
    query = parse_qs(text.decode("latin-1"))
    wait, following = query.get("wait", ["0"])[0], query.get("then", [])
    if not (wait.isascii() and wait.replace(".", "", 1).isdecimal()):
        raise Refusal("malformed", "`wait` should be a number of seconds")
    if len(following) > _MAX_FOLLOWING:
        raise Refusal("malformed", f"`then` may be given {_MAX_FOLLOWING} times at most")
    return min(float(wait), MAX_WAIT), following
