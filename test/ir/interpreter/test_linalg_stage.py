"""Linalg that a person or another tool wrote. What ITC emits is tested with the lowering."""

from fractions import Fraction

import numpy as np
import pytest
from xdsl.parser import Parser

from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.storage import new_context
from itc_mlir.support.errors import ExecutionError, FormatError, UnsupportedError

X = np.array([3, 1, 4, 1, 5, 9], np.int32)


def run(signature, body, *inputs):
    """Without verifying, so that the interpreter's own checks are reached."""
    text = f"func.func @main{signature} {{\n{body}\n}}"
    return interpret(Parser(new_context(), text).parse_module(), *inputs)


def generic(source, body, target="i", kind="parallel", size=3):
    """One loop, which reads `%x[source]` as `%a` and the result as `%b`, and yields `%c`."""
    result = f"tensor<{size}xi32>"
    text = f"""
      %zeros = arith.constant dense<0> : {result}
      %r = linalg.generic {{
        indexing_maps = [affine_map<(i) -> ({source})>, affine_map<(i) -> ({target})>],
        iterator_types = ["{kind}"]
      }} ins(%x : tensor<6xi32>) outs(%zeros : {result}) {{
      ^bb0(%a: i32, %b: i32):
        {body}
        linalg.yield %c : i32
      }} -> {result}
      return %r : {result}"""
    return run(f"(%x: tensor<6xi32>) -> {result}", text, X)[0].tolist()


ADD = "%c = arith.addi %a, %b : i32"


def test_a_subscript_may_have_an_offset_and_run_backwards():
    assert generic("5 - i * 2", ADD) == [9, 1, 1]


def test_a_reduction_of_no_known_form_runs_in_order():
    horner = (
        "%k = arith.constant 10 : i32 %t = arith.muli %b, %k : i32 %c = arith.addi %t, %a : i32"
    )
    assert generic("i", horner, "0", "reduction", size=1) == [314159]


@pytest.mark.parametrize(
    ("source", "body", "error", "message"),
    [
        ("i * 3", ADD, FormatError, "leaves an operand"),
        ("i - 1", ADD, FormatError, "leaves an operand"),
        ("i mod 2", ADD, UnsupportedError, "not linear"),
        ("i + 1", "%c = math.ipowi %a, %a : i32", UnsupportedError, "math.ipowi"),
        (
            "i + 1",
            "%j = arith.index_cast %a : i32 to index %n = arith.constant -2 : index"
            " %m = arith.addi %j, %n : index %c = tensor.extract %x[%m] : tensor<6xi32>",
            ExecutionError,
            "out of range",
        ),
    ],
)
def test_what_it_cannot_run_is_refused(source, body, error, message):
    with pytest.raises(error, match=message):
        generic(source, body)


def test_an_insert_leaves_a_tensor_that_is_read_later_as_it_was():
    body = """
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %two = arith.constant 2 : index
      %seven = arith.constant 7 : i32
      %r = scf.for %i = %zero to %two step %one iter_args(%t = %x) -> (tensor<6xi32>) {
        %u = tensor.insert %seven into %t[%zero] : tensor<6xi32>
        %old = tensor.extract %t[%zero] : tensor<6xi32>
        %at = arith.addi %i, %one : index
        %v = tensor.insert %old into %u[%at] : tensor<6xi32>
        scf.yield %v : tensor<6xi32>
      }
      return %r, %x : tensor<6xi32>, tensor<6xi32>"""
    written, kept = run("(%x: tensor<6xi32>) -> (tensor<6xi32>, tensor<6xi32>)", body, X)
    assert written.tolist() == [7, 3, 7, 1, 5, 9]
    assert kept.tolist() == [3, 1, 4, 1, 5, 9]


def test_a_fused_multiply_add_gives_the_rounding_error_of_a_product():
    a, b = np.random.default_rng(0).standard_normal((2, 50))
    t = "tensor<50xf64>"
    body = f"%r = math.fma %a, %b, %c : {t}\nreturn %r : {t}"
    (errors,) = run(f"(%a: {t}, %b: {t}, %c: {t}) -> {t}", body, a, b, -a * b)
    exact = [Fraction(x) * Fraction(y) - Fraction(x * y) for x, y in zip(a, b, strict=True)]
    assert errors.tolist() == exact
