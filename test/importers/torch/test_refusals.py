"""What cannot be imported is refused by name."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.hard_cases import Net
from torch import nn

import itc_mlir as itc
from itc_mlir.importers.torch.converters import CONVERTERS
from itc_mlir.importers.torch.nodes import is_supported, why_unsupported
from itc_mlir.support.errors import ExecutionError, InputError, UnsupportedError


def imported(forward, *inputs, **parts):
    return itc.import_torch(Net(forward, **parts).eval(), inputs or torch.randn(3, 3))


def test_all_unsupported_ops_are_reported_at_once():
    def forward(m, x):
        return torch.special.airy_ai(x).unique(dim=0).sum()

    with pytest.raises(UnsupportedError) as raised:
        imported(lambda m, x: m.head(torch.rand_like(x)), head=Net(forward))
    title, random, airy, unique, hint = str(raised.value).splitlines()
    place = f"head +test_refusals.py:{forward.__code__.co_firstlineno + 1}"
    assert title == "3 operations are not supported"
    assert re.fullmatch(r" +aten.rand_like +\w+.py:\d+ +its result is random", random)
    assert re.match(f" +aten.special_airy_ai +{place}", airy)
    assert re.fullmatch(
        f" +aten.unique_dim +{place} +its result's shape depends on the data", unique
    )
    assert 'backend="itc"' in hint


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: x.relu_(), "writes to its input 'inputs_0' with aten.relu_"),
        (lambda m, x: x[0].add_(1) * 2, "writes to its input 'inputs_0'"),
        (lambda m, x: F.dropout(x, training=False).mul_(2), "writes to its input 'inputs_0'"),
        (lambda m, x: x + m.steps.add_(1), "writes to its state 'steps'"),
        (lambda m, x: F.dropout(x), "aten.dropout .* training mode"),
        (lambda m, x: F.batch_norm(x, m.steps, m.steps, training=True), "training mode"),
        (lambda m, x: x.softmax(0) ** x.sum().item(), "aten.pow .* Python value"),
        (lambda m, x: x if x.sum() > 0 else -x, r"cannot trace .* at .*test_refusals.py:\d+"),
        (lambda m, x: x if x.sum() > 0 else -x, r'hint: .*backend="itc"'),
        (lambda m, x: x @ x[:2], "cannot trace torch.Tensor.matmul"),
        (lambda m, x: x[1].as_strided([3], [1], 0), "outside the tensor"),
        (lambda m, x: len(x[:1]) + x[x > 0].shape[0], "Python number that depends on the data"),
    ],
)
def test_refusal_names_the_cause(forward, message, capfd):
    steps = torch.ones(3)
    with pytest.raises(UnsupportedError, match=message):
        imported(forward, steps=steps)
    assert steps.tolist() == [1, 1, 1]
    assert capfd.readouterr().err == ""


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.log = step, torch.zeros(2), {"inputs": []}
        self.register_buffer("buffer", torch.zeros(2))

    def forward(self, x):
        self.log["inputs"].append(x)
        self.last = x + self.plain + self.buffer
        self.step(self, x)
        return self.last


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, x: setattr(m, "plain", m.plain.to(x.device)), None),
        (lambda m, x: setattr(m, "buffer", m.buffer.to(x.device)), None),
        (lambda m, x: setattr(m, "plain", torch.cat([m.plain, x])), "its state 'plain'"),
        (lambda m, x: m.plain.add_(1), "its state 'plain'"),
        (lambda m, x: setattr(m, "buffer", x * 2), "its state 'buffer'"),
        (lambda m, x: m.buffer.data.add_(1), "its state 'buffer'"),
        (lambda m, x: setattr(m.last, "data", x), r"assigns to a tensor's \.data"),
    ],
)
def test_state_is_never_changed_and_history_is_refused(step, message):
    net = Stateful(step).eval()
    attributes = dict(vars(net))
    if message:
        with pytest.raises(UnsupportedError, match=message):
            itc.import_torch(net, torch.ones(2))
    else:
        (got,) = itc.interpret(itc.import_torch(net, torch.ones(2)), np.float32([3, 4]))
        assert got.tolist() == [3, 4]
    assert vars(net).keys() == attributes.keys()
    assert all(vars(net)[name] is value for name, value in attributes.items())
    assert (net.log, net._forward_hooks) == ({"inputs": []}, {})
    assert net.plain.tolist() == net.buffer.tolist() == [0, 0]


def test_unused_results_are_not_refused():
    module = imported(lambda m, x: (torch.special.airy_ai(x), x + 1)[1], torch.zeros(1))
    assert itc.interpret(module, np.ones(1, np.float32)) == (2,)


def test_training_mode_of_any_submodule_is_an_error():
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    with pytest.raises(InputError, match="the model is in training mode"):
        itc.import_torch(net, torch.ones(2))
    net.eval()[1].train()
    with pytest.raises(InputError, match="submodule '1' is in training mode"):
        itc.import_torch(net, torch.ones(2))


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (torch.relu, (torch.ones(2),), "must be a torch.nn.Module"),
        (nn.ReLU().eval(), {"input": torch.ones(2)}, "args must be a tuple"),
        (nn.Identity().eval(), torch.ones(2, dtype=torch.complex64), "'input'.*complex64"),
        (nn.ReLU().eval(), torch.ones(2, device="meta"), "'input'.*on the CPU"),
    ],
)
def test_bad_arguments(model, args, message):
    with pytest.raises(itc.ItcError, match=message):
        itc.import_torch(model, args)


def test_faulty_converter_is_a_refusal(monkeypatch):
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.relu.default, lambda call, x: x.flatten())
    with pytest.raises(UnsupportedError, match=r"float32\[9\] where PyTorch gives float32\[3, 3\]"):
        imported(lambda m, x: x.relu())


@pytest.mark.parametrize(
    ("forward", "index"),
    [
        (lambda m, x, i: F.embedding(i, x), -1),
        (lambda m, x, i: x[i], -4),
        (lambda m, x, i: x[i * 0, i], 3),
        (lambda m, x, i: x.gather(1, i[None]), 3),
        (lambda m, x, i: x.scatter(1, i[None], 1.0), 3),
        (lambda m, x, i: x.index_add(0, i, x[:1]), -1),
        (lambda m, x, i: F.one_hot(i, 3), 3),
    ],
)
def test_index_out_of_range_is_an_error(forward, index):
    x = torch.ones(3, 3)
    module = imported(forward, x, torch.tensor([0]))
    with pytest.raises(ExecutionError):
        itc.interpret(module, x.numpy(), np.array([index]))


def test_support_of_single_nodes():
    net = Net(lambda m, x: torch.special.airy_ai(F.softplus(x).relu_()).nonzero() + 1).eval()
    graph = torch.export.export(net, (torch.ones(3),)).graph
    nodes = {node.name: node for node in graph.nodes}
    assert [name for name, node in nodes.items() if is_supported(node)] == ["softplus"]
    assert why_unsupported(nodes["nonzero"]) == "its result's shape depends on the data"
