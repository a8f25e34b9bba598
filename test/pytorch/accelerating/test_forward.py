"""A stand-in in the model's place: plain calls, pipelines, changes, and parts that stay behind."""

import copy
import pickle

import pytest
import torch
import transformers
from support.language_models import tiny_model, word_tokenizer
from torch import nn

import itc_mlir as itc

pytestmark = pytest.mark.filterwarnings(
    "error::itc_mlir.FallbackWarning",
)
TEXTS = ["w5 w6 w7 w8", "w9", "w3 w4 w5 w6 w7 w8 w9 w10"]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def bert(kind):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=101, num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    return kind(config).eval()


def test_one_compile_serves_every_shape_and_the_original_stays_eager(runs):
    model = mlp()
    fast = itc.accelerate(model)
    assert fast.__class__ is nn.Sequential and isinstance(fast, nn.Sequential) and not runs
    for rows in (1, 9, 2):
        torch.testing.assert_close(fast(x := torch.randn(rows, 8)), model(x))
    assert len(set(runs)) == 1
    runs.clear()
    model(x)
    assert not runs


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model.load_state_dict({k: -x for k, x in model.state_dict().items()}),
        lambda model: model.__setitem__(1, nn.Tanh().eval()),
        lambda model: model[0].register_forward_hook(lambda module, args, y: y + 1),
        lambda model: model.register_forward_hook(lambda module, args, y: y * 3),
    ],
)
def test_a_change_to_the_stand_in_takes_effect(change):
    fast, model, x = itc.accelerate(mlp()), mlp(), torch.randn(3, 8)
    fast(x)
    change(fast), change(model)
    torch.testing.assert_close(fast(x), model(x))


def test_copies_work():
    fast, x = itc.accelerate(mlp()), torch.randn(3, 8)
    expected = fast(x)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), itc.compile(fast, (x,))):
        torch.testing.assert_close(twin(x), expected)


def test_the_rest_compiles_around_a_part_that_cannot(runs):
    class Odd(nn.Linear):
        def forward(self, x):
            return torch.linalg.svdvals(super().forward(x)[..., None] * torch.eye(8))

    model, x = nn.Sequential(nn.Sequential(Odd(8, 8)), mlp()).eval(), torch.randn(3, 8)
    fast = itc.accelerate(model)
    with pytest.warns(itc.FallbackWarning, match=r"to PyTorch 0\.0: .*svd") as caught:
        fast(x)
    runs.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert len(caught) == len(runs) == 1


def test_training_and_bad_inputs_behave_as_in_pytorch():
    fast = itc.accelerate(mlp())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.randn(2, 5))
    with pytest.warns(itc.FallbackWarning, match="training mode"):
        fast.train()(torch.randn(2, 8)).sum().backward()
    assert fast[0].weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "w8a8"}, "needs calibration data"),
        ({"calibration": []}, "no use without a preset"),
        ({"threads": 0}, "threads"),
        ({"quantize": itc.Recipe("w8a8-dynamic", [{"module": "x", "float": True}])}, "no module"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(itc.InputError, match=message):
        itc.accelerate(mlp(), **options)


@pytest.mark.parametrize(
    ("task", "build"),
    [
        ("text-classification", lambda: bert(transformers.BertForSequenceClassification)),
        ("text-generation", lambda: tiny_model("llama", num_hidden_layers=1)),
    ],
)
@pytest.mark.sampled(2)
def test_pipelines(task, build, runs):
    options = {"do_sample": False, "max_new_tokens": 5} if "generation" in task else {}
    ours, theirs = (
        transformers.pipeline(task, model, tokenizer=word_tokenizer())(TEXTS, **options)
        for model in (itc.accelerate(build()), build())
    )
    assert runs
    for got, expected in zip(ours, theirs, strict=True):
        assert got == (expected if options else pytest.approx(expected, abs=1e-5))


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a8", "calibration": TEXTS}])
@pytest.mark.sampled(2)
def test_a_sentence_transformer(options, runs, tmp_path):
    from sentence_transformers import SentenceTransformer

    bert(transformers.BertModel).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path))
    fast = itc.accelerate(model, **options)
    got, expected = (
        one.encode(TEXTS, batch_size=2, convert_to_tensor=True) for one in (fast, model)
    )
    assert torch.cosine_similarity(got, expected).min() > (0.99 if options else 0.999999)
    assert any(step.integer for step in runs[-1].program.steps) == bool(options)


def test_torch_compile_takes_a_dynamic_preset(runs):
    model, x = nn.Linear(64, 64).eval(), torch.randn(3, 64)
    with torch.no_grad():
        got = torch.compile(model, backend="itc", options={"quantize": "w8a8-dynamic"})(x)
    torch.testing.assert_close(got, model(x), rtol=0, atol=0.05)
    assert any(step.integer for step in runs[-1].program.steps)
