"""The route of one round kernel."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qs

from pydantic_core import from_json
from starlette.responses import Response

from ...config.options import validate
from ..client.http import LONGEST_WAIT, MESSAGE
from ..errors import Refusal, SettingsError, TensorError
from ..rounds.messages import Request
from ..tensors.wire import decode
from .bodies import SMALL, Bodies, declared_size
from .engine import Engine
from .replies import Call, reply_response

T = TypeVar("T")


class RoundRoute:
    def __init__(self, name: str, engine: Engine, bodies: Bodies) -> None:
        self._name, self._engine, self._bodies = name, engine, bodies
        self._kernel = engine.dispatcher.kernels[name]
        self._takes_tensors = "tensors" in self._kernel.request.model_fields
        self._limit = self._kernel.most_bytes(engine.job) if self._takes_tensors else 0

    async def __call__(self, call: Call) -> Response:
        wait, client = _seconds_to_wait(call), call.identity.client
        if not self._takes_tensors:
            return await self._answer(call, self._message(await self._bodies.small(call.request)), wait)
        size = declared_size(call.request, self._limit)
        message = self._message(call.request.headers.get(MESSAGE, "").encode("latin-1"), tensors=None)
        if size > SMALL:
            await self._run(self._engine.dispatcher.admit, client, message, self._name)
        async with self._bodies.large(call.request, client, size) as data:
            return (await self._run(self._call, call, message, data))[1]

    async def _answer(self, call: Call, message: Request, wait: float) -> Response:
        """Holds a pending reply back until it changes, the wait is over or the caller has gone."""
        engine, until = self._engine, time.monotonic() + wait
        while True:
            with engine.next_change() as change:
                pending, response = await self._run(self._call, call, message, None)
                if pending and wait and engine.draining:
                    raise Refusal("unavailable", "the service is stopping", 1)
                if not pending or (left := until - time.monotonic()) <= 0:
                    return response
                gone: asyncio.Future[Any] = asyncio.ensure_future(call.request.receive())
                try:
                    done, _ = await asyncio.wait([change, gone], timeout=left, return_when="FIRST_COMPLETED")
                finally:
                    gone.cancel()
            if gone in done:
                await self._run(engine.job.leave, call.identity.client)
            if done != {change}:
                return response

    def _call(self, call: Call, message: Request, data: Any) -> tuple[bool, Response]:
        if data is not None:
            try:
                message = message.model_copy(update={"tensors": decode(data)})
            except TensorError as error:
                raise Refusal("malformed", str(error)) from None
        reply = self._engine.dispatcher.call(call.identity.client, message, self._name, call.costs)
        return reply.pending, reply_response(reply)

    def _run(self, work: Callable[..., T], *args: Any) -> Awaitable[T]:
        return self._engine.run(work, *args, exclusive=self._kernel.exclusive)

    def _message(self, text: bytes, **more: Any) -> Request:
        place = f"the {MESSAGE} header" if self._takes_tensors else "the body"
        try:
            return validate(self._kernel.request, from_json(text or b"{}") | more)
        except SettingsError as error:
            raise Refusal("malformed", f"in {place}, {error.problems[0]!s:.400}") from None
        except (ValueError, TypeError) as error:
            raise Refusal("malformed", f"{place} should be a JSON object: {error}") from None


def _seconds_to_wait(call: Call) -> float:
    text = parse_qs(call.request.scope["query_string"].decode("latin-1")).get("wait", ["0"])[0]
    if not (text.isascii() and text.replace(".", "", 1).isdecimal()):
        raise Refusal("malformed", "`wait` should be a number of seconds")
    return min(float(text), LONGEST_WAIT)
