"""The table of routes."""

import inspect
from collections.abc import Callable
from typing import Any, get_args

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from ..errors import RegistrationError
from ..rounds.kernels import Role, RoundKernel
from .bodies import Bodies
from .engine import Engine
from .metrics import Metrics
from .openapi import describe
from .replies import Call, Route, as_json
from .rounds import RoundRoute

ANYONE: tuple[str, ...] = ()
MEMBERS = get_args(Role)
ADMINS = ("admin",)


def routes_of(engine: Engine, bodies: Bodies, metrics: Metrics) -> dict[str, Route]:
    job, kernels = engine.job, dict[str, RoundKernel]()

    def route(method: str, roles: tuple[str, ...], summary: str, answer: Callable[[Call], Any]) -> Route:
        def respond(call: Call) -> Response:
            result = answer(call)
            return result if isinstance(result, Response) else as_json(result)

        return Route(method, roles, lambda call: engine.run(respond, call), summary)

    def pause(call: Call) -> object:
        job.pause(f"paused by {call.identity.client}")
        return job.status()

    def resume(call: Call) -> object:
        job.resume()
        return job.status()

    def costs(call: Call) -> object:
        return {"kernels": job.ledger.by_kernel(), "clients": job.ledger.by_client()}

    def prometheus(call: Call) -> object:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def openapi(call: Call) -> object:
        return describe(routes, kernels, call.request.scope.get("root_path", ""))

    async def fine(call: Call) -> Response:
        return as_json({"ok": True})

    routes = {
        "/v1/health": Route("GET", ANYONE, fine, "The process is alive."),
        "/v1/ready": Route("GET", ANYONE, fine, "The job is open and takes requests."),
        "/v1/status": route("GET", MEMBERS, "Where the job stands.", lambda call: job.status()),
        "/v1/openapi.json": route("GET", MEMBERS, "This description.", openapi),
        "/v1/pause": route("POST", ADMINS, "Start and commit nothing until resumed.", pause),
        "/v1/resume": route("POST", ADMINS, "Go on after a pause.", resume),
        "/v1/costs": route("GET", ADMINS, "Costs by round kernel and by client.", costs),
        "/v1/metrics": route("GET", ADMINS, "Prometheus metrics.", prometheus),
    }
    offered = [("POST", f"/v1/{name}", name) for name in engine.dispatcher.kernels]
    for method, path, name in [*offered, ("GET", "/v1/model", "get_model")]:
        if path in routes:
            raise RegistrationError(f"the round kernel {name} can't have {path}, which is in use")
        if kernel := engine.dispatcher.kernels.get(name):
            summary = (inspect.getdoc(kernel) or "").partition("\n")[0]
            kernels[path] = kernel
            routes[path] = Route(method, kernel.roles or ADMINS, RoundRoute(name, engine, bodies), summary)
    return routes
