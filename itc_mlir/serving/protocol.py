"""Reads requests, and writes results and refusals in OpenAI's form."""

import asyncio
import re
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response

MOST_BODY_BYTES = 4 << 20
MOST_INPUTS = 2048
MOST_REQUESTS = 256
"""Running and waiting together."""
GONE = 499
"""The status that is counted for a client that left."""

_WITHOUT_EFFECT = {
    *("metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"),
    *("service_tier", "store", "user"),
}
_T = TypeVar("_T")


class Refused(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": None}}


class Body(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that is not listed may change the answer, so it is refused."""

    model: str | None = None


def reply(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read(request: Request, kind: type[_T], neutral: Mapping[str, Any] = {}) -> _T:
    """`neutral` has the fields that are not supported, each with the value that has no effect."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MOST_BODY_BYTES:
            raise Refused(f"the body is past the limit of {MOST_BODY_BYTES:,} bytes", status=413)
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Refused(f"the body is not a JSON object: {error}") from error
    given = {name: x for name, x in fields.items() if x is not None and name not in _WITHOUT_EFFECT}
    for name, value in neutral.items():
        if given.pop(name, value) != value:
            raise Refused(
                f"{name} is not supported, except as {msgspec.json.encode(value).decode()}", name
            )
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        found = re.search(r"at `\$\.(\w+)", str(error)) or re.search(r"field `(.*?)`", str(error))
        message = str(error).replace("unknown field", "the unsupported field")
        raise Refused(message, found and found[1]) from error


def require_count(count: int, name: str) -> None:
    if not count:
        raise Refused(f"{name} is empty", name)
    if count > MOST_INPUTS:
        raise Refused(f"{name} has {count:,} entries, and the limit is {MOST_INPUTS:,}", name, 413)


def chosen(models: Mapping[str, _T], name: str | None, task: str) -> tuple[str, _T]:
    """The name may be left out where one model suits."""
    name = next(iter(models)) if name is None and len(models) == 1 else name
    if name is None or name not in models:
        found = f"there are {', '.join(models)}" if models else "there is none"
        raise Refused(f"the model {name!r} is not one that can {task}; {found}", "model", 404)
    return name, models[name]


async def while_connected(request: Request, work: Awaitable[_T]) -> _T:
    """The work is cancelled if the client leaves. The request's body has been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refused("the client has left", status=GONE)
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
