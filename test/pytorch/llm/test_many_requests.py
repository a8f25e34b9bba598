"""Requests share steps and a bounded cache, and none changes another's answer."""

import random
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from support.language_models import VOCABULARY, tiny_model, tokens

import itc_mlir as itc
from itc_mlir.runtime.llm.cache import Pages
from itc_mlir.runtime.llm.drafting import draft
from itc_mlir.runtime.llm.scheduler import CANCELLED

LENGTH = 330
ALONE = {"prompt_lookup_num_tokens": 0}
SCALED = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
MODELS = {
    "float32": ("llama", {}, None),
    "8-bit": ("llama", {}, "w8a8-dynamic"),
    "4-bit": ("llama", {}, "w4a8-dynamic"),
    "window": ("mistral", {"sliding_window": 150}, None),
    "layer norms": ("gpt2", {"n_positions": LENGTH}, None),
    "experts": ("mixtral", {"num_local_experts": 4}, None),
    "rescaled": ("llama", {"max_position_embeddings": 44, "rope_parameters": SCALED}, None),
}


def compiled(name):
    architecture, changes, preset = MODELS[name]
    model = tiny_model(architecture, **{"max_position_embeddings": LENGTH} | changes)
    data = [tokens(200)] if name == "4-bit" else None
    return itc.compile_llm(model, preset, LENGTH, threads=2, calibration=data)


@pytest.fixture(scope="module")
def shared():
    return compiled("float32")


@pytest.fixture
def llm(shared):
    shared.cache_bytes = 1 << 24
    return shared


def answer(llm, prompt, count=24, **options):
    """With log-probabilities, which show every bit of the logits."""
    stream = llm.stream(prompt, count, stop_tokens=[], logprobs=2, **options)
    return [(token, token.logprob, token.top) for token in stream]


def batch_sizes(llm, monkeypatch):
    steps, sizes = llm._conversations.scheduler.steps, []

    def run(name, tokens, chosen, memories, original=steps.run):
        sizes.append((name, len(memories[0][0]), len(tokens)))
        time.sleep(0.01)
        return original(name, tokens, chosen, memories)

    monkeypatch.setattr(steps, "run", run)
    return sizes


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in ("window", "8-bit") else pytest.mark.slow) for x in MODELS],
)
def test_an_answer_is_the_same_bits_however_it_is_reached(name):
    llm = compiled(name)
    lengths = [1, 2, 15, 16, 17, 33, 40, 130, 143, 145, 290]
    prompts = [tokens(290)[:, :n] for n in lengths] + [tokens(n, n) for n in lengths]
    prompts += [tokens(7, n).repeat(1, n) for n in (3, 20)]
    alone = []
    for prompt in prompts:
        llm.cache_bytes = 1 << 24
        alone.append(answer(llm, prompt, **ALONE))
    for threads, size in (1, 1 << 24), (2, 1 << 24), (24, 1 << 24), (5, 0):
        llm.cache_bytes = size
        with ThreadPoolExecutor(threads) as pool:
            assert [*pool.map(lambda prompt: answer(llm, prompt), prompts * 2)] == alone * 2
    # They do not fit together, so each takes the other's room at every token.
    pair = (llm.stream(prompts[n], 24, stop_tokens=[], logprobs=0) for n in (6, 10))
    for turns, n in zip(zip(*zip(*pair, strict=True), strict=True), (6, 10), strict=True):
        assert [token.logprob for token in turns] == [entry[1] for entry in alone[n]]


def test_threads_share_their_steps(llm, monkeypatch):
    sizes = batch_sizes(llm, monkeypatch)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: answer(llm, tokens(5, seed), **ALONE), range(6)))
    assert max(rows for _, rows, _ in sizes) == 6


def test_a_long_prompt_enters_in_pieces_between_the_tokens_of_others(llm, monkeypatch):
    sizes = batch_sizes(llm, monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(answer, llm, tokens(2), 60, **ALONE)
        while len(sizes) < 3:
            time.sleep(0.001)
        llm.logits(tokens(300, 1))
        running.result()
    assert sum(name == "prompt" for name, _, _ in sizes) >= 3


def test_drafts_save_steps(llm, monkeypatch):
    sizes, prompt = batch_sizes(llm, monkeypatch), tokens(20)[0].repeat(2).numpy()
    got = llm.generate(prompt, 20, stop_tokens=[], allowed_tokens=lambda ids: [ids[-20]])
    assert got[40:].tolist() == prompt[:20].tolist()
    assert len(sizes) <= 5


def test_a_draft_is_as_long_as_its_match_earns():
    assert draft(np.array([1, 2, 3, 4, 5, 6, 9, 2, 3])).tolist() == []
    assert draft(np.array([1, 2, 3, 4, 5, 6, 9, 1, 2, 3])).tolist() == [4]
    assert draft(np.array([1, 2, 3, 4, 5, 6, 9, 1, 2, 3, 4])).tolist() == [5, 6]
    assert draft(np.array([1, 2, 3, 4, 5, 6, 9, 1, 2, 3, 4]), 0).tolist() == []


def test_every_block_is_free_after_requests_that_end_or_are_cancelled(llm):
    llm.cache_bytes = llm.cache_bytes // 64

    def request(seed):
        choose = random.Random(seed).randint
        stream = llm.stream(
            tokens(choose(1, 200), seed % 7), count := choose(1, 20), stop_tokens=[]
        )
        wanted = choose(0, count) if seed % 10 == 0 else count
        return len([*islice(stream, wanted)]) == wanted

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(request, range(300)))
    assert llm.held_tokens == 0
    next(stream := llm.stream(tokens(20)))
    assert llm.held_tokens == 32
    stream.close()
    assert llm.held_tokens == 0


