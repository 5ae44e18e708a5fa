"""The service's description, from its routes and the messages of its round kernels."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ..messages.http import CLIENT, MAX_WAIT, MESSAGE, STATUSES, TENSORS
from ..rounds.kernels import RoundKernel
from .replies import Route

Json = dict[str, Any]

_BYTES = {TENSORS: {"schema": {"type": "string", "format": "binary", "description": "A safetensors file."}}}


class Refusal(BaseModel):
    code: str
    message: str
    retry_after: float | None


def describe(routes: Mapping[str, Route], kernels: Mapping[str, RoundKernel], prefix: str) -> Json:
    """Returns an OpenAPI document. `kernels` holds the kernel behind each path that has one."""
    models = [Refusal, *(model for k in kernels.values() for model in (k.request, k.request.reply))]
    links, document = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def as_json(model: type[BaseModel]) -> Json:
        return {"application/json": {"schema": links[model, "validation"]}}

    def operation(path: str, route: Route) -> Json:
        refused = {
            "description": ", ".join(f"{n} {code}" for code, n in STATUSES.items()),
            "content": as_json(Refusal),
        }
        success: Json = {"description": "Success."}
        about: Json = {"summary": route.summary, "responses": {"200": success, "default": refused}}
        if route.roles:
            about["description"] = f"Roles: {', '.join(route.roles)}."
        else:
            about["security"] = []
        if kernel := kernels.get(path):
            request = kernel.request
            reply = request.reply
            about["parameters"] = [
                {
                    "name": "wait",
                    "in": "query",
                    "schema": {"type": "number", "minimum": 0, "maximum": MAX_WAIT},
                },
                {"name": "then", "in": "query", "schema": {"type": "array", "items": {"type": "string"}}},
                {"name": CLIENT, "in": "header", "schema": {"type": "string"}},
            ]
            if "tensors" in request.model_fields:
                about["parameters"].append({"name": MESSAGE, "in": "header", "content": as_json(request)})
                about["requestBody"] = {"required": True, "content": _BYTES}
            elif route.method == "POST":
                about["requestBody"] = {"content": as_json(request)}
            success["content"] = as_json(reply)
            if "tensors" in reply.model_fields:
                success |= {
                    "content": as_json(reply) | _BYTES,
                    "headers": {MESSAGE: {"content": as_json(reply)}},
                }
        return about

    return {
        "openapi": "3.1.0",
        "info": {"title": "Kernelyard", "version": "1"},
        "servers": [{"url": prefix or "/"}],
        "security": [{"token": []}],
        "paths": {path: {route.method.lower(): operation(path, route)} for path, route in routes.items()},
        "components": {
            "schemas": document["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
