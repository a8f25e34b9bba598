"""Architectures, refusals and quantization."""

import numpy as np
import pytest
import torch
import transformers
from support.language_models import ARCHITECTURES, VOCABULARY, tiny_model, tokens

import itc_mlir as itc
from itc_mlir.importers.torch.loading import hub_model, hub_tokenizer
from itc_mlir.pytorch.llm.building import StepBuilder
from itc_mlir.pytorch.llm.calibration import calibration_rows
from itc_mlir.support.metrics import centred_sqnr


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.sampled(5)
def test_greedy_output_is_that_of_transformers(architecture):
    model = tiny_model(architecture)
    llm = itc.compile_llm(model, max_length=200, threads=2)
    assert llm.max_length == (100 if architecture == "gpt2" else 200)
    assert model.config._attn_implementation == "eager"
    for prompt in (tokens(3), tokens(70)):
        assert (
            llm.generate(prompt, 25).tolist() == model.generate(prompt, max_new_tokens=25).tolist()
        )


def test_a_half_precision_model_runs_in_float32_and_is_not_changed():
    model = tiny_model("llama", num_hidden_layers=1).bfloat16()
    logits = itc.compile_llm(model, max_length=16).logits(tokens(9))
    assert model.dtype == torch.bfloat16
    np.testing.assert_allclose(logits, model.float()(tokens(9)).logits[0, -1].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("mamba", {}, "no attention"),
        ("bloom", {}, "cannot run with ITC's attention"),
        ("gpt_oss", {"num_local_experts": 4}, "s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "only keys and values cached"),
        ("llama", {"is_causal": False}, "causal"),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name(architecture, changes, reason):
    model = tiny_model(architecture, **changes)
    with pytest.raises(itc.UnsupportedError, match=f"{type(model).__name__} .*{reason}"):
        itc.compile_llm(model)


def test_an_encoder_decoder_is_not_told_to_drop_its_encoder():
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, vocab_size=16)
    with pytest.raises(itc.UnsupportedError, match="hint: its decoder needs its encoder"):
        itc.compile_llm(transformers.T5ForConditionalGeneration(config).eval())


def test_bad_arguments_are_refused():
    model = tiny_model("llama", num_hidden_layers=1)
    with pytest.raises(itc.UnsupportedError, match=r"LlamaModel .* not a causal language model"):
        itc.compile_llm(transformers.LlamaModel(model.config).eval())
    with pytest.raises(itc.InputError, match="from transformers, not Linear"):
        itc.compile_llm(torch.nn.Linear(1, 1))
    with pytest.raises(itc.InputError, match="max_length"):
        itc.compile_llm(model, max_length=0)
    with pytest.raises(itc.InputError, match="needs calibration data"):
        itc.compile_llm(model, "w8a8", max_length=8)
    with pytest.raises(itc.InputError, match="training mode"):
        itc.compile_llm(model.train())


def mild_model():
    return tiny_model("llama", initializer_range=0.05).requires_grad_(False)


def quality(model, llm):
    prompts = [tokens(40, seed) for seed in range(8)]
    return centred_sqnr([model(ids).logits[0, -1] for ids in prompts], [*map(llm.logits, prompts)])


@pytest.mark.parametrize(
    ("preset", "least"),
    [
        ("w8a8-dynamic", 33),
        ("w4a8-dynamic", 13),
        ("w8a8-mixed", 27),
        pytest.param("w8a16", 35, marks=pytest.mark.slow),
        pytest.param("w4a8", 13, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(3)
def test_a_preset_follows_eager_and_its_programs_share_their_weights(preset, least):
    model = mild_model()
    data = None if "dynamic" in preset else [tokens(48, seed) for seed in range(10, 26)]
    llm = itc.compile_llm(model, preset, max_length=48, threads=2, calibration=data)
    assert quality(model, llm) > least
    token, prompt = (llm.programs[name].program for name in ("token", "prompt"))
    assert all(step.integer for step in token.steps if "linear" in step.kernel)
    shared = {constant.ctypes.data for constant in token.constants}
    assert all(array.ctypes.data in shared for array in prompt.constants if array.nbytes > 1024)


@pytest.mark.parametrize(
    "data",
    [
        torch.tensor([[1, 2], [3, 4]]),
        [[1, 2], [3, 4]],
        [(torch.tensor([[1, 2]]),), (torch.tensor([[3, 4]]),)],
        [{"input_ids": [[0, 1, 2], [3, 4, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}],
        torch.utils.data.DataLoader([(torch.tensor([n, n + 1]), 0) for n in (1, 3)], batch_size=2),
    ],
)
def test_calibration_data_comes_in_many_forms(data):
    assert calibration_rows(data, VOCABULARY, 8).tolist() == [[1, 2], [3, 4]]


def test_calibration_sequences_of_any_lengths_become_rows():
    rows = calibration_rows([[1], [2, 3], [4, 5, 6, 7, 8]], VOCABULARY, 8)
    assert rows.tolist() == [[1, 2], [2, 3], [4, 5], [6, 7], [8, 1]]
    for data, message in (([], "empty"), ([[VOCABULARY]], "sample 0"), ("some text", "tokenizer")):
        with pytest.raises(itc.InputError, match=message):
            calibration_rows(data, VOCABULARY, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pretrained_model_gives_the_tokens_of_transformers(name):
    model, tokenizer = hub_model(name), hub_tokenizer(name)
    llm = itc.compile_llm(model)
    for text in (
        "The",
        "def fibonacci(n):",
        "A compiler turns programs into other programs. " * 12,
    ):
        prompt = tokenizer(text, return_tensors="pt").input_ids
        expected = model.generate(prompt, max_new_tokens=64, do_sample=False)
        assert llm.generate(prompt, 64).tolist() == expected.tolist()


def test_a_second_compile_builds_nothing_unless_a_weight_has_changed(monkeypatch):
    model, built, build = tiny_model("llama", num_hidden_layers=1), [], StepBuilder.build
    monkeypatch.setattr(StepBuilder, "build", lambda *args: built.append(1) or build(*args))
    first, second = (itc.compile_llm(model, max_length=16).logits(tokens(9)) for _ in range(2))
    assert len(built) == 1 and np.array_equal(first, second)
    model.model.norm.weight.data *= 2
    changed = itc.compile_llm(model, max_length=16).logits(tokens(9))
    np.testing.assert_allclose(changed, 2 * first, atol=1e-5)


@pytest.mark.slow
def test_each_program_is_dumped(tmp_path):
    itc.compile_llm(tiny_model("llama", num_hidden_layers=1), max_length=16, dump_dir=tmp_path)
    assert {path.parent.name for path in tmp_path.rglob("05-kernels.mlir")} == {
        "batch",
        "prompt",
        "token",
    }


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.sampled(2)
def test_a_recipe_can_single_out_the_head(architecture):
    """The 4-bit presets rely on this to leave it 8 bits."""
    model = tiny_model(architecture, num_hidden_layers=1)
    rules = [{"float": True}, {"op": "head", "float": False}]
    llm = itc.compile_llm(model, itc.Recipe("w8a8-dynamic", rules), max_length=16)
    steps = llm.programs["token"].program.steps
    assert [step.multiply_adds for step in steps if step.integer] == [model.lm_head.weight.numel()]
