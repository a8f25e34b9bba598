"""Measure `itc serve` beside the same app over ONNX Runtime's int8, or hold it under load.

python -m tools.benchmark_serving [--soak SECONDS]
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import socket
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvicorn

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.serving.app import create_app
from itc_mlir.support.cache import cache_folder
from itc_mlir.support.sizes import Axes
from tools.samples import sentences

_CHECKPOINTS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_FOLDER = Path(cache_folder(), "benchmark", "serving")
_EMBED, _CHAT = "/v1/embeddings", "/v1/chat/completions"
_ROUNDS, _NEW_TOKENS = 7, 96
_idle = list[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()
"""Connections are used again, as the clients of the API use them."""


def _export_peer() -> None:
    """The whole of `encode` after its tokenizer, with dynamic int8."""
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from sentence_transformers import SentenceTransformer

    from itc_mlir.pytorch.pipelines.encoders import OnTokens

    model = SentenceTransformer(_CHECKPOINTS["embed"], device="cpu")
    part = OnTokens(model, features := model.preprocess(sentences()[:3]))
    example, axes = tuple(features[n] for n in part.names), {0: "batch", 1: "length"}
    names = {"input_names": part.names, "dynamic_axes": dict.fromkeys(part.names, axes)}
    torch.onnx.export(part, example, _FOLDER / "float.onnx", dynamo=False, **names)
    quantize_dynamic(_FOLDER / "float.onnx", _FOLDER / "peer.onnx", weight_type=QuantType.QInt8)


class _Session:
    """ONNX Runtime in the place of a pipeline's program."""

    def __init__(self, program: Any) -> None:
        import onnxruntime

        # It computes its padding, so the pipeline groups its texts by length.
        self.outputs, self.program = program.outputs, replace(program.program, axes=Axes())
        self._session = onnxruntime.InferenceSession(_FOLDER / "peer.onnx")
        self._names = [one.name for one in self._session.get_inputs()]

    def __call__(self, *arrays: Any) -> Any:
        return self._session.run(None, dict(zip(self._names, arrays, strict=True)))


def _serve(listener: socket.socket) -> None:
    models = {task: load(_FOLDER / f"{task}.itc") for task in _CHECKPOINTS}
    peer = models["peer"] = load(_FOLDER / "embed.itc")
    peer._program = _Session(peer._program)
    config = uvicorn.Config(create_app(models), log_level="warning", timeout_keep_alive=3600)
    gc.freeze()
    uvicorn.Server(config).run([listener])


@contextmanager
def _server() -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener,))
        process.start()
        try:
            yield listener.getsockname()[1], psutil.Process(process.pid)
        finally:
            process.terminate()


async def _post(
    port: int, route: str, body: Any, leave_after: float | None = None
) -> tuple[int, Any]:
    """A client this plain takes little of the cores that it shares with the server."""
    reader, writer = _idle.pop() if _idle else await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\n\r\n".encode() + data)
    if leave_after is not None:
        await asyncio.sleep(leave_after)
        writer.close()
        return 0, None
    words = (await reader.readuntil(b"\r\n\r\n")).split()
    reply = await reader.readexactly(int(words[words.index(b"content-length:") + 1]))
    _idle.append((reader, writer))
    return int(words[1]), json.loads(reply)


async def _rate(clients: int, items: list[Any], work: Callable[[Any], Awaitable[int]]) -> float:
    async def client(own: list[Any]) -> int:
        return sum([await work(item) for item in own])

    start = time.perf_counter()
    counts = await asyncio.gather(*(client(items[n::clients]) for n in range(clients)))
    return sum(counts) / (time.perf_counter() - start)


