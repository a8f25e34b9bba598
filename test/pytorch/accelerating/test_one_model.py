"""A stand-in and its model are one model: each call gives what eager PyTorch would give then."""

import copy
import gc
import multiprocessing
import os
import pickle
import random
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.field_cases import Net
from support.language_models import tiny_model
from torch import nn
from torch.testing import assert_close

import itc_mlir as itc

pytestmark = pytest.mark.filterwarnings("error::itc_mlir.FallbackWarning")
IDS = torch.tensor([[5, 9, 17, 33, 8, 21]])
X = torch.linspace(-2, 2, 24).reshape(3, 8)
GAIN = 1.0
CALLS = 0


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).eval()


def llama():
    return tiny_model("llama", num_hidden_layers=1)


def is_native(model, x=X):
    """The results of native code have no gradients."""
    with torch.enable_grad():
        return not model(x).requires_grad


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.active, self.act = nn.Linear(8, 8), "legal", nn.ReLU()
        self.adapters = nn.ModuleDict({"legal": nn.Linear(8, 8), "medical": nn.Linear(8, 8)})
        self.shifts, self.config = [0.5], SimpleNamespace(scale=1.0, options={"flip": False})
        self.register_buffer("offset", torch.zeros(8))
        self.eval()

    def forward(self, x):
        y = GAIN * self.act(self.base(x) + self.adapters[self.active](x)) + self.offset
        y = y * self.config.scale + sum(self.shifts)
        return y.flip(1) if self.config.options["flip"] else y


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.eval()

    def forward(self, x):
        return self.total.add_(x).clone()


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _hook(model, rng, _):
    if model.base._forward_hooks:
        model.base._forward_hooks.clear()
    else:
        shift = rng.random()
        model.base.register_forward_hook(lambda module, args, y: y + shift)


def _scaled(model, factor):
    return {name: x * factor for name, x in model.state_dict().items()}


CHANGES = {
    "attribute": lambda m, rng, _: setattr(
        m, "active", "medical" if m.active == "legal" else "legal"
    ),
    "list": lambda m, rng, _: m.shifts.append(rng.choice([1, -1.0])),
    "item of a list": lambda m, rng, _: m.shifts.__setitem__(0, rng.random()),
    "config": lambda m, rng, _: setattr(m.config, "scale", rng.choice([-1.0, 2.0])),
    "nested dict": lambda m, rng, _: m.config.options.update(flip=not m.config.options["flip"]),
    "global": lambda m, rng, patch: patch.setattr(sys.modules[__name__], "GAIN", rng.random()),
    "submodule": lambda m, rng, _: setattr(m, "act", rng.choice([nn.Tanh, nn.SiLU])().eval()),
    "class": lambda m, rng, _: setattr(m.adapters.legal, "__class__", Doubled),
    "method": lambda m, rng, patch: patch.setattr(type(m.act), "forward", lambda _, x: x.sin()),
    "own forward": lambda m, rng, _: setattr(m.act, "forward", torch.cos),
    "hook": _hook,
    "in place": lambda m, rng, _: m.base.weight.mul_(rng.uniform(0.5, 1.5)),
    ".data": lambda m, rng, _: m.base.weight.data[rng.randrange(8), 3].add_(1),
    "new .data": lambda m, rng, _: setattr(m.base.weight, "data", m.base.weight.data.T),
    "NumPy": lambda m, rng, _: m.base.bias.detach().numpy().fill(rng.random()),
    "parameter": lambda m, rng, _: setattr(m.base, "bias", nn.Parameter(m.base.bias + 1)),
    "buffer": lambda m, rng, _: setattr(m, "offset", m.offset + rng.random()),
    "checkpoint": lambda m, rng, _: m.load_state_dict(_scaled(m, 0.9)),
    "assigned checkpoint": lambda m, rng, _: m.load_state_dict(_scaled(m, 1.1), assign=True),
    "swapped tensors": lambda m, *_: torch.utils.swap_tensors(m.offset, m.offset + 1),
    "shared memory": lambda m, *_: m.share_memory().offset.add_(1),
    "round trip": lambda m, *_: m.half().float(),
}


