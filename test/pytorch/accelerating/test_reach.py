"""What a forward reads or changes beyond its model's own attributes."""

import array
import copy
import random
import sys
import types

import numpy as np
import pytest
import torch
from support.field_cases import Net
from support.language_models import tiny_model
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.pytorch.table import MOST_FORMS

pytestmark = pytest.mark.filterwarnings("ignore::itc_mlir.FallbackWarning")
X = torch.linspace(-2, 2, 24).reshape(3, 8)
GAIN = 1.0


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def net(run, **parts):
    return Net(run, layer=nn.Linear(8, 8), **parts).eval()


def follows(model, change, x=X):
    fast = itc.accelerate(model)
    before = [fast(x), fast(x)][-1]
    change()
    expected = model(x)
    assert not torch.allclose(expected, before)
    assert_close(fast(x), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def settings(monkeypatch, tmp_path):
    module = types.ModuleType("users_settings")
    module.__file__, module.gain = str(tmp_path / "users_settings.py"), 1.0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_module_that_the_model_holds(settings):
    model = net(lambda m, x: m.layer(x) * m.settings.gain, settings=settings)
    follows(model, lambda: setattr(settings, "gain", 3.0))


def test_a_module_that_forward_imports(settings):
    def run(model, x):
        import users_settings

        return model.layer(x) * users_settings.gain

    follows(net(run), lambda: setattr(settings, "gain", 3.0))


def test_a_function_behind_a_decorator_of_torch(monkeypatch):
    model = net(torch.no_grad()(lambda m, x: m.layer(x) * GAIN))
    follows(model, lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 3.0))


def test_a_patch_of_a_function_that_torch_calls(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU()).eval()
    follows(model, lambda: monkeypatch.setattr(nn.functional, "silu", lambda x, inplace: x.sin()))


def test_a_registered_attention_function(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    def doubled(*args, plain=functions["sdpa"], **kwargs):
        return 9 * plain(*args, **kwargs)[0], None

    inner = tiny_model("llama", num_hidden_layers=1)
    model = Net(lambda m, ids: m.inner(ids, use_cache=False).logits, inner=inner).eval()
    ids = torch.tensor([[5, 9, 17]])
    follows(model, lambda: monkeypatch.setitem(functions._global_mapping, "sdpa", doubled), ids)


def test_the_class_of_a_plain_object():
    class Once:
        gain = 1

    class Twice:
        gain = 2

    model = net(lambda m, x: m.layer(x) * m.kind.gain, kind=Once())
    follows(model, lambda: setattr(model.kind, "__class__", Twice))


@pytest.mark.parametrize("table", [array.array("i", [1]), bytearray([1])])
def test_a_buffer_of_python(table):
    model = net(lambda m, x: m.layer(x) * m.table[0], table=copy.copy(table))
    follows(model, lambda: model.table.__setitem__(0, 5))


def test_a_flag_that_the_first_call_consumes():
    def run(model, x):
        return model.layer(x) + vars(model).pop("bonus", 0)

    fast, reference = itc.accelerate(model := net(run)), copy.deepcopy(model)
    for _ in range(2):
        model.bonus = reference.bonus = 5
        assert_close([fast(X), fast(X)], [reference(X), reference(X)])


def test_a_list_that_forward_is_given():
    fast = itc.accelerate(net(lambda m, x, seen: (seen.append(y := m.layer(x)), y)[1]))
    for _ in range(3):
        result = fast(X, seen := [])
        assert_close(seen, [result])


def test_one_tensor_given_twice():
    model = net(lambda m, a, b: m.layer(a) if a is b else m.layer(a) + b)
    fast = itc.accelerate(model)
    for b in (X.clone(), X, X, X.clone()):
        assert_close(fast(X, b), model(X, b))


def test_a_view_of_the_state():
    def build():
        model = Net(lambda m, x: m.total.add_(x).sum(0) + m.first, total=torch.zeros(3, 8))
        model.first = model.total[0]
        return model.eval()

    fast, reference = itc.accelerate(build()), build()
    for _ in range(3):
        assert_close(fast(X), reference(X))


def test_a_buffer_that_is_resized():
    model = net(lambda m, x: m.layer(x) + m.seen.sum(), seen=torch.ones(2))
    follows(model, lambda: model.seen.resize_(4096).fill_(1))


@pytest.mark.parametrize("generator", [random, np.random])
def test_random_numbers_from_outside_torch(generator):
    model, results = net(lambda m, x: m.layer(x) * generator.random()), []
    for one in (itc.accelerate(model), model):
        generator.seed(1)
        results.append([one(X) for _ in range(3)])
    assert_close(*results)


def test_a_function_mode():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is nn.functional.linear else result

    (fast := itc.accelerate(model := net(lambda m, x: m.layer(x))))(X)
    with Doubling():
        result = fast(X)
    assert_close(result, 2 * model(X))


def test_forward_differentiation():
    (fast := itc.accelerate(model := net(lambda m, x: m.layer(x))))(X)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, torch.ones_like(X))
        assert_close(*(forward_ad.unpack_dual(one(dual)).tangent for one in (fast, model)))


def test_a_forward_that_asks_for_the_gradient_mode():
    model = net(lambda m, x: m.layer(x) * (2 if torch.is_grad_enabled() else 1))
    (fast := itc.accelerate(model))(X)
    with torch.enable_grad():
        assert_close(fast(X), model(X))


def test_a_frozen_part_of_a_model_in_training_passes_gradients_on():
    fast = itc.accelerate(model := nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    model[0].eval()
    with torch.enable_grad():
        fast(X).sum().backward()
    assert model[0].weight.grad is not None


def test_a_lazy_module():
    fast = itc.accelerate(model := nn.Sequential(nn.LazyLinear(4), nn.ReLU()).eval())
    assert_close([fast(X), fast(X)], [model(X)] * 2)


def test_a_model_that_changes_every_other_call_compiles_a_bounded_number_of_times(compiles):
    fast = itc.accelerate(model := Net(lambda m, x: x * m.gain).eval())
    for model.gain in range(4 * MOST_FORMS):
        assert_close([fast(X), fast(X)], [X * model.gain] * 2)
    assert len(compiles) <= MOST_FORMS + 4


def test_a_compiled_model_builds_no_variant_from_a_changed_array():
    model = net(lambda m, x: m.layer(x) * m.gains[0] if len(x) > 3 else x + 1, gains=np.ones(1))
    fast = itc.compile(model, (X,))
    model.gains[0] = 2
    with pytest.raises(itc.InputError, match="attributes have changed"):
        fast(X.repeat(2, 1))
