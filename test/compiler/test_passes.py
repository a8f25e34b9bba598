"""Writing a pass: running it while compiling, and finding out what is wrong with it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from xdsl.dialects import arith
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.dialects import itc as ops
from itc_mlir.transforms.driver import apply_rules

TEXT = """
!t = tensor<3xi32>
func.func @main(%a: !t, %b: !t, %rows: !t, %flags: tensor<3xi1>, %x: tensor<4xf32>)
    -> (!t, !t, !t, tensor<3xf32>) {
  %product = itc.mul %a, %b : (!t, !t) -> !t
  %quotient = arith.divsi %a, %b : !t
  %chosen = itc.where %flags, %a, %b : (tensor<3xi1>, !t, !t) -> !t
  %positive = itc.abs %x : tensor<4xf32>
  %picked = itc.gather %positive, %rows axis 0 : (tensor<4xf32>, !t) -> tensor<3xf32>
  return %product, %quotient, %chosen, %picked : !t, !t, !t, tensor<3xf32>
}"""


def keep_first_factor(op: ops.MulOp):
    return op.lhs


def always_true(op: ops.WhereOp):
    return op.if_true


def drop_abs(op: ops.AbsOp):
    return op.input


def read_row_1(op: ops.GatherOp):
    ones = ops.ConstantOp(np.ones(3, np.int32)).result if op.indices.owner is op.parent else None
    return ones and ops.GatherOp(op.input, ones, 0).result


def broken(op: ops.AbsOp):
    return op.missing


@dataclass(frozen=True)
class Rewrite(ModulePass):
    name = "rewrite"
    rule: object = keep_first_factor

    def apply(self, ctx, op):
        apply_rules(op, [self.rule])


class FloorDivision(ModulePass):
    name = "rewrite"

    def apply(self, ctx, op):
        for old in [inner for inner in op.walk() if isinstance(inner, arith.DivSIOp)]:
            Rewriter.replace_op(old, arith.FloorDivSIOp(*old.operands))


@pytest.mark.parametrize(
    "step", [*map(Rewrite, (keep_first_factor, always_true, drop_abs, read_row_1)), FloorDivision()]
)
def test_made_up_inputs_catch_a_wrong_pass(step):
    assert itc.compare(itc.parse(TEXT), passes=["cse", step]).faulty_pass == "rewrite"


def test_the_command_catches_a_wrong_pass_and_accepts_right_ones(tmp_path, capsys):
    (path := tmp_path / "model.mlir").write_text(TEXT)
    assert main(["compare", str(path), "--passes", "raise-linalg,default-pipeline"]) == 0
    assert main(["compare", str(path), "--passes", f"{__file__}:Rewrite"]) == 1
    assert "pass rewrite changed the numbers" in capsys.readouterr().err


def test_an_exception_names_the_pass_and_the_op():
    with pytest.raises(
        itc.FormatError, match=r"pass rewrite failed on itc.abs at <string>:8"
    ) as raised:
        itc.run_pipeline(itc.parse(TEXT), Rewrite(broken))
    assert isinstance(raised.value.__cause__, AttributeError)


def test_compile_runs_the_passes_and_does_not_reuse_other_code():
    class Absolute(torch.nn.Module):
        def forward(self, x):
            return x.abs()

    model, x = Absolute().eval(), torch.tensor([-1.0, 2.0])
    assert itc.compile(model, (x,), verify=False)(x).tolist() == [1, 2]
    assert itc.compile(model, (x,), verify=False, passes=Rewrite(drop_abs))(x).tolist() == [-1, 2]
    with pytest.raises(itc.MismatchError):
        itc.compile(model, (x,), passes=Rewrite(drop_abs))
    with pytest.raises(itc.InputError, match="did you mean 'cse'"):
        itc.compile(model, (x,), passes="csse")


def test_a_notebook_shows_the_text_escaped():
    shown = itc.parse(TEXT.replace("@main", '@"<b>"'))._repr_html_()
    assert "itc.gather" in shown and "&lt;b&gt;" in shown and "<b>" not in shown


def tiled(fields):
    module = itc.parse(
        f"""func.func @main(%x: tensor<24x16xf32>) -> tensor<24x32xf32> {{
          %w = arith.constant dense<0.5> : tensor<16x32xf32>
          %start = arith.constant dense<1.0> : tensor<24x32xf32>
          %y = linalg.matmul {{itc.tiling = {{{fields}}}}}
            ins(%x, %w : tensor<24x16xf32>, tensor<16x32xf32>)
            outs(%start : tensor<24x32xf32>) -> tensor<24x32xf32>
          return %y : tensor<24x32xf32>
        }}"""
    )
    itc.run_pipeline(module, "raise-linalg,default-pipeline,convert-to-kernels{threads=1}")
    return module


@pytest.mark.parametrize("height", [2, 3])
def test_a_tiling_is_set_by_hand(height):
    module = tiled(f"height = {height}, vectors = 1")
    assert sum(op.name == "math.fma" for op in module.walk()) % height == 0
    assert sum(op.name == "vector.store" for op in module.walk()) == height
    assert (itc.compile(module)(np.ones((24, 16), np.float32)) == 9).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("height = 99", "<string>:4: its tiling cannot have height = 99"),
        ("rows = 2", "<string>:4:11: .* has no field rows"),
        ("vectors = 0", "must be a positive integer"),
    ],
)
def test_a_wrong_tiling_is_a_located_error(fields, message):
    with pytest.raises(itc.FormatError, match=message):
        tiled(fields)