@pytest.mark.parametrize("side", ["model", "stand-in"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_either_is_a_change_to_both(change, side, monkeypatch):
    model, reference = (copy.deepcopy(one) for one in [Adapted()] * 2)
    monkeypatch.setattr(nn.ReLU, "forward", nn.ReLU.forward)
    (fast := itc.accelerate(model))(X)
    fast(X)
    for one in (model if side == "model" else fast, reference):
        CHANGES[change](one, random.Random(0), monkeypatch)
    assert_close(model(X), reference(X))
    assert_close(fast(X), reference(X))
    assert is_native(fast)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(4)
def test_random_changes(seed, monkeypatch):
    rng, model = random.Random(seed), Adapted()
    reference, sides = copy.deepcopy(model), [model, itc.accelerate(model), itc.accelerate(model)]
    for _ in range(10):
        for change in rng.choices([*CHANGES.values()], k=rng.randrange(3)):
            draws = rng.random()
            for one in (rng.choice(sides), reference):
                change(one, random.Random(draws), monkeypatch)
        x = torch.randn(rng.randint(1, 5), 8)
        for one in rng.sample(sides, 2):
            assert_close(one(x), reference(x), rtol=1e-4, atol=1e-4)


def test_an_earlier_form_is_found_again(compiles):
    fast = itc.accelerate(model := Adapted())
    for model.active in ["legal", "medical"] * 3:
        assert_close(fast(X), model(X))
    assert len(compiles) == 2


def test_switching_a_peft_adapter_back_compiles_nothing(compiles):
    import peft

    def lora():
        return peft.LoraConfig(
            r=2,
            target_modules=["q_proj", "v_proj"],
            init_lora_weights=False,
            lora_alpha=32,
            task_type="CAUSAL_LM",
        )

    model = peft.get_peft_model(llama(), lora(), adapter_name="one")
    model.add_adapter("two", lora())
    fast, answers = itc.accelerate(model.eval()), set()

    def check():
        ours, theirs = (
            one.generate(input_ids=IDS, max_new_tokens=8).tolist() for one in (fast, model)
        )
        assert ours == theirs
        answers.add(str(ours))
        return len(compiles)

    check()
    fast.set_adapter("two")
    assert check() == 2
    model.set_adapter("one")
    assert check() == 2
    with fast.disable_adapter():
        assert check() == 3
    assert check() == len(answers) == 3


def test_a_field_of_a_config():
    (fast := itc.accelerate(model := llama()))(IDS)
    fast.config.output_hidden_states = True
    assert_close(fast(IDS).hidden_states, model(IDS).hidden_states, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_is_loaded_whole():
    old, new = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval() for _ in range(2))
    new[1].running_mean.fill_(3)
    itc.accelerate(old).load_state_dict(new.state_dict())
    assert_close(old(X), new(X))


def test_the_environment(monkeypatch):
    fast = itc.accelerate(Net(lambda _, x: x * float(os.environ["ITC_TEST_GAIN"])).eval())
    for gain in (2, 3):
        monkeypatch.setenv("ITC_TEST_GAIN", str(gain))
        assert_close(fast(X), gain * X)


@pytest.mark.parametrize("source", ["torch", "NumPy", "an earlier view", "a checkpoint"])
def test_a_small_write_to_a_large_weight(source, tmp_path):
    import safetensors.torch

    model, x = mlp(256), torch.randn(3, 256)
    if source == "a checkpoint":
        safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    elif source != "torch":
        view = model[2].weight.detach().numpy()
        if source == "NumPy":
            model[2].weight.data = torch.from_numpy(view := view.copy())
    fast = itc.accelerate(model)
    for value in (9, -9):
        fast(x), fast(x)
        (model[2].weight.data if source in ("torch", "a checkpoint") else view)[5, 20:30] = value
        assert_close(fast(x), model(x))


def test_weights_that_move_to_shared_memory():
    model, x = nn.Linear(1024, 1024).eval(), torch.randn(2, 1024)
    (fast := itc.accelerate(model))(x)
    model.share_memory()
    assert_close(fast(x), model(x))


def test_an_array_that_forward_reads():
    model = Net(lambda m, x: x * float(m.table[1]), table=np.ones(3)).eval()
    (fast := itc.accelerate(model))(X)
    model.table[1] = 4
    assert_close(fast(X), 4 * X)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_sees_every_call_once(is_global, runs):
    fast, seen = itc.accelerate(model := mlp()), []
    fast(X)
    register = (
        nn.modules.module.register_module_forward_hook
        if is_global
        else fast[0].register_forward_hook
    )
    with register(lambda module, args, y: seen.append(y) if module == model[0] else None):
        with pytest.warns(itc.FallbackWarning, match="a hook on 0 must see every call"):
            fast(X)
        fast(-X)
    assert_close(seen, [model[0](X), model[0](-X)])
    runs.clear()
    fast(X)
    assert len(runs) == 1


def test_a_forward_that_changes_a_global_does_so_once_a_call(monkeypatch):
    def counting(model, x):
        global CALLS
        CALLS += 1
        return model.layer(x) * CALLS

    monkeypatch.setattr(sys.modules[__name__], "CALLS", 0)
    fast = itc.accelerate(model := Net(counting, layer=nn.Linear(8, 8)).eval())
    with pytest.warns(itc.FallbackWarning, match="changes something outside it"):
        results = [fast(X) for _ in range(3)]
    assert_close(results, [model.layer(X) * n for n in (1, 2, 3)])


@pytest.mark.parametrize(
    "note",
    [
        lambda m, y: setattr(m, "noted", y),
        lambda m, y: setattr(m, "noted", y.shape[0]),
        lambda m, y: setattr(m, "noted", m.noted + 1),
        lambda m, y: setattr(m, "noted", [y.sum()]),
    ],
)
def test_an_attribute_that_forward_sets_is_set(note):
    model = Net(
        lambda m, x: (y := m.layer(x), note(m, y))[0], layer=nn.Linear(8, 8), noted=0
    ).eval()
    fast, reference = itc.accelerate(model), copy.deepcopy(model)
    with pytest.warns(itc.FallbackWarning, match="noted"):
        for x in (X, X, -X, X[:2]):
            assert_close((fast(x), fast.noted), (reference(x), reference.noted))


def test_a_weight_that_a_hook_computes_is_compiled_in(runs):
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8))).eval()
    fast = itc.accelerate(model)
    for _ in range(2):
        assert_close(fast(X), model(X))
        assert len(runs[-1].inputs) == 1
        fast[0].weight_g.mul_(2)