def test_a_stream_that_is_left_open_does_not_hold_up_the_others(llm):
    expected, llm.cache_bytes = answer(llm, tokens(300)), 0
    first = next(left := llm.stream(tokens(300), 24, stop_tokens=[]))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(answer, llm, tokens(300)).result(30) == expected
    assert [first, *left] == [token for token, _, _ in expected]


def test_a_fault_in_one_request_fails_no_other(llm, monkeypatch):
    expected, scheduler = answer(llm, tokens(4)), llm._conversations.scheduler
    sizes, zero = batch_sizes(llm, monkeypatch), np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(answer, llm, tokens(4))
        while not sizes:
            time.sleep(0.001)
        with pytest.raises(itc.ExecutionError):
            scheduler.extend(Pages(scheduler.cache, 1), zero, zero + VOCABULARY, zero, zero)
        assert running.result() == expected


def test_a_call_can_be_cancelled_before_its_first_token(llm):
    (event := threading.Event()).set()
    with ThreadPoolExecutor(1, initializer=CANCELLED.set, initargs=(event,)) as pool:
        assert isinstance(pool.submit(llm.logits, tokens(300)).exception(), CancelledError)
    assert llm.held_tokens == 0


def test_penalties_and_biases(llm):
    ids, options = tokens(5)[0].tolist(), {"presence_penalty": 0.7, "frequency_penalty": 0.4}
    got = llm.generate(ids, 30, stop_tokens=[], logit_bias={3: 9.0, 4: 8.0}, **options)
    for _ in range(30):
        logits, counts = llm.logits(ids), np.bincount(ids[5:], minlength=VOCABULARY)
        logits[[3, 4]] += 9, 8
        ids.append(int((logits - 0.7 * (counts > 0) - 0.4 * counts).argmax()))
    assert got.tolist() == ids != llm.generate(ids[:5], 30, stop_tokens=[]).tolist()


def test_log_probabilities_are_the_models_own(llm):
    logits = llm.logits(tokens(5)).astype(np.float64)
    expected, worst = logits - np.log(np.exp(logits).sum()), int(logits.argmin())
    (token,) = llm.stream(tokens(5), 1, logprobs=3, logit_bias={worst: 1e3})
    assert (token, token.logprob) == (worst, pytest.approx(expected[worst], abs=1e-4))
    assert [*token.top] == (-logits).argsort()[:3].tolist()


def test_allowed_tokens(llm):
    even = np.arange(VOCABULARY) % 2 == 0
    stream = llm.stream([1], 20, stop_tokens=[], temperature=5.0, allowed_tokens=lambda _: even)
    assert even[[*stream]].all()
    for wrong, message in ([], "leave no token"), (even[1:], "mask of shape"), ([999], "outside"):
        with pytest.raises(itc.InputError, match=message):
            llm.generate([1], 2, allowed_tokens=lambda _, wrong=wrong: wrong)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [None, "w8a8-dynamic", "w4a8-dynamic"])
def test_a_trained_model_gives_the_same_tokens_in_any_company(preset):
    from tools.samples import sentences

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = itc.compile_pipeline(name, "generate", preset, calibration=preset and sentences()[-40:])
    # Each begins as some others do, and ends with a repeat that invites a draft.
    texts = [" ".join(text.split()[:8]) for text in sentences()[:100]]
    prompts = [llm.text_ids(f"{texts[n % 4]} " * 2 + f"{x}. {x[:20]}") for n, x in enumerate(texts)]
    alone = []
    for prompt in prompts:
        llm.cache_bytes = 1 << 27
        alone.append(answer(llm, prompt, 8, **ALONE))
    for threads in 1, 2, 8, 32:
        with ThreadPoolExecutor(threads) as pool:
            assert [*pool.map(lambda prompt: answer(llm, prompt, 8), prompts)] == alone
