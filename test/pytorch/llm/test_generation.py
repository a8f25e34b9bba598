"""The token loop, the cache, sampling and saving, on one tiny model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.language_models import VOCABULARY, tiny_model, tokens

import itc_mlir as itc
from itc_mlir import runtime
from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.support.targets import TARGETS, missing_features

LENGTH = 150


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", eos_token_id=[VOCABULARY - 1]).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(model):
    return itc.compile_llm(model, max_length=LENGTH, threads=2)


@pytest.fixture
def runs(llm, monkeypatch):
    """The names of the programs that run, in order."""
    names = []
    for name, program in llm.programs.items():

        def run(addresses, name=name, original=program.run):
            names.append(name)
            original(addresses)

        monkeypatch.setattr(program, "run", run)
    return names


@pytest.mark.parametrize("length", [1, 2, 4, 5, 64, 65, 66, 69, 129, 140, LENGTH])
def test_logits_follow_eager_at_any_prompt_length(model, llm, length):
    ids = tokens(length, seed=length)
    np.testing.assert_allclose(llm.logits(ids), model(ids).logits[0, -1], atol=1e-4)


def test_the_next_turn_runs_only_its_new_tokens(model, llm, runs):
    answer = llm.generate(tokens(70, seed=1), 5, stop_tokens=[], prompt_lookup_num_tokens=0)
    assert runs == ["prompt"] + ["token"] * 4
    runs.clear()
    conversation = torch.cat([answer, tokens(30, seed=2)], 1)
    logits = llm.logits(conversation)
    assert runs == ["prompt"]
    runs.clear()
    llm.logits(conversation[:, :97])
    assert runs == ["token"]
    np.testing.assert_allclose(logits, model(conversation).logits[0, -1], atol=1e-4)


def test_an_edited_prompt_drops_the_stale_part_of_the_cache(model, llm):
    ids = tokens(90)
    llm.logits(ids)
    ids[0, 40] = (ids[0, 40] + 1) % VOCABULARY
    for edited in (ids, ids[:, :20]):
        np.testing.assert_allclose(llm.logits(edited), model(edited).logits[0, -1], atol=1e-4)


def test_streams_that_take_turns_do_not_disturb_each_other(llm):
    prompts = [tokens(9, seed) for seed in range(3)]

    def answer(prompt):
        return list(llm.stream(prompt, 12, stop_tokens=[]))

    alone = list(map(answer, prompts))
    together = zip(*(llm.stream(prompt, 12, stop_tokens=[]) for prompt in prompts), strict=True)
    assert list(map(list, zip(*together, strict=True))) == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == alone


def test_a_stop_token_is_the_last_token(llm):
    free = list(llm.stream(tokens(6), 20, stop_tokens=[]))
    assert list(llm.stream(tokens(6), 20, stop_tokens=free[7])) == free[: free.index(free[7]) + 1]


@pytest.mark.parametrize("length", [LENGTH - 3, LENGTH])
def test_a_full_cache_ends_generation_and_says_so(llm, length):
    with pytest.warns(UserWarning, match="the cache is full"):
        assert llm.generate(tokens(length), 10, stop_tokens=[]).shape == (1, LENGTH)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "top_k": 0},
        {"temperature": 3.0},
        {"top_k": 5},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.8},
    ],
)
def test_sampling_draws_what_transformers_draws(model, llm, options):
    torch.manual_seed(3)
    expected = model.generate(tokens(5), max_new_tokens=30, do_sample=True, **options)
    assert llm.generate(tokens(5), 30, seed=3, **options).tolist() == expected.tolist()
    assert llm.generate(tokens(5), 30, seed=4, **options).tolist() != expected.tolist()


def test_perplexity_is_that_of_eager_rows(model, llm):
    ids = tokens(50)
    losses = [model(row, labels=row).loss * (row.shape[1] - 1) for row in ids.split(20, 1)]
    assert llm.perplexity(ids, 20) == pytest.approx((sum(losses) / 47).exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        (torch.zeros(1, 0, dtype=torch.int64), {}, "the prompt is empty"),
        (tokens(LENGTH + 1), {}, "151 tokens, but max_length is 150"),
        ([1, VOCABULARY], {}, "the id 101 at position 1, which is outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ("hello", {}, "integer token ids, not str"),
        ([1.5], {}, "integer token ids"),
        ([[1], [2]], {}, "one sequence"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 2}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"stop_tokens": ["."]}, "stop_tokens"),
        ([1], {"num_beams": 2}, "num_beams"),
        ([1, 2], {"attention_mask": [0, 1]}, "padding"),
    ],
)
def test_bad_input_is_refused(llm, ids, options, message):
    with pytest.raises(itc.InputError, match=message):
        llm.generate(ids, **options)


def test_a_call_written_for_transformers_works(model, llm):
    call = {"input_ids": tokens(5), "attention_mask": torch.ones(1, 5, dtype=torch.int64)}
    call |= {"max_new_tokens": 8, "do_sample": False, "temperature": 5.0}
    assert llm.generate(**call).tolist() == model.generate(**call).tolist()


def test_a_saved_model_generates_without_torch(llm, tmp_path):
    llm.save(tmp_path / "m.itc")
    script = (
        "import sys, itc_mlir.runtime as r;"
        "print(r.load('m.itc').generate([*range(9)], 9).tolist());"
        "assert not {'torch', 'xdsl'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == str(llm.generate([*range(9)], 9).tolist())


def test_a_file_with_other_programs_is_refused(llm, tmp_path):
    swapped = {"token": llm.programs["prompt"], "prompt": llm.programs["token"]}
    write_artifact(tmp_path / "m.itc", Artifact("language model", swapped, {"stop_tokens": []}))
    with pytest.raises(itc.FormatError, match="not those of a language model"):
        runtime.load(tmp_path / "m.itc")


def test_a_saved_model_samples(llm, tmp_path):
    llm.save(tmp_path / "m.itc")
    sample = partial(runtime.load(tmp_path / "m.itc").generate, [1, 2], 20, temperature=2.0)
    assert sample(seed=1).tolist() == sample(seed=1).tolist() != sample(seed=2).tolist()
    assert sample(top_k=1).tolist() == llm.generate([1, 2], 20).tolist()


@pytest.mark.skipif(bool(missing_features(TARGETS["avx2"])), reason="the file holds AVX2 code")
def test_version_1_still_generates(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1, **sizes)
    runtime.load(Path(__file__).parents[2] / "runtime/data/language_model_1.itc").save(
        tmp_path / "m.itc"
    )
    loaded = runtime.load(tmp_path / "m.itc")
    for ids in (tokens(3), tokens(78)):
        np.testing.assert_allclose(loaded.logits(ids), model(ids).logits[0, -1].detach(), atol=1e-4)