def test_a_parametrization_changes_the_class_of_both():
    (fast := itc.accelerate(model := mlp()))(X)
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh().eval())
    assert_close(fast.eval()[0].weight, model[0].weight)
    assert_close(fast(X), model(X))


def test_a_forward_that_wraps_the_stand_ins():
    fast, expected = itc.accelerate(model := mlp()), model(X)
    inner = fast.forward
    fast.forward = lambda x: inner(x) + 1
    assert_close([fast(X), model(X)], [expected + 1] * 2)
    fast.forward = inner
    assert "forward" not in vars(model) and is_native(fast) and not is_native(model)


def test_a_refused_model_draws_eagers_numbers():
    model = Net(lambda m, x: m.layer(x) + torch.rand(8), layer=nn.Linear(8, 8)).eval()
    results = []
    with pytest.warns(itc.FallbackWarning, match="random"):
        for one in (itc.accelerate(model), model):
            torch.manual_seed(1)
            results.append([one(X), one(X), one(X)])
    assert_close(*results)


def test_the_state_is_the_models_own_however_it_is_called(runs):
    fast, x = itc.accelerate(model := RunningSum()), torch.ones(4)
    buffer = model.total
    totals = [fast(x), fast(x=x), model(x), fast(x), fast(x=x), fast.total]
    assert [int(total[0]) for total in totals] == [1, 2, 3, 4, 5, 5] and model.total is buffer
    runs.clear()
    fast.total.zero_()
    assert fast(x)[0] == 1 and len(runs) == 1


def test_state_that_is_assigned_and_an_input_that_is_written(runs):
    def step(model, x):
        model.last, y = model.last * 0.5 + x, model.last.clone()
        return y + x.mul_(2)

    model = Net(step, last=torch.zeros(3, 8)).eval()
    fast, reference = itc.accelerate(model), copy.deepcopy(model)
    for _ in range(3):
        runs.clear()
        kept, (ours, theirs) = (model.last, model.last.clone()), (X.clone(), X.clone())
        assert_close((fast(ours), ours, fast.last), (reference(theirs), theirs, reference.last))
        assert_close(*kept)
    assert len(runs) == 1


