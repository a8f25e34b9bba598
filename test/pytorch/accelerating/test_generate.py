"""`generate` on a stand-in gives transformers' own tokens, and never falls back unasked."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.language_models import ARCHITECTURES, VOCABULARY, tiny_model, tiny_seq2seq, tokens

import itc_mlir as itc

pytestmark = pytest.mark.filterwarnings(
    "error::itc_mlir.FallbackWarning",
)

ROPE = {"rope_theta": 100.0, "factor": 2.0}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
VARIANTS = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_hidden_layers": 1}),
    "dynamic rope": (
        "llama",
        {"max_position_embeddings": 44, "rope_parameters": ROPE | {"rope_type": "dynamic"}},
    ),
    "long rope": (
        "llama",
        {
            "rope_parameters": ROPE
            | FACTORS
            | {"rope_type": "longrope", "original_max_position_embeddings": 44}
        },
    ),
    **{name: (name, {}) for name in ARCHITECTURES},
}
FAMILIES = "qwen2", "gemma", "gpt2"
"""With Llama, which the other tests use, these run with the quick tests."""


def padded(*lengths, side="left"):
    rows = [tokens(length, seed)[0].clamp(min=3) for seed, length in enumerate(lengths)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def assert_same_tokens(model, fast, inputs, **options):
    results = []
    for one in (model, fast):
        torch.manual_seed(0)
        results.append(
            one.generate(**inputs, **{"max_new_tokens": 10, "pad_token_id": 0} | options)
        )
    assert results[0].tolist() == results[1].tolist()


@pytest.fixture(scope="module")
def llama():
    model = tiny_model("llama", num_hidden_layers=1)
    return model, itc.accelerate(model)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in FAMILIES else pytest.mark.slow) for x in VARIANTS]
)
def test_decoders(name):
    architecture, changes = VARIANTS[name]
    model = tiny_model(architecture, **{"num_hidden_layers": 2} | changes)
    # A long run in PyTorch leaves a rescaled rotary embedding in another state.
    fast = itc.accelerate(copy.deepcopy(model))
    assert fast.__class__ is type(model)
    for inputs in (padded(5), padded(3, 9, 1), padded(40, 37)):
        for beams in (1, 4):
            assert_same_tokens(model, fast, inputs, num_beams=beams)


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_encoder_decoders(name):
    model = tiny_seq2seq(name)
    fast, audio = itc.accelerate(model), torch.randn(3, 8, 40)
    batches = [padded(9, side="right"), padded(4, 11, 7, side="right")]
    if name == "whisper":
        batches = [{"input_features": audio[:1]}, {"input_features": audio}]
    for inputs in batches:
        for beams in (1, 4):
            assert_same_tokens(model, fast, inputs, num_beams=beams, max_new_tokens=20)
    if name != "whisper":
        assert_same_tokens(model, fast, batches[0], decoder_input_ids=tokens(40))
    ours, theirs = (
        one.generate(**batches[0], max_new_tokens=3, return_dict_in_generate=True).cache
        for one in (fast, model)
    )
    for part in ("self_attention_cache", "cross_attention_cache"):
        keys = [getattr(cache, part).layers[-1].keys for cache in (ours, theirs)]
        torch.testing.assert_close(*keys, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "suppress_tokens": [*range(50)], "no_repeat_ngram_size": 2},
        {"eos_token_id": [*range(0, VOCABULARY, 7)], "num_beams": 3},
        {"max_new_tokens": 70},
        {"num_beams": 2, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"eos_token_id": [*range(50)], "min_new_tokens": 4, "begin_suppress_tokens": [*range(90)]},
        {"eos_token_id": [*range(50)], "min_length": 9},
    ],
)
def test_options_of_generate(llama, options):
    assert_same_tokens(*llama, padded(6, 2), **options)


def test_a_streamer_gets_each_token(llama):
    class Streamer(list):
        put, end = list.append, list.reverse

    ids = llama[1].generate(tokens(4), max_new_tokens=5, streamer=(streamer := Streamer()))
    assert [int(token) for token in streamer[-2::-1]] == ids[0, 4:].tolist()


def test_threads_generate_at_once(llama):
    model, fast = llama
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda n: fast.generate(tokens(5, n), max_new_tokens=20), range(6))
    for seed, answer in enumerate(answers):
        assert answer.tolist() == model.generate(tokens(5, seed), max_new_tokens=20).tolist()


def test_a_returned_cache_carries_a_conversation_on(llama):
    model, fast = llama
    first = fast.generate(tokens(5), max_new_tokens=4, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, tokens(3, 1)], 1)
    answer = fast.generate(longer, cache=first.cache, max_new_tokens=6)
    assert answer.tolist() == model.generate(longer, max_new_tokens=6).tolist()


def test_the_cache_of_a_plain_call_is_transformers_own(llama):
    model, fast = llama
    ours, theirs = fast(tokens(7)), model(tokens(7))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours.cache.layers[0].keys, theirs.cache.layers[0].keys)
    assert type(ours.cache) is transformers.DynamicCache


def test_what_steps_cannot_serve_runs_in_pytorch_with_one_warning():
    model = tiny_model("llama", num_hidden_layers=1)
    with pytest.warns(
        itc.FallbackWarning, match="LM: its attention mask hides more than pad"
    ) as caught:
        assert_same_tokens(model, itc.accelerate(model), padded(3, 6, side="right"))
    assert len(caught) == 1


def test_a_fault_past_a_boundary_is_found():
    settings = {
        "no_rope_layers": [0],
        "floor_scale": 30,
        "intermediate_size_mlp": 32,
        "head_dim": 16,
    }
    model = tiny_model("llama4_text", num_hidden_layers=1, moe_layers=[], **settings)
    with pytest.warns(itc.FallbackWarning, match="past its floor_scale of 30") as caught:
        assert_same_tokens(model, itc.accelerate(model), padded(40))
    assert len(caught) == 1
    assert itc.compile_llm(model, max_length=28).max_length == 28


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sampled(2)
def test_half_precision_weights_stay_half(dtype):
    model = tiny_model("gpt2", n_layer=1, initializer_range=0.05).to(dtype)
    llm = itc.compile_llm(model, cache_dtype=str(dtype).removeprefix("torch."))
    held = sum(constant.nbytes for constant in llm.programs["token"].program.constants)
    assert held < 1.5 * sum(weight.nbytes for weight in model.parameters())
    expected = model.float()(tokens(50)).logits[0, -1]
    torch.testing.assert_close(
        torch.from_numpy(llm.logits(tokens(50))), expected, rtol=0, atol=2e-3
    )


def test_a_fallback_has_all_threads():
    model, seen = tiny_model("llama", num_hidden_layers=1), []

    def note(ids, scores):
        seen.append(torch.get_num_threads())
        return scores

    with pytest.warns(itc.FallbackWarning, match="a step is called with output_hidden_states"):
        itc.accelerate(model).generate(
            tokens(4),
            max_new_tokens=2,
            logits_processor=[note],
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
    assert seen == [torch.get_num_threads()] * 2


def test_drafts_of_transformers(llama):
    prompt = {"input_ids": tokens(6).repeat(1, 3)}
    assert_same_tokens(*llama, prompt, prompt_lookup_num_tokens=4, max_new_tokens=30)
    model, fast = llama
    expected = model.generate(**prompt, max_new_tokens=20).tolist()
    for assistant in (tiny_model("llama", num_hidden_layers=2), fast):
        got = fast.generate(**prompt, max_new_tokens=20, assistant_model=assistant)
        assert got.tolist() == expected


def test_embeddings_in_the_place_of_ids(llama):
    width = llama[0].config.hidden_size
    for inputs in (padded(1), padded(3, 40)):
        inputs["inputs_embeds"] = torch.randn(*inputs.pop("input_ids").shape, width)
        for beams in (1, 3):
            assert_same_tokens(*llama, inputs, num_beams=beams)


def test_phi_3_runs_its_prompt_again_when_its_scaling_changes():
    rope = ROPE | FACTORS | {"rope_type": "longrope"}
    model = tiny_model(
        "phi3",
        num_hidden_layers=1,
        original_max_position_embeddings=44,
        rope_parameters=rope,
        pad_token_id=0,
    )
    fast = itc.accelerate(copy.deepcopy(model))
    for inputs in (padded(5), padded(40), padded(50)):
        assert_same_tokens(model, fast, inputs)


def test_a_vision_language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=2, image_size=16, patch_size=8
        ),
        text_config=tiny_model("llama", num_hidden_layers=1).config,
        image_token_index=2,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.linear_2.weight.data *= 1000
    fast, inputs = itc.accelerate(model), padded(9, 7)
    assert_same_tokens(model, fast, inputs)
    inputs["input_ids"][:, 3:7] = 2
    for _ in range(2):
        assert_same_tokens(model, fast, inputs | {"pixel_values": torch.randn(2, 3, 16, 16)})


@pytest.mark.parametrize(("batch", "beams"), [(2, 1), pytest.param(1, 3, marks=pytest.mark.slow)])
def test_word_timestamps(batch, beams):
    model = tiny_seq2seq("whisper")
    model.generation_config.alignment_heads = [[0, 0], [0, 1]]
    audio, options = torch.randn(batch, 8, 40), {"max_new_tokens": 12, "num_beams": beams}
    ours, theirs = (
        one.generate(audio, return_token_timestamps=True, **options)
        for one in (itc.accelerate(copy.deepcopy(model)), model)
    )
    for name in ("sequences", "token_timestamps"):
        assert ours[name].tolist() == theirs[name].tolist()
    assert theirs["token_timestamps"].any()
