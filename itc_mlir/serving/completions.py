"""The routes that generate. Each request has a thread, and the model batches the threads' steps."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from itc_mlir.runtime.llm.scheduler import CANCELLED
from itc_mlir.runtime.pipelines.chat import ChatModel, Piece
from itc_mlir.serving.completion_replies import Replies
from itc_mlir.serving.completion_requests import NEUTRAL, ChatCompletion, Completion, TextCompletion
from itc_mlir.serving.grammars import Grammars
from itc_mlir.serving.protocol import Refused, chosen, read, reply, while_connected
from itc_mlir.support.errors import ItcError

_MOST_ANSWERS = 32
"""For each model at once. More gain little, and would slow each other's tokens."""


class _Answer:
    """Its pieces are made on a thread of the pool, until they end or `cancel` is called."""

    def __init__(
        self, pool: ThreadPoolExecutor, start: Callable[[], Generator[Piece, None, None]]
    ) -> None:
        self._made, self._cancelled = asyncio.Queue[Piece | Exception](), threading.Event()
        self._loop, self.cancel = asyncio.get_running_loop(), self._cancelled.set
        pool.submit(self._make, start)

    def _make(self, start: Callable[[], Generator[Piece, None, None]]) -> None:
        if self._cancelled.is_set():
            return
        CANCELLED.set(self._cancelled)
        try:
            with closing(start()) as pieces:
                while not self._cancelled.is_set() and (piece := next(pieces, None)):
                    self._loop.call_soon_threadsafe(self._made.put_nowait, piece)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._made.put_nowait, error)

    async def next(self) -> Piece:
        if isinstance(made := await self._made.get(), Exception):
            raise made
        return made

    async def whole(self) -> list[Piece]:
        pieces = [await self.next()]
        while not pieces[-1].ending:
            pieces.append(await self.next())
        return pieces


class _Stream(StreamingResponse):
    """However the response ends, its answer stops."""

    def __init__(self, answer: _Answer, first: Piece, replies: Replies, with_usage: bool) -> None:
        super().__init__(
            _events(answer, first, replies, with_usage), media_type="text/event-stream"
        )
        self._answer = answer

    async def __call__(self, *connection: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        try:
            await super().__call__(*connection)
        finally:
            self._answer.cancel()


async def _events(
    answer: _Answer, piece: Piece, replies: Replies, with_usage: bool
) -> AsyncIterator[bytes]:
    def event(content: Any) -> bytes:
        return b"data: " + msgspec.json.encode(content) + b"\n\n"

    try:
        yield event(replies.of([piece]))
        while not piece.ending:
            await asyncio.sleep(0)  # Pieces that are ready must not hide that the client has left.
            yield event(replies.of([piece := await answer.next()]))
        if with_usage:
            yield event(replies.usage())
    except (Refused, ItcError) as error:  # The status has been sent.
        yield event((error if isinstance(error, Refused) else Refused(str(error), status=500)).body)
    yield b"data: [DONE]\n\n"


def completion_routes(models: Mapping[str, Any]) -> APIRouter:
    served = {
        name: (model, Grammars(model), ThreadPoolExecutor(_MOST_ANSWERS))
        for name, model in models.items()
        if isinstance(model, ChatModel)
    }
    router = APIRouter()

    async def complete(request: Request, body: Completion, field: str) -> Response:
        name, (model, grammars, pool) = chosen(served, body.model, "generate")
        replies = Replies(name, model.tokenizer, isinstance(body, ChatCompletion), body.stream)

        def start() -> Generator[Piece, None, None]:
            replies.prompt_tokens = count = len(ids := body.prompt_ids(model))
            if not 0 < count < model.max_length:
                limit = f"it needs 1 to {model.max_length - 1:,}"
                raise Refused(f"{field} has {count:,} tokens, and {limit}", field)
            options = body.options(model, count)
            if (schema := body.schema()) is not None:
                options["allowed_tokens"] = grammars.allowed_tokens(schema, count)
            return model.answer(ids, **options)

        answer = _Answer(pool, start)
        try:
            if body.stream:
                first = await while_connected(request, answer.next())
                return _Stream(answer, first, replies, bool(body.stream_options.include_usage))
            whole = replies.of(await while_connected(request, answer.whole()))
        except BaseException:
            answer.cancel()
            raise
        return reply(replies.usage() | whole)

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, await read(request, ChatCompletion, NEUTRAL), "messages")

    @router.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await complete(request, await read(request, TextCompletion, NEUTRAL), "prompt")

    return router
