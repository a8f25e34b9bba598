"""The ASGI application."""

import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from itc_mlir.runtime.pipelines.chat import ChatModel
from itc_mlir.runtime.pipelines.encoders import Encoder
from itc_mlir.serving.completions import completion_routes
from itc_mlir.serving.encoding import encoding_routes
from itc_mlir.serving.gate import Gate
from itc_mlir.serving.protocol import GONE, Refused, reply
from itc_mlir.support.errors import InputError, ItcError, UnsupportedError


def create_app(models: Mapping[str, Any], api_key: str | None = None) -> FastAPI:
    """Serve pipelines by name. With a key, every route but `/health` needs it as a bearer token."""
    app, registry = FastAPI(openapi_url=None), CollectorRegistry()
    ProcessCollector(registry=registry)
    held = Gauge("itc_cache_tokens", "Tokens that answers hold", ["model"], registry=registry)
    for name, model in models.items():
        if isinstance(model, ChatModel):
            held.labels(name).set_function(lambda model=model: model.held_tokens)
        elif not isinstance(model, Encoder):
            raise InputError(f"{name} is not a pipeline\nhint: compile it with --task")
    about = {"object": "model", "created": int(time.time()), "owned_by": "itc"}

    @app.get("/v1/models")
    async def listed() -> Response:
        return reply({"object": "list", "data": [about | {"id": name} for name in models]})

    @app.get("/health")
    async def health() -> Response:
        return reply({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(encoding_routes(models))
    app.include_router(completion_routes(models))
    for kind in Refused, ItcError, HTTPException, ClientDisconnect:
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(Gate, api_key, registry)
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refused(
            f"{request.method} {request.url.path}: {error.detail}", None, error.status_code
        )
    elif isinstance(error, ClientDisconnect):
        error = Refused("the client has left", status=GONE)
    elif not isinstance(error, Refused):
        is_callers = isinstance(error, InputError | UnsupportedError)
        error = Refused(str(error), status=400 if is_callers else 500)
    return reply(error.body, error.status)