def _chat(text: str, count: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": count}


async def measure(port: int) -> None:
    texts, embedder = sentences()[:640], load(_FOLDER / "embed.itc")
    mixed = [" ".join(texts[n : n + 1 + n * n % 11]) for n in range(49)]
    topics = "a fox", "the sea", "a king", "a robot", "the moon", "a baker", "a train", "winter"
    stories = [f"Tell me a long story about {topic}." for topic in topics]

    async def embed(item: tuple[str, str]) -> int:
        body = {"model": item[0], "input": item[1], "encoding_format": "base64"}
        return len((await _post(port, _EMBED, body))[1]["data"])

    async def chat(text: str) -> int:
        return (await _post(port, _CHAT, _chat(text, _NEW_TOKENS)))[1]["usage"]["completion_tokens"]

    async def encode(batch: list[str]) -> int:
        return len(embedder.encode(batch))

    races = {
        "texts/s, 16 clients, ITC": (16, [("embed", text) for text in texts], embed),
        "texts/s, 16 clients, ONNX Runtime": (16, [("peer", text) for text in texts], embed),
        "texts/s, 1 client, ITC": (1, [("embed", text) for text in texts[:200]], embed),
        "texts/s, 1 client, ONNX Runtime": (1, [("peer", text) for text in texts[:200]], embed),
        "tokens/s, 1 chat": (1, stories[:2], chat),
        "tokens/s, 8 chats": (8, stories, chat),
        "texts/s, mixed lengths in a batch": (1, [mixed], encode),
        "texts/s, the same one by one": (1, [[text] for text in mixed], encode),
    }
    rounds = [{name: await _rate(*race) for name, race in races.items()} for _ in range(_ROUNDS)]
    for name in races:
        print(f"{statistics.median(one[name] for one in rounds):8.0f} {name}")


async def soak(port: int, server: psutil.Process, seconds: float) -> None:
    """64 clients. Every answer is compared with what the pipeline gives for that request alone."""
    texts, outcomes, end = sentences()[:48], Counter[Any](), time.monotonic() + seconds
    embedder, reranker, llm = (load(_FOLDER / f"{task}.itc") for task in _CHECKPOINTS)
    vectors, scores = embedder.encode(texts), reranker.score([(texts[0], x) for x in texts])
    answers = [llm.chat(_chat(x, 8)["messages"], 8) for x in texts]

    async def request(choose: random.Random) -> Any:
        picks = choose.sample(range(len(texts)), choose.randint(1, 8))
        own, kind = [texts[n] for n in picks], choose.randrange(10)
        if kind == 0:
            bad = choose.choice(
                [{}, [], {"input": [1]}, _chat("x " * 3000, 1), {"input": ["a"] * 3000}]
            )
            return (await _post(port, choose.choice([_EMBED, _CHAT]), bad))[0]
        if kind == 1:
            endless = _chat(own[0], 2000) | {"stream": choose.random() < 0.5}
            route, body = choose.choice(
                [(_CHAT, endless), (_EMBED, {"model": "embed", "input": own * 99})]
            )
            await _post(port, route, body, leave_after=choose.random())
            return "left"
        if kind < 4:
            status, reply = await _post(port, _CHAT, _chat(own[0], 8))
            is_right = (
                status != 200 or reply["choices"][0]["message"]["content"] == answers[picks[0]]
            )
        elif kind < 6:
            status, reply = await _post(port, "/rerank", {"query": texts[0], "texts": own})
            is_right = status != 200 or all(
                abs(x["score"] - scores[picks[x["index"]]]) < 0.2 for x in reply
            )
        else:
            status, reply = await _post(port, _EMBED, {"model": "embed", "input": own})
            got = (
                np.array([x["embedding"] for x in reply["data"]])
                if status == 200
                else vectors[picks]
            )
            is_right = (got * vectors[picks]).sum(1).min() > 0.999
        return status if is_right else "wrong"

    async def client(seed: int) -> None:
        choose = random.Random(seed)
        while time.monotonic() < end:
            outcome = await request(choose)
            outcomes[outcome] += 1

    clients = asyncio.gather(*map(client, range(64)))
    while not clients.done():
        await asyncio.wait([clients], timeout=seconds / 10)
        print(f"{server.memory_info().rss / 1e6:.0f} MB {dict(outcomes)}", flush=True)
    clients.result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark_serving", description=__doc__)
    parser.add_argument("--soak", type=float, metavar="SECONDS")
    options = parser.parse_args()
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for task, name in _CHECKPOINTS.items():
        itc.compile_pipeline(name, task, "w8a8-dynamic").save(_FOLDER / f"{task}.itc")
    _export_peer()
    gc.freeze()
    with _server() as (port, process):
        asyncio.run(soak(port, process, options.soak) if options.soak else measure(port))


if __name__ == "__main__":
    main()
