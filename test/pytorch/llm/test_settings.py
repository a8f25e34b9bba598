"""Each generation setting, against `model.generate`."""

import copy
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from support.language_models import VOCABULARY, tiny_model, tokens

import itc_mlir as itc
from itc_mlir import runtime
from itc_mlir.pytorch.llm.generation_config import settings_text, stop_tokens
from itc_mlir.runtime.artifact import read_artifact
from itc_mlir.runtime.llm.settings import FOLLOWED, REFUSED, WITHOUT_EFFECT
from itc_mlir.support.targets import TARGETS, missing_features

PROMPT = tokens(12)
DATA = Path(__file__).parents[2] / "runtime/data"
needs_avx2 = pytest.mark.skipif(
    bool(missing_features(TARGETS["avx2"])), reason="the file holds AVX2 code"
)


@pytest.fixture(scope="module")
def plain_model():
    return tiny_model("llama", num_hidden_layers=1).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(plain_model):
    return itc.compile_llm(plain_model, max_length=100, threads=1)


@pytest.fixture
def model(plain_model):
    return copy.deepcopy(plain_model)


@pytest.fixture
def configured(model, llm):
    """Sets the model's generation config, and gives what compiling it again would give."""

    def configure(**settings):
        vars(model.generation_config).update(settings)
        facts = replace(llm.facts, stop_tokens=stop_tokens(model), settings=settings_text(model))
        return type(llm)(llm.programs, facts)

    return configure


def seeded(generator, prompt=PROMPT, **options):
    torch.manual_seed(5)
    return generator.generate(prompt, **options)[0, prompt.shape[1] :].tolist()


HOT = {"do_sample": True, "temperature": 1.5}
CASES = {
    "do_sample": lambda _: ({}, True),
    "temperature": lambda _: (HOT, 0.5),
    "top_k": lambda _: (HOT, 3),
    "top_p": lambda _: (HOT, 0.5),
    "top_h": lambda _: (HOT, 0.4),
    "min_p": lambda _: (HOT, 0.3),
    "typical_p": lambda _: (HOT, 0.3),
    "epsilon_cutoff": lambda _: (HOT, 0.03),
    "eta_cutoff": lambda _: (HOT, 0.6),
    "max_new_tokens": lambda _: ({}, 7),
    "max_length": lambda _: ({"max_new_tokens": None, "max_length": 40}, 17),
    "max_time": lambda _: ({}, 0.0),
    "eos_token_id": lambda free: ({}, [free[3], VOCABULARY + 5]),
    "min_length": lambda free: ({"eos_token_id": free[0]}, 20),
    "min_new_tokens": lambda free: ({"eos_token_id": free[2], "min_length": 40}, 2),
    "sequence_bias": lambda free: ({}, {(free[0], 9): 20.0, (9, 8): 9.0, (free[5],): -math.inf}),
    "bad_words_ids": lambda free: (
        {"eos_token_id": free[0]},
        [[*PROMPT[0, -1:].tolist(), free[0]]],
    ),
    "repetition_penalty": lambda _: ({}, 3.0),
    "encoder_repetition_penalty": lambda _: ({}, 3.0),
    "no_repeat_ngram_size": lambda _: ({"repetition_penalty": 0.3}, 2),
    "encoder_no_repeat_ngram_size": lambda _: ({"encoder_repetition_penalty": 9.0}, 1),
    "forced_eos_token_id": lambda _: ({}, [4, 3]),
    "remove_invalid_values": lambda _: ({"sequence_bias": [[[4], math.nan]]}, True),
    "exponential_decay_length_penalty": lambda _: ({"eos_token_id": 3}, (4, 1.3)),
    "suppress_tokens": lambda free: ({}, [free[2], VOCABULARY + 5]),
    "begin_suppress_tokens": lambda free: ({}, [free[0]]),
}
"""From the greedy tokens, each makes the other settings and a value that changes the answer."""


@pytest.mark.parametrize("name", CASES)
def test_a_setting_of_the_checkpoint_or_the_call_is_followed(name, model, configured):
    others, value = CASES[name](seeded(model, max_new_tokens=24))
    without = configured(**{"max_new_tokens": 24} | others)
    unchanged, expected = seeded(model), seeded(model, **{name: value})
    assert expected != unchanged
    assert seeded(without, **{name: value}) == expected
    assert seeded(configured(**{name: value})) == expected


def test_settings_apply_in_the_order_of_transformers(model, configured):
    settings = {"repetition_penalty": 1.4, "sequence_bias": [[[n], 1.5] for n in range(1, 40)]}
    settings |= {"top_k": 60, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9, "top_h": 0.95}
    settings |= {"epsilon_cutoff": 0.01, "eta_cutoff": 0.1, "no_repeat_ngram_size": 2}
    llm = configured(**HOT, **settings, max_new_tokens=80)
    assert seeded(llm) == seeded(model)


def test_a_forced_first_token_comes_before_the_suppressed_beginning(model, configured):
    llm = configured(forced_bos_token_id=7, max_new_tokens=6)
    first, second, *_ = seeded(llm, tokens(1))
    llm = configured(begin_suppress_tokens=[first, second])
    assert first == 7 and seeded(llm, tokens(1))[1] != second
    for prompt in (tokens(1), PROMPT):
        assert seeded(llm, prompt) == seeded(model, prompt)


