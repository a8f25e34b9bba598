"""What upstream tools really emit compiles, and is right at each size that it is called with."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.external_tools import MLIR_OPT, needs_mlir_opt
from support.graphs import op_counts
from torch import nn

import itc_mlir as itc
from itc_mlir.ir.storage.foreign import TOSA_PIPELINE
from tools.random_linalg.upstream import run_upstream

DTYPES = {"f32": np.float32, "i8": np.int8, "i32": np.int32, "i64": np.int64}
SIZES = (1, 3, 8)


def output_of(tool, text, *flags):
    beside = Path(sys.executable).with_name(tool)
    command = [beside if beside.exists() else tool, *flags]
    run = subprocess.run(command, input=text, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:2000]
    return run.stdout


def arguments_of(text, size):
    """Every `?` gets that size. Integers of 32 bits and more can index an axis of 4."""
    rng, arrays = np.random.default_rng(size), []
    signature = re.search(r"func.func @\w+\((.*?)\) ->", text, re.DOTALL)[1]
    for axes, element in re.findall(r"tensor<((?:[\d?]+x)*)(\w+)>", signature):
        shape = [size if extent == "?" else int(extent) for extent in axes.split("x")[:-1]]
        ends = (-128, 128) if element == "i8" else (0, 4)
        numbers = rng.standard_normal(shape) if element == "f32" else rng.integers(*ends, shape)
        arrays.append(np.asarray(numbers, DTYPES[element]))
    return arrays


def check(text, calls, expected):
    fast = itc.compile(module := itc.parse(text))
    for inputs, results in zip(calls, expected, strict=True):
        for got in (fast.executable(*inputs), itc.interpret(module, *inputs)):
            for ours, theirs in zip(got, results, strict=True):
                assert ours.shape == theirs.shape
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return module


def check_against_runner(text):
    calls = [arguments_of(text, size) for size in (SIZES if "?" in text else SIZES[:1])]
    return check(text, calls, [run_upstream(text, [inputs])[0] for inputs in calls])


def functions_in(name):
    parts = Path(__file__).with_name(name).read_text().split("// -----")
    return {re.search(r"func.func @(\w+)", part)[1]: part for part in parts}


TOSA, STABLEHLO = functions_in("tosa.mlir"), functions_in("stablehlo.mlir")


@needs_mlir_opt
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TOSA)
def test_lowered_tosa(name):
    check_against_runner(output_of(MLIR_OPT, TOSA[name], f"--pass-pipeline={TOSA_PIPELINE}"))


@needs_mlir_opt
def test_tosa_stretches_an_axis_of_1_and_refuses_other_sizes():
    text = output_of(MLIR_OPT, TOSA["broadcast"], f"--pass-pipeline={TOSA_PIPELINE}")
    fast, (one, three, eight) = (
        itc.compile(itc.parse(text)),
        (arguments_of(text, n)[0] for n in SIZES),
    )
    for a, b in [(one, eight), (three, one)]:
        np.testing.assert_array_equal(fast(a, b), a - b)
    with pytest.raises(itc.ItcError, match="size"):
        fast(three, eight)


@needs_mlir_opt
def test_a_dynamic_tosa_network_is_fused():
    module = itc.parse(output_of(MLIR_OPT, TOSA["residual"], f"--pass-pipeline={TOSA_PIPELINE}"))
    itc.run_pipeline(module, "raise-linalg,default-pipeline")
    counts = op_counts(module)
    assert counts["conv"] == 1 and not counts["scf.if"] and not counts["linalg.generic"]


@needs_mlir_opt
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", STABLEHLO)
def test_lowered_stablehlo(name):
    pytest.importorskip("iree.compiler")
    text = output_of("iree-opt", STABLEHLO[name], "--iree-stablehlo-input-transformation-pipeline")
    check_against_runner(text)


@pytest.mark.parametrize(
    ("text", "command"),
    [(TOSA["residual"], "mlir-opt --pass-pipeline"), (STABLEHLO["mlp"], "stablehlo-opt")],
)
def test_a_dialect_above_linalg_names_the_command_that_lowers_it(text, command):
    with pytest.raises(itc.FormatError, match=f"to linalg first, with: {command}"):
        itc.parse(text)


class Network(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def attention(x, mask):
    heads = x.view(*x.shape[:2], 2, 4).transpose(1, 2)
    scores = heads @ heads.transpose(2, 3) + mask[:, None, None, :]
    return (scores.softmax(-1) @ heads).transpose(1, 2).flatten(2)


def networks():
    """Each with its arguments' shapes, in which a letter varies."""
    torch.manual_seed(0)
    conv, linear, words, places = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.Linear(4, 2),
        nn.Embedding(4, 4),
        nn.Embedding(16, 4),
    )
    return {
        "cnn": (
            Network(
                lambda x, c, d: d(F.max_pool2d(c(x).relu(), 3, 2, 1).mean((2, 3))), conv, linear
            ),
            [("b", 3, "h", "h")],
        ),
        "attention": (Network(attention), [("b", "t", 8), ("b", "t")]),
        "embedding": (
            Network(
                lambda x, w, p, n: n(w(x) + p.weight[: x.shape[1]]), words, places, nn.LayerNorm(4)
            ),
            [("b", "t")],
        ),
        "joining": (
            Network(lambda a, b: F.pad(torch.cat([a, b])[1:], (1, 2)).argmax(1)),
            [("b", 4), ("t", 4)],
        ),
        "scan": (Network(lambda x: x.flip(1).erf() + x.roll(1, 0)), [(3, 5)]),
        "upsampling": (
            Network(lambda x, c: F.gelu(c(F.interpolate(x, scale_factor=2.0))), conv),
            [(1, 3, 5, 6)],
        ),
    }


def call_of(name, shapes, sizes):
    sized = [[sizes.get(extent, extent) for extent in shape] for shape in shapes]
    return tuple(torch.randint(4, s) if name == "embedding" else torch.randn(s) for s in sized)


def through_iree(program, folder):
    pytest.importorskip("iree.compiler")
    pytest.importorskip("onnxscript")
    torch.onnx.export(program, f=folder / "model.onnx", external_data=False, verbose=False)
    text = output_of("iree-import-onnx", "", folder / "model.onnx")
    passes = (
        "torch-onnx-to-torch-backend-pipeline",
        "torch-backend-to-linalg-on-tensors-backend-pipeline",
    )
    return output_of("iree-opt", text, *(f"--{name}" for name in passes))


def through_torch_mlir(program, folder):
    fx = pytest.importorskip("torch_mlir.fx")
    return str(fx.export_and_import(program, output_type="linalg-on-tensors"))


@pytest.mark.slow
@pytest.mark.parametrize("lower", [through_iree, through_torch_mlir])
@pytest.mark.parametrize("name", networks())
def test_a_lowered_pytorch_model(name, lower, tmp_path):
    model, shapes = networks()[name]
    calls = [
        call_of(name, shapes, {"b": b, "t": t, "h": h})
        for b, t, h in [(2, 5, 12), (1, 9, 21), (3, 2, 9)]
    ]
    axes = tuple(
        {n: torch.export.Dim.DYNAMIC for n, x in enumerate(s) if isinstance(x, str)} for s in shapes
    )
    text = lower(torch.export.export(model.eval(), calls[0], dynamic_shapes=(axes,)), tmp_path)
    with torch.no_grad():
        expected = [[model(*inputs).numpy()] for inputs in calls]
    check(text, [[x.numpy() for x in inputs] for inputs in calls], expected)
