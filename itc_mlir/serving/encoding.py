"""The routes that embed and rerank."""

import base64
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from itc_mlir.runtime.pipelines.encoders import Embedder, Reranker
from itc_mlir.serving.batching import Batcher
from itc_mlir.serving.protocol import (
    Body,
    Refused,
    chosen,
    read,
    reply,
    require_count,
    while_connected,
)


class _Embeddings(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class _Rerank(Body):
    """As Cohere and Jina take it."""

    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = False


class _RerankTexts(Body):
    """As Text Embeddings Inference takes it."""

    query: str
    texts: list[str]
    return_text: bool = False


def encoding_routes(models: Mapping[str, Any]) -> APIRouter:
    embedders = {name: Batcher(x) for name, x in models.items() if isinstance(x, Embedder)}
    rerankers = {name: Batcher(x) for name, x in models.items() if isinstance(x, Reranker)}
    router = APIRouter()

    @router.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read(request, _Embeddings)
        name, batcher = chosen(embedders, body.model, "embed")
        texts = [body.input] if isinstance(body.input, str) else body.input
        if not all(isinstance(text, str) for text in texts):
            raise Refused(
                "input must be text: token ids mean nothing to this model's tokenizer. "
                "In LangChain, pass check_embedding_ctx_length=False",
                "input",
            )
        require_count(len(texts), "input")
        if body.dimensions not in (None, size := batcher.model.dimensions):
            raise Refused(f"dimensions must be this model's {size}", "dimensions")
        tokenize = partial(batcher.model.tokenize, prompt_name=body.prompt_name)
        vectors, tokens = await while_connected(request, batcher.run(tokenize, texts))
        is_packed = body.encoding_format == "base64"
        rows = (base64.b64encode(x.data).decode() if is_packed else x.tolist() for x in vectors)
        data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply({"object": "list", "model": name, "data": data, "usage": usage})

    async def ranked(
        request: Request, model: str | None, query: str, texts: list[str]
    ) -> tuple[list[tuple[int, float]], dict[str, Any]]:
        name, batcher = chosen(rerankers, model, "rerank")
        pairs = [(query, text) for text in texts]
        scores, tokens = await while_connected(request, batcher.run(batcher.model.tokenize, pairs))
        if scores.ndim > 1:
            raise Refused(f"the model {name!r} gives several scores for a pair", "model")
        order = sorted(enumerate(scores.tolist()), key=lambda entry: -entry[1])
        return order, {"model": name, "usage": {"total_tokens": tokens}}

    @router.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        body = await read(request, _Rerank)
        texts = [one if isinstance(one, str) else one.text for one in body.documents]
        require_count(len(texts), "documents")
        order, about = await ranked(request, body.model, body.query, texts)
        results = [
            {"index": n, "relevance_score": score}
            | ({"document": {"text": texts[n]}} if body.return_documents else {})
            for n, score in order[: body.top_n]
        ]
        return reply(about | {"results": results})

    @router.post("/rerank")
    async def rerank_texts(request: Request) -> Response:
        neutral = {"raw_scores": False, "truncate": True, "truncation_direction": "right"}
        body = await read(request, _RerankTexts, neutral)
        require_count(len(body.texts), "texts")
        order, _ = await ranked(request, body.model, body.query, body.texts)
        shown = [{"text": text} if body.return_text else {} for text in body.texts]
        return reply([{"index": n, "score": score} | shown[n] for n, score in order])

    return router
