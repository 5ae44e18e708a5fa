"""The ASGI app."""

import asyncio
import inspect
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from ...config.settings import Settings
from ..cost.timing import server_timing
from ..errors import KernelyardError, Refusal, StateError, suggest
from ..messages.http import checked_id
from ..messages.task import Task
from ..rounds.dispatcher import Dispatcher
from ..rounds.job import Job
from ..tensors.model import Array, Model
from ..tensors.spec import globs
from .bodies import Bodies
from .engine import Engine
from .identity import Authenticator, Identity, claimed_id
from .metrics import Metrics
from .replies import Call, refusal_response
from .routes import routes_of
from .tokens import Tokens, state_dir_of

logger = logging.getLogger("kernelyard")


class Service:
    """A job over HTTP. It starts when it is entered, at its lifespan's start-up or at its first request."""

    def __init__(
        self,
        model: Model | None = None,
        buffers: Iterable[str] = (),
        *,
        settings: Settings,
        first_model: Callable[[], Model],
        task: Callable[[], Task],
        jobs: Callable[..., Job],
        dispatchers: Callable[[Job], Dispatcher],
        authenticator: Authenticator,
        tokens: Tokens,
    ) -> None:
        folder, buffers = (
            state_dir_of(settings),
            globs(buffers) + globs(task().buffers if settings.job.task else ()),
        )
        self.job = jobs(first_model() if model is None else model, state_dir=folder, buffers=buffers)
        self.tokens, self.tables, self._authenticator = tokens, self.job.tables, authenticator
        self._engine, self._metrics = Engine(dispatchers(self.job)), Metrics(self.job)
        self._routes = routes_of(
            self._engine, Bodies(self._engine, folder, settings.server.stall), self._metrics
        )

    def __enter__(self) -> Self:
        self._engine.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish the work under way and release the state folder. It can't be started again."""
        self._engine.close()

    def drain(self) -> None:
        """End the long polls, so that a server that is stopping needn't wait for them."""
        self._engine.drain()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For a host's `lifespan=`."""
        await asyncio.to_thread(self._engine.start)
        try:
            yield
        finally:
            await asyncio.to_thread(self.close)

    @property
    def model(self) -> dict[str, Array]:
        """The last commit."""
        return dict(self._opened().commit.model)

    def status(self) -> dict[str, Any]:
        return self._opened().status()

    def pause(self, reason: str = "paused by the host") -> None:
        self._opened().pause(reason)

    def resume(self) -> None:
        self._opened().resume()

    def _opened(self) -> Job:
        if not self._engine.has_started:
            self._engine.start()
        return self.job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await Router(lifespan=self.lifespan)(scope, receive, send)
        start, costs = time.perf_counter(), dict[str, float]()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            response = await self._respond(Request(scope, receive), path, costs)
        except Refusal as refusal:
            response = refusal_response(refusal)
            _release(refusal)
        except Exception as error:
            logger.error("%r failed: %s", path, error, exc_info=not isinstance(error, KernelyardError))
            passing = isinstance(error, StateError)
            reason = "the server's log says why"
            response = refusal_response(Refusal("unavailable" if passing else "failed", reason))
            _release(error)
        seconds = time.perf_counter() - start
        response.headers["Server-Timing"] = server_timing(costs, self.job.ledger, total=seconds)
        self._metrics.observe(path if path in self._routes else "other", response.status_code, seconds)
        return await response(scope, receive, send)

    async def _respond(self, request: Request, path: str, costs: dict[str, float]) -> Response:
        route = self._routes.get(path)
        identity = Identity("") if route and not route.roles else await self._identify(request)
        if route is None:
            raise Refusal("unknown", f"there is no route {path!r:.100}. {suggest(path, self._routes)}")
        if route.roles:
            identity.require(route.roles)
        if request.method != route.method:
            raise Refusal("wrong_method", f"this route takes {route.method}")
        if not self._engine.is_open and path != "/v1/health":
            try:
                await self._engine.run(self._engine.start)
            except StateError as error:
                logger.error("the service can't start: %s", error)
                raise Refusal(
                    "unavailable", str(error) if route.roles else "the job can't be opened"
                ) from None
        return await route.handle(Call(request, identity, costs))

    async def _identify(self, request: Request) -> Identity:
        authenticate = self._authenticator
        direct = inspect.iscoroutinefunction(authenticate)
        try:
            verdict: Any = authenticate(request) if direct else await self._engine.run(authenticate, request)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        except HTTPException as error:
            if error.status_code not in (401, 403):
                raise
            raise Refusal(
                "unauthorized" if error.status_code == 401 else "forbidden", str(error.detail)
            ) from None
        if not verdict:
            raise Refusal("unauthorized", "the request has no valid token or other credentials")
        identity = verdict if isinstance(verdict, Identity) else Identity(verdict)
        if claimed_id(request) not in (None, checked_id(identity.client)):
            raise Refusal("forbidden", f"these credentials are those of {identity.client!r}")
        return identity


def _release(error: BaseException | None) -> None:
    """Its frames hold the upload, in a cycle with a future, and would keep it until the next collection."""
    while error:
        error.__traceback__, error = None, error.__context__
