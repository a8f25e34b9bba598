"""What every request passes: the key, the limit on the queue, and the metrics."""

import hmac
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from itc_mlir.serving.protocol import GONE, MOST_REQUESTS, Refused, reply


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, registry: CollectorRegistry) -> None:
        self._app, self._key, self._open = app, api_key and api_key.encode(), 0
        labels = ["route", "status"]
        self._count = Counter("itc_requests", "Finished requests", labels, registry=registry)
        self._seconds = Histogram("itc_request_seconds", "Their time", ["route"], registry=registry)
        gauge = Gauge("itc_open_requests", "Running and waiting requests", registry=registry)
        gauge.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == scope.get("root_path", "") + "/health":
            return await self._app(scope, receive, send)
        start, status, is_work = time.perf_counter(), GONE, scope["method"] == "POST"

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        refusal = self._refusal(scope, is_work)
        self._open += (weight := is_work and not refusal)
        try:
            await (reply(refusal.body, refusal.status) if refusal else self._app)(
                scope, receive, noting
            )
        except Exception:
            status = 500
            raise
        finally:
            self._open -= weight
            route = getattr(scope.get("route"), "path", "other")
            self._count.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)

    def _refusal(self, scope: Scope, is_work: bool) -> Refused | None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if self._key and not (scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)):
            return Refused("the API key is missing or wrong", status=401)
        if is_work and self._open >= MOST_REQUESTS:
            return Refused(f"the queue is full at {MOST_REQUESTS} requests", status=429)
        return None
