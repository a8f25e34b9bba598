"""The op `snake.activation`, and a pass that finds it where a model spells it out."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects import math
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir import plugins
from itc_mlir.dialects.itc import AddOp, MulOp, SinOp
from itc_mlir.plugins import Element, ScalarBuilder, Value, made_by


@plugins.op
class SnakeOp(plugins.UnaryOp):
    name = "snake.activation"


@plugins.converter("snake::activation")
def convert(x: Value) -> Value:
    return x.apply(SnakeOp)


@plugins.evaluator(SnakeOp)
def evaluate(op: SnakeOp, x: np.ndarray) -> np.ndarray:
    return x + np.sin(x) ** 2


@plugins.scalar(SnakeOp)
def lower(op: SnakeOp, builder: ScalarBuilder, x: Element) -> Element:
    sine = x.apply(math.SinOp)
    return x + sine * sine


def recognize(op: AddOp) -> SSAValue | None:
    square = made_by(op.rhs, MulOp)
    sine = square and square.lhs is square.rhs and made_by(square.lhs, SinOp)
    if not sine:
        return None
    if sine.input is not op.lhs:
        raise plugins.Declined("is no Snake: the sine is of another value")
    return SnakeOp(op.lhs).result


@plugins.module_pass(when_compiling=True)
@dataclass(frozen=True)
class RecognizeSnake(ModulePass):
    """Turn `x + sin(x) * sin(x)` into `snake.activation`."""

    name = "recognize-snake"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        plugins.apply_rules(op, [recognize])
