"""The route of one round kernel."""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qs

from pydantic_core import from_json
from starlette.responses import Response

from ...config.options import validate
from ..errors import Refusal, SettingsError, suggest
from ..messages.http import GUEST, MAX_WAIT, MESSAGE
from ..messages.requests import Request
from ..rounds.job import Job
from .bodies import SMALL, Bodies, declared_size
from .engine import Engine
from .exchange import Exchange
from .replies import Call, TensorResponse
from .transfers import Watch, unwatched, watched

_MAX_FOLLOWING = 3


class KernelRoute:
    """Reads a kernel's request from HTTP, and holds a reply of "not yet" for as long as the caller asks."""

    def __init__(self, name: str, engine: Engine, bodies: Bodies) -> None:
        self._name = name
        self._engine = engine
        self._bodies = bodies
        self._kernels = engine.dispatcher.kernels
        self._with_tensors = {
            name for name, kernel in self._kernels.items() if "tensors" in kernel.request.model_fields
        }
        self._takes_tensors = name in self._with_tensors

    async def __call__(self, call: Call) -> Response:
        engine = self._engine
        wait, following = _query(call.request.scope["query_string"])
        watch = self._note_contact(call)
        if self._takes_tensors:
            exchange = await self._upload(call, following, watch)
        else:
            exchange = self._exchange(call, await self._bodies.small(call.request), following)
            if response := exchange.answer_at_once():
                return response
            await engine.run(exchange.proceed, exclusive=exchange.exclusive)

        until = time.monotonic() + wait
        while True:
            if exchange.blocked:
                await engine.advanced()
            if exchange.is_complete or (self._takes_tensors and not exchange.answered):
                break
            if exchange.pending:
                if wait and engine.draining and not exchange.answered:
                    raise Refusal("unavailable", "the service is stopping", 1)
                if engine.draining or not await self._news(call, exchange.news, until - time.monotonic()):
                    break
            await engine.run(exchange.proceed, exclusive=exchange.exclusive)
        response = exchange.response()
        if isinstance(response, TensorResponse):
            response.watch = watch
        return response

    def _note_contact(self, call: Call) -> Watch:
        """Only a model's transfers are watched. A client may have any number of processes that use tables."""
        if self._kernels[self._name].max_bytes is not None:
            return unwatched
        job = self._engine.job
        job.presence.hear(call.identity.client, call.request.headers.get(GUEST, "")[:64])
        return partial(watched, job, call.identity.client)

    async def _upload(self, call: Call, following: list[str], watch: Watch) -> Exchange:
        """Returns an exchange whose first step has been taken. What is bound to fail is refused unread."""
        client = call.identity.client
        dispatcher = self._engine.dispatcher
        try:
            size = declared_size(call.request, dispatcher.max_bytes(self._name))
        except Refusal as refusal:
            await self._engine.run(dispatcher.refused, client, self._name, refusal, exclusive=True)
            raise
        exchange = self._exchange(call, call.request.headers.get(MESSAGE, "").encode("latin-1"), following)
        with watch("upload", size) as moved:
            if size > SMALL:
                await self._take_first_step(exchange, exchange.admit)
            async with self._bodies.large(call.request, client, size, moved) as data:
                await self._take_first_step(exchange, exchange.proceed, data)
        return exchange

    async def _take_first_step(self, exchange: Exchange, step: Callable[..., None], *args: Any) -> None:
        await self._engine.run(step, *args, exclusive=exchange.exclusive)
        while exchange.blocked and not (exchange.answered or exchange.pending):
            await self._engine.advanced()
            await self._engine.run(step, *args, exclusive=exchange.exclusive)

    async def _news(self, call: Call, seen: int, seconds: float) -> bool:
        """Waits for the job's news. Returns False if the time runs out, or the caller hangs up, first."""
        if seconds <= 0:
            return False
        with self._engine.news_after(seen) as news:
            gone: asyncio.Future[Any] = asyncio.ensure_future(call.request.receive())
            try:
                done, _ = await asyncio.wait([news, gone], timeout=seconds, return_when="FIRST_COMPLETED")
            finally:
                gone.cancel()
        if gone in done:
            hang_up = partial(Job.hang_up, client=call.identity.client)
            await self._engine.run(self._engine.change, hang_up, exclusive=True)
        return done == {news}

    def _exchange(self, call: Call, message: bytes, following: list[str]) -> Exchange:
        steps = [(self._name, self._request(self._name, message))]
        for name in following:
            if name not in self._kernels or name in self._with_tensors:
                raise Refusal("malformed", f"`then` can't name {name!r:.60}. {suggest(name, self._kernels)}")
            call.identity.require(self._engine.dispatcher.roles(name))
            steps.append((name, self._request(name, b"")))
        return Exchange(self._engine.dispatcher, call, steps)

    def _request(self, name: str, message: bytes) -> Request:
        has_tensors = name in self._with_tensors
        place = f"the {MESSAGE} header" if has_tensors else name
        try:
            fields = from_json(message or b"{}") | ({"tensors": None} if has_tensors else {})
            return validate(self._kernels[name].request, fields)
        except SettingsError as error:
            raise Refusal("malformed", f"in {place}, {error.problems[0]!s:.400}") from None
        except (ValueError, TypeError) as error:
            raise Refusal("malformed", f"the message in {place} should be a JSON object: {error}") from None


@lru_cache(maxsize=16)
def _query(text: bytes) -> tuple[float, list[str]]:
    """Returns the seconds to wait, and the kernels that follow."""
    query = parse_qs(text.decode("latin-1"))
    wait = query.get("wait", ["0"])[0]
    following = query.get("then", [])
    if not (wait.isascii() and wait.replace(".", "", 1).isdecimal()):
        raise Refusal("malformed", "`wait` should be a number of seconds")
    if len(following) > _MAX_FOLLOWING:
        raise Refusal("malformed", f"`then` may be given {_MAX_FOLLOWING} times at most")
    return min(float(wait), MAX_WAIT), following