def test_a_compile_in_another_thread_changes_nothing():
    fast, x, other = itc.accelerate(RunningSum()), torch.ones(4), itc.accelerate(llama())
    totals = [int(fast(x)[0])]
    (compiling := threading.Thread(target=other, args=(IDS,))).start()
    while compiling.is_alive():
        totals.append(int(fast(x)[0]))
        time.sleep(0.02)
    assert totals == list(range(1, len(totals) + 1))


def test_positions_that_restart():
    fast = itc.accelerate(model := llama())
    for positions in torch.tensor([[[0, 1, 2, 3, 4, 5]], [[0, 1, 2, 0, 1, 2]]]):
        ours, theirs = (one(IDS, position_ids=positions).logits for one in (fast, model))
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_cache_from_another_model_is_continued_with_ones_own_weights():
    first, second = llama(), llama()
    second.lm_head.weight.neg_()
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True}

    def continued(one, other):
        start = one.generate(IDS, **options)
        return other.generate(start.sequences, cache=start.cache, **options).sequences.tolist()

    assert continued(itc.accelerate(first), itc.accelerate(second)) == continued(first, second)


def test_a_cache_is_that_of_the_model_that_gave_it():
    fast = itc.accelerate(model := llama())
    expected, early, late = model(IDS).cache.layers[0].keys, fast(IDS).cache, fast(IDS).cache
    model.model.layers[0].input_layernorm.variance_epsilon = 10.0
    assert_close(early.layers[0].keys, expected)
    model.model.embed_tokens.weight.neg_()
    with pytest.raises(itc.InputError, match="weights have changed"):
        late.layers  # noqa: B018


def test_generate_lets_go_of_its_cache_at_once():
    (fast := itc.accelerate(llama())).generate(IDS, max_new_tokens=2)
    gc.disable()
    try:
        cache = weakref.ref(
            fast.generate(IDS, max_new_tokens=2, return_dict_in_generate=True).cache
        )
        assert cache() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_another_model_that_is_accelerated_and_freed(duplicate):
    (fast := itc.accelerate(model := mlp()))(X)
    twin = duplicate(fast)
    twin[0].weight.zero_()
    assert is_native(twin) and not torch.allclose(twin(X), fast(X))
    assert_close(fast(X), model(X))
    references = weakref.ref(twin), weakref.ref(twin[0].weight)
    del twin
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_model_of_transformers_pickles_and_saves(tmp_path):
    (fast := itc.accelerate(model := llama()))(IDS)
    fast.save_pretrained(tmp_path)
    for one in (
        pickle.loads(pickle.dumps(fast)),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
    ):
        assert_close(one(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_spawned_worker_runs_native_code():
    fast = itc.accelerate(model := mlp())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        # The worker has gradients on, so PyTorch's result would have one.
        result = pool.apply(fast, (X,))
    assert not result.requires_grad
    assert_close(result, model(X))


def test_the_thread_limit_is_followed_in_both_directions(runs):
    before, fast, x = torch.get_num_threads(), itc.accelerate(mlp(512)), torch.randn(256, 512)
    try:
        for limit in (1, before, 1):
            torch.set_num_threads(limit)
            fast(x)
            assert (runs[-1].threads == 1) == (limit == 1)
    finally:
        torch.set_num_threads(before)


def test_the_options_of_compile(tmp_path, cache_folder, runs):
    itc.accelerate(mlp(), cache=False, verify=False, dump_dir=tmp_path, target="avx2")(X)
    assert {one.program.target.name for one in runs} == {"avx2"}
    assert (tmp_path / "1" / "05-kernels.mlir").exists()
    assert not os.path.exists(cache_folder) or not os.listdir(cache_folder)
    with pytest.raises(itc.InputError, match="cannot run neon"):
        itc.accelerate(mlp(), target="neon")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_see_the_models_own_ops():
    fast = itc.accelerate(model := mlp())
    with pytest.warns(itc.FallbackWarning):
        traced = [torch.export.export(fast, (X,)).module(), torch.jit.trace(fast, (X,))]
    for one in (*traced, torch.compile(fast, backend="eager")):
        assert_close(one(-X), model(-X))
