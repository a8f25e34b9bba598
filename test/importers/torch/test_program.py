"""The shape of an imported module: its inputs, weights, results and locations."""

import copy
import io

import numpy as np
import pytest
import torch
from support.hard_cases import Net
from torch import nn

import itc_mlir as itc
from itc_mlir.dialects.itc import ParameterOp
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.origin import origins
from itc_mlir.importers.torch.entry import import_program
from itc_mlir.importers.torch.examples import TENSOR
from itc_mlir.support.errors import InputError


def op_names(module):
    ops = main_function(module).body.ops
    names = [op.name.removeprefix("itc.") for op in ops if op.name.startswith("itc.")]
    return [name for name in names if name not in ("parameter", "constant")]


def parameters(module):
    return {op.weight.data.name: op.array for op in module.walk() if isinstance(op, ParameterOp)}


def small_cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)).eval()


class Structured(nn.Module):
    def forward(self, pair, scale, *, shift, missing=None):
        return {"sum": pair[0] * scale + shift, "rest": (None, 3, pair[1] - pair[0])}


def test_ir_reads_like_the_model():
    module = itc.import_torch(small_cnn(), torch.randn(1, 3, 4, 4))
    assert op_names(module) == ["conv", "batch_norm", "relu", "reshape", "linear"]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: torch.addmm(m.bias, x, m.weight), ["transpose", "linear"]),
        (lambda m, x: x @ m.weight.t(), ["linear"]),
        (lambda m, x: x @ x.t(), ["transpose", "matmul"]),
        (lambda m, x: torch.layer_norm(x, [4], m.bias, m.bias), ["layer_norm", "mul", "add"]),
        (lambda m, x: torch.rms_norm(x, [4], m.bias), ["rms_norm", "mul"]),
        (lambda m, x: torch.select_scatter(x, m.bias, 0, 0), ["reshape", "slice", "concat"]),
    ],
)
def test_layers_keep_their_meaning(forward, expected):
    net = Net(forward, weight=torch.randn(4, 4), bias=torch.randn(4)).eval()
    assert op_names(itc.import_torch(net, torch.randn(3, 4))) == expected


def test_multihead_attention_is_two_projections_around_attention():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    net = Net(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=attention)
    names = op_names(itc.import_torch(net.eval(), torch.randn(2, 3, 8)))
    assert [n for n in names if n in ("linear", "attention")] == ["linear", "attention", "linear"]


def test_structured_call_maps_onto_main():
    x = torch.randn(2)
    program = import_program(Structured().eval(), ([x, x], 2), {"shift": x, "missing": None})
    assert program.input_leaves == (TENSOR, TENSOR, 2, TENSOR, None)
    assert program.output_spec.unflatten(program.output_leaves) == {
        "sum": TENSOR,
        "rest": (None, 3, TENSOR),
    }
    names = [entry.data["itc.name"].data for entry in main_function(program.module).arg_attrs]
    assert names == ["pair_0", "pair_1", "shift"]

    # The example was one tensor three times, yet the three inputs are distinct.
    total, difference = itc.interpret(program.module, *np.float32([[1, 2], [10, 20], [5, 5]]))
    assert (total.tolist(), difference.tolist()) == ([7, 9], [9, 18])


def test_tied_weights_are_one_parameter_and_unused_ones_are_dropped():
    net = Net(
        lambda m, ids: m.head(m.embed(ids)) + torch.zeros_like(m.only_its_shape),
        embed=nn.Embedding(5, 4),
        head=nn.Linear(4, 5, bias=False),
        unused=nn.Linear(3, 3),
        only_its_shape=torch.randn(5),
    )
    net.head.weight = net.embed.weight
    assert list(parameters(itc.import_torch(net.eval(), torch.tensor([1])))) == ["embed.weight"]


def test_module_and_model_are_independent():
    net = small_cnn()
    before, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    weights = parameters(itc.import_torch(net, torch.ones(1, 3, 4, 4)))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)

    nn.init.zeros_(net[0].weight)
    assert set(weights) == set(before) - {"1.num_batches_tracked"}
    np.testing.assert_array_equal(weights["0.weight"], before["0.weight"])


def test_locations_hold_the_module_path_and_the_users_line():
    def forward(m, x):
        return m.block(x).tan()

    net = Net(forward, block=nn.Sequential(nn.Linear(2, 2))).eval()
    *_, linear, sine, _, _, _ = main_function(itc.import_torch(net, torch.ones(2))).body.ops
    assert [origins(op)[0].module for op in (linear, sine)] == ["block.0", ""]
    for op in (linear, sine):
        (origin,) = origins(op)
        assert (origin.file, origin.line) == (
            "test_program.py",
            forward.__code__.co_firstlineno + 1,
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    net, x = small_cnn().to(dtype), torch.randn(1, 3, 4, 4, dtype=dtype)
    module = itc.import_torch(net, x)
    assert op_names(module) == ["cast", "conv", "batch_norm", "relu", "reshape", "linear", "cast"]
    (got,) = itc.interpret(module, x.float().numpy().astype(str(dtype).removeprefix("torch.")))
    assert f"torch.{got.dtype}" == str(dtype)
    expected = net.float()(x.float()).detach().to(dtype).float()
    np.testing.assert_allclose(got.astype(np.float32), expected, rtol=torch.finfo(dtype).eps)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


@pytest.mark.parametrize("prepare", [saved_and_loaded, lambda p: p.run_decompositions()])
def test_exported_program_needs_no_examples(prepare):
    net, x = small_cnn(), torch.randn(2, 3, 4, 4)
    program = prepare(torch.export.export(net, (x,)))
    text = str(program.graph)
    (got,) = itc.interpret(itc.import_torch(program, None), x.numpy())
    np.testing.assert_allclose(got, net(x).detach(), atol=1e-5)
    assert str(program.graph) == text
    with pytest.raises(InputError, match=r"exported for torch.float32\[2, 3, 4, 4\]"):
        itc.import_torch(program, x[:1])


def test_dynamic_program_is_specialized_to_the_inputs():
    net, x = small_cnn(), torch.randn(5, 3, 4, 4)
    program = torch.export.export(net, (x[:2],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for args, batch in ((None, x[:2]), (x, x)):
        module = itc.import_torch(program, args)
        (got,) = itc.interpret(module, batch.numpy())
        np.testing.assert_allclose(got, net(batch).detach(), atol=1e-5)
        assert "0.weight" in parameters(module)


def test_only_import_torch_copies_the_weights():
    model, x = nn.Linear(4, 4, bias=False).eval(), torch.ones(1, 4)

    def shares(module):
        (array,) = [op.array for op in module.walk() if op.name == "itc.parameter"]
        return np.shares_memory(array, model.weight.detach().numpy())

    assert shares(import_program(model, (x,)).module)
    assert not shares(itc.import_torch(model, (x,)))
