"""Real clients against `itc serve`. Under `make test`, it runs in the small environment."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from support.pipelines import TEXTS, greedy_chat

from itc_mlir.cli.main import main

SMALL = os.environ.get("ITC_SERVING_ENV")
PYTHON = [str(Path(SMALL, "bin/python")), "-I"] if SMALL else [sys.executable]
ITC = [*PYTHON, "-m", "itc_mlir.cli.main"]
KEY, TURNS = "a-key", [{"role": "user", "content": "Hello 🙂"}]
ENDLESS = {"messages": TURNS, "logit_bias": {"2": -100}}
CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"


@contextmanager
def serving(folder, *tasks):
    command = [*ITC, "serve", *(f"{folder / task}.itc" for task in tasks), "--port=0"]
    with subprocess.Popen(
        [*command, "--api-key", KEY], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = re.search(r"http://\S+", line := server.stderr.readline())
            assert url, line
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx.Client(
                base_url=url[0], headers=headers, timeout=60, trust_env=False
            ) as http:
                yield http, server
        finally:
            server.terminate()
        assert server.stderr.read() == ""


@pytest.fixture(scope="module")
def http(folder, originals):
    with serving(folder, *originals) as (http, _):
        yield http


@pytest.fixture
def settings(http, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return {"base_url": str(http.base_url.join("/v1")), "api_key": KEY, "max_retries": 0}


@pytest.fixture
def client(settings):
    return openai.OpenAI(**settings)


def metric(http, name):
    return float(re.search(rf"^{name}\S* (\S+)", http.get("/metrics").text, re.MULTILINE)[1])


def test_embeddings(client, originals):
    for form in {}, {"encoding_format": "float"}:
        result = client.embeddings.create(model="embed", input=TEXTS * 20, **form)
        vectors = [entry.embedding for entry in result.data]
        np.testing.assert_allclose(vectors, originals["embed"].encode(TEXTS * 20), atol=1e-4)
    assert client.embeddings.create(model="embed", input="abc").usage.total_tokens == 4
    assert [model.id for model in client.models.list()] == [*originals]


def test_a_streamed_answer_joins_to_the_whole_one(client, originals):
    parts = [{"role": "user", "content": [{"type": "text", "text": TURNS[0]["content"]}]}]
    call = {"model": "generate", "messages": parts, "max_completion_tokens": 40}
    whole = client.chat.completions.create(**call)
    text = whole.choices[0].message.content
    assert text == greedy_chat(*originals["generate"], TURNS, 40)
    *chunks, last = client.chat.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    (stopped,) = client.chat.completions.create(**call, stop=text[9:12]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text.split(text[9:12])[0], "stop")


def test_log_probabilities(client, originals):
    model, tokenizer = originals["generate"]
    expected = model(tokenizer("Hi", return_tensors="pt").input_ids).logits[0, -1].log_softmax(0)
    (text,) = client.completions.create(model="generate", prompt="Hi", logprobs=1).choices
    assert text.logprobs.token_logprobs[0] == pytest.approx(expected.max().item(), abs=1e-4)
    options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    (chat,) = client.chat.completions.create(model="generate", messages=TURNS, **options).choices
    assert [x.top_logprobs[0].logprob for x in chat.logprobs.content] == [
        x.logprob for x in chat.logprobs.content
    ]


def test_an_answer_follows_a_schema(client):
    schema = {"type": "object", "required": ["colour"], "additionalProperties": False}
    schema["properties"] = {"colour": {"enum": ["red", "blue"]}}
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    (choice,) = client.chat.completions.create(
        model="generate", messages=TURNS, response_format=form, temperature=1, seed=-1
    ).choices
    assert json.loads(choice.message.content) in [{"colour": "red"}, {"colour": "blue"}]


def test_langchain(settings, originals):
    embedder = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **settings)
    expected = originals["embed"].encode(TEXTS)
    np.testing.assert_allclose(embedder.embed_documents(TEXTS), expected, atol=1e-4)
    chat, turn = ChatOpenAI(model="generate", max_tokens=9, **settings), TURNS[0]["content"]
    assert chat.invoke(turn).content == greedy_chat(*originals["generate"], TURNS, 9)
    assert "".join(chunk.content for chunk in chat.stream(turn)) == chat.invoke(turn).content


def test_both_forms_of_reranking(http, originals):
    scores = originals["rerank"].predict([("Why?", text) for text in TEXTS])
    best = http.post("/v1/rerank", json={"query": "Why?", "documents": TEXTS, "top_n": 2}).json()
    assert [entry["index"] for entry in best["results"]] == (-scores).argsort()[:2].tolist()
    ranks = http.post("/rerank", json={"query": "Why?", "texts": TEXTS}).json()
    np.testing.assert_allclose([x["score"] for x in ranks], sorted(scores)[::-1], atol=1e-4)


def test_each_of_many_clients_gets_its_own_answer(http, originals):
    texts = [f"{n} " * (n % 9) + str(n) for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda text: http.post(EMBED, json={"input": text}).json(), texts)
        vectors = [reply["data"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(vectors, originals["embed"].encode(texts), atol=1e-4)


@pytest.mark.parametrize(
    ("route", "body", "status", "field", "words"),
    [
        (EMBED, {"input": [[1, 2]]}, 400, "input", "check_embedding_ctx_length"),
        (EMBED, {"input": []}, 400, "input", "empty"),
        (EMBED, {"input": ["a"] * 2049}, 413, "input", "2,048"),
        (EMBED, {"input": "a" * 5_000_000}, 413, None, "bytes"),
        (EMBED, {"input": "a", "dimensions": 8}, 400, "dimensions", "16"),
        (EMBED, {"input": "a", "model": "generate"}, 404, "model", "there are embed"),
        (EMBED, {}, 400, "input", "missing"),
        (EMBED, [], 400, None, "JSON object"),
        (CHAT, {"messages": TURNS, "n": 2}, 400, "n", "not supported"),
        (CHAT, {"messages": TURNS, "tools": [{}]}, 400, "tools", "not supported"),
        (CHAT, {"messages": TURNS, "new_field": 1}, 400, "new_field", "unsupported"),
        (CHAT, {"messages": TURNS, "top_p": 2}, 400, "top_p", "<= 1"),
        (CHAT, {"messages": TURNS, "logit_bias": {"999": 1}}, 400, None, "logit_bias"),
        (CHAT, {"messages": TURNS * 200, "stream": True}, 400, "messages", "2,047"),
        (CHAT, {"messages": [{"role": "user", "content": 1}]}, 400, "messages", "content"),
        (
            CHAT,
            ENDLESS
            | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            *(400, "response_format", "cannot be followed"),
        ),
        (CHAT, {"messages": [TURNS[0] | {"prefix": True}]}, 400, "messages", "prefix"),
        (
            CHAT,
            ENDLESS
            | {"response_format": {"type": "json_schema", "json_schema": {"type": "integer"}}},
            *(400, "response_format", "type"),
        ),
        ("/v2", {}, 404, None, "/v2"),
    ],
)
def test_bad_requests(http, route, body, status, field, words):
    reply = http.post(route, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, field)
    assert words in reply.json()["error"]["message"]


def test_only_health_needs_no_key(http):
    routes = "/health", "/metrics", "/v1/models"
    statuses = [http.get(x, headers={"Authorization": "Bearer no"}).status_code for x in routes]
    assert statuses == [200, 401, 401]


def test_a_client_that_leaves_frees_its_cache(http):
    with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as reply:
        next(reply.iter_lines())
    with pytest.raises(httpx.TimeoutException):
        http.post(CHAT, json=ENDLESS, timeout=0.02)
    deadline = time.monotonic() + 30
    while metric(http, "itc_cache_tokens") or metric(http, "itc_open_requests"):
        assert time.monotonic() < deadline
    assert 'status="499"' in http.get("/metrics").text


def test_sigterm_finishes_the_requests_in_flight(folder, originals):
    with serving(folder, "generate") as (http, server):
        with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as reply:
            next(lines := reply.iter_lines())
            server.send_signal(signal.SIGTERM)
            *_, last, done = filter(None, lines)
        assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
        server.wait(30)


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("ITC_API_KEY", raising=False)
    monkeypatch.setattr("socket.socket", None)  # Nothing may listen, even if the check fails.
    assert main(["serve", "missing.itc", "--host", "0.0.0.0"]) == 1
    assert "ITC_API_KEY" in capsys.readouterr().err


@pytest.mark.skipif(not SMALL, reason="`make test` makes the small environment")
def test_the_small_environment(folder, originals):
    def output(*command):
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)

    assert "No broken" in output(*PYTHON, "-m", "pip", "check")
    assert not re.search("torch|xdsl|scipy|transformers", output(*PYTHON, "-m", "pip", "list"))
    assert "output_0" in output(
        *ITC, "run", Path(__file__).parents[1] / "runtime/data/version_2.itc"
    )
    assert "3 new" in output(
        *ITC, "generate", folder / "generate.itc", "--prompt=Hi", "--max-new-tokens=3"
    )