def test_a_stop_token_is_never_a_bad_word(model, configured):
    free = seeded(model, max_new_tokens=3)
    llm = configured(eos_token_id=free[2], bad_words_ids=[[free[2]], [0, 0]], max_new_tokens=9)
    assert seeded(llm) == seeded(model) and seeded(llm)[-1] == free[2]


def test_options_turn_the_settings_of_the_checkpoint_off(llm, configured):
    greedy = seeded(llm, max_new_tokens=20)
    other = configured(**HOT, repetition_penalty=3.0, max_new_tokens=20)
    assert seeded(other, do_sample=False, repetition_penalty=None) == greedy
    assert seeded(other, temperature=0, repetition_penalty=np.float32(1)) == greedy
    assert seeded(configured(do_sample=None, repetition_penalty=None)) == greedy


def test_without_a_limit_an_answer_has_64_tokens(llm, configured):
    assert len(seeded(llm)) == 64
    with pytest.raises(itc.InputError, match="max_length=12\nhint: give max_new_tokens"):
        configured(max_length=12).generate(PROMPT)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *dict.fromkeys(REFUSED, 2).items(),
        ("cache_implementation", "quantized"),
        ("watermarking_config", transformers.WatermarkingConfig()),
    ],
)
def test_what_is_not_followed_is_refused_until_it_is_turned_off(name, value, llm, configured):
    other = configured(**{name: value})
    with pytest.raises(itc.UnsupportedError, match=f"has {name}=.*\nhint: set {name}="):
        other.stream(PROMPT)
    assert seeded(other, **{name: REFUSED.get(name)}) == seeded(llm)


def test_a_setting_of_a_later_transformers_is_refused(llm):
    other = type(llm)(llm.programs, replace(llm.facts, settings='{"top_z": 3}'))
    with pytest.raises(itc.UnsupportedError, match="top_z=3"):
        other.stream(PROMPT)
    assert seeded(other, top_z=None) == seeded(llm)


def test_every_field_of_transformers_is_accounted_for(model):
    vars(model.generation_config).update(dict.fromkeys(vars(model.generation_config), 2))
    assert json.loads(settings_text(model)).keys() <= {*FOLLOWED, *REFUSED, *WITHOUT_EFFECT}


def test_a_prompt_with_the_padding_token_is_refused_unless_a_mask_shows_it(model, configured):
    llm = configured(pad_token_id=int(PROMPT[0, 3]), max_new_tokens=8)
    with pytest.raises(itc.InputError, match="pad_token_id"):
        llm.generate(PROMPT)
    expected = seeded(model, attention_mask=torch.ones_like(PROMPT))
    assert seeded(llm, attention_mask=torch.ones_like(PROMPT)) == expected
    assert seeded(llm, pad_token_id=None) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penality": 2}, "not an option\nhint: try repetition_penalty"),
        ({"return_dict_in_generate": True}, "not an option"),
        ({"repetition_penalty": 0}, "repetition_penalty cannot be 0: expected float > 0"),
        ({"temperature": math.nan}, "temperature cannot be nan"),
        ({"do_sample": "no"}, "do_sample must be True or False"),
        ({"seed": 2**64}, "seed cannot be"),
        ({"bad_words_ids": [3]}, "bad_words_ids cannot be"),
        ({"bad_words_ids": [[VOCABULARY]]}, "bad_words_ids has the id 101"),
        ({"forced_eos_token_id": VOCABULARY}, "forced_eos_token_id has the id 101"),
    ],
)
def test_a_bad_option_is_refused(llm, options, message):
    with pytest.raises(itc.InputError, match=message):
        llm.stream(PROMPT, **options)


def small_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1, **sizes)


def configured_small_model():
    """What language_model_3.itc was compiled from."""
    model = small_model()
    first = seeded(model, max_new_tokens=1)
    model.generation_config.update(
        repetition_penalty=3.0, sequence_bias=[[first, -math.inf]], max_new_tokens=10
    )
    return model


def test_a_saved_model_follows_its_settings_without_torch(tmp_path):
    model = configured_small_model()
    itc.compile_llm(model, max_length=32).save(tmp_path / "m.itc")
    assert read_artifact(tmp_path / "m.itc").kind == "configured language model"
    script = (
        "import sys, itc_mlir.runtime as r;"
        f"print(list(r.load('m.itc').stream({PROMPT.tolist()})));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert json.loads(printed) == seeded(model)


@needs_avx2
def test_a_file_with_settings_still_generates():
    loaded = runtime.load(DATA / "language_model_3.itc")
    assert seeded(loaded) == seeded(configured_small_model())


@needs_avx2
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_without_settings_is_greedy_and_has_no_top_k(version, tmp_path):
    loaded = runtime.load(path := DATA / f"language_model_{version}.itc")
    assert seeded(loaded, max_new_tokens=9) == seeded(small_model(), max_new_tokens=9)
    hot = {"max_new_tokens": 16, "temperature": 9.0, "seed": 1}
    assert (
        seeded(loaded, **hot) == seeded(loaded, **hot, top_k=0) != seeded(loaded, **hot, top_k=50)
    )
    loaded.save(tmp_path / "m.itc")
    assert read_artifact(tmp_path / "m.itc").kind == read_artifact(path).kind
