"""Receives request bodies, within limits of size, time and memory."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
from starlette.requests import Request

from ..errors import Refusal
from ..files import as_state_error
from ..messages.requests import MAX_JSON_BYTES
from ..rounds.dispatcher import too_large
from .engine import Engine
from .transfers import Moved

MAX_UPLOADS = 4
"""How many uploads one client may have under way."""
SMALL = 1 << 18
"""A server's own buffer for a connection holds this much, so rationing such a body would save nothing."""


def declared_size(request: Request, limit: int) -> int:
    """Returns the most bytes that the body may hold. One that says it is over the limit is refused unread."""
    declared = request.headers.get("Content-Length")
    if declared is None:
        return limit
    if not (declared.isascii() and declared.isdecimal()):
        raise Refusal("malformed", "Content-Length is not a number")
    if len(declared) > 20 or int(declared) > limit:
        raise too_large(limit)
    return int(declared)


class Bodies:
    """A few large uploads at a time go to memory. One that has to wait goes to disk, and is not starved."""

    def __init__(self, engine: Engine, folder: Path | None, stall: float) -> None:
        self._engine = engine
        self._folder = folder
        self._stall = stall
        self._in_memory = asyncio.Semaphore(4)
        self._on_disk = asyncio.Semaphore(16)
        self._uploading: Counter[str] = Counter()

    async def small(self, request: Request) -> bytes:
        return b"".join(
            [piece async for piece in self._pieces(request, declared_size(request, MAX_JSON_BYTES))]
        )

    @asynccontextmanager
    async def large(self, request: Request, client: str, size: int, moved: Moved) -> AsyncIterator[Any]:
        """Gives a buffer that holds the body while the block lasts. `moved` is told of each piece."""
        if self._uploading[client] >= MAX_UPLOADS:
            raise Refusal("busy", f"{client} already has {MAX_UPLOADS} uploads under way", 1)
        async with AsyncExitStack() as stack:
            self._uploading[client] += 1
            stack.callback(self._finished, client)
            if size <= SMALL or await _take_place(self._in_memory, 1, stack):
                yield await self._to_memory(request, size, moved)
            else:
                # A body that is being read ties up more buffers than one that waits, so these queue too.
                await _take_place(self._on_disk, 10, stack)
                yield await self._to_disk(request, size, moved)

    def _finished(self, client: str) -> None:
        self._uploading[client] -= 1
        if not self._uploading[client]:
            del self._uploading[client]

    async def _to_memory(self, request: Request, size: int, moved: Moved) -> Any:
        data = np.empty(size, np.uint8).data
        filled = 0
        async for piece in self._pieces(request, size):
            moved(len(piece))
            data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return data[:filled]

    async def _to_disk(self, request: Request, size: int, moved: Moved) -> Any:
        run = self._engine.run
        with (
            as_state_error("hold an upload on disk"),
            await run(lambda: tempfile.TemporaryFile(dir=self._folder)) as file,
        ):
            async for piece in self._pieces(request, size):
                moved(len(piece))
                await run(file.write, piece)
            return await run(np.memmap, file, np.uint8, "r") if file.tell() else b""

    async def _pieces(self, request: Request, limit: int) -> AsyncIterator[bytes]:
        more = True
        left = limit
        while more:
            try:
                async with asyncio.timeout(self._stall):
                    event = await request.receive()
            except TimeoutError:
                raise Refusal("stalled", f"nothing of the body came for {self._stall:g}s") from None
            if event["type"] != "http.request":
                raise Refusal("malformed", "the body was cut short")
            piece = event.get("body", b"")
            more = event.get("more_body", False)
            left -= len(piece)
            if left < 0:
                raise too_large(limit)
            yield piece


async def _take_place(places: asyncio.Semaphore, patience: float, stack: AsyncExitStack) -> bool:
    try:
        async with asyncio.timeout(patience):
            await stack.enter_async_context(places)
    except TimeoutError:
        return False
    return True
