"""Rules meet in ways that no list of cases foresees, so seeded graphs mix the ops at random."""

from contextlib import suppress

import numpy as np
import pytest
from support.graphs import assert_same_numbers, random_inputs
from support.op_case import build_module
from xdsl.utils.exceptions import VerifyException

from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, shape_of


class Grower:
    """Each method gives a new op on the value `x`, or raises if the shapes do not fit."""

    def __init__(self, generator, values):
        self.random, self.values = generator, values

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def constant(self, shape):
        numbers = self.pick([0, 1, 2, *[self.random.uniform(0.2, 0.7, shape)] * 3])
        return itc.constant_op(np.broadcast_to(numbers, shape).astype(F32), "w").result

    def partner(self, x):
        shape = [self.pick([1, extent]) for extent in shape_of(x)][self.pick([0, 1]) :]
        return self.pick([self.constant(shape), self.pick(self.values)])

    def unary(self, x):
        return self.pick([itc.ReluOp, itc.TanhOp, itc.SigmoidOp, itc.NegOp])(x)

    def binary(self, x):
        kind = self.pick([itc.AddOp, itc.SubOp, itc.MulOp, itc.MaximumOp])
        return kind(*[x, self.partner(x)][:: self.pick([1, -1])])

    def casts(self, x):
        return itc.CastOp(itc.CastOp(x, F64).result, F32)

    def reshape(self, x):
        shape = list(shape_of(x))
        axis = self.random.integers(len(shape) + 1)
        merged = [*shape[:axis], np.prod(shape[axis : axis + 2], dtype=int), *shape[axis + 2 :]]
        widened = [*shape[:axis], 1, *shape[axis:]][-5:]
        return itc.ReshapeOp(x, self.pick([merged, widened, self.random.permutation(shape)]))

    def transpose(self, x):
        return itc.TransposeOp(x, self.random.permutation(len(shape_of(x))))

    def broadcast(self, x):
        return itc.BroadcastOp(x, [n if n > 1 else self.pick([1, 2]) for n in shape_of(x)])

    def slice(self, x):
        start, step = self.random.integers(0, 2, (2, len(shape_of(x))))
        start = np.minimum(start, np.subtract(shape_of(x), 1))
        counts = -((start - shape_of(x)) // (step + 1))
        return itc.SliceOp(x, tuple(start), tuple(counts), tuple(step + 1))

    def gather(self, x):
        indices = np.sort(self.random.integers(0, shape_of(x)[0], self.pick([1, 2, 3])))
        return itc.GatherOp(x, itc.ConstantOp(indices).result, 0)

    def concat(self, x):
        return itc.ConcatOp([x, self.pick([x, self.partner(x)])], 0)

    def pad(self, x):
        before, after = self.random.integers(0, 2, (2, len(shape_of(x)))) * (
            np.arange(len(shape_of(x))) > 1
        )
        return itc.PadOp(x, self.constant(()), tuple(before), tuple(after))

    def linear(self, x):
        bias = self.pick([None, self.constant((2,))])
        return itc.LinearOp(x, self.constant((2, shape_of(x)[-1])), bias)

    def matmul(self, x):
        return itc.MatmulOp(x, self.pick([self.constant((shape_of(x)[-1], 3)), self.partner(x)]))

    def conv(self, x):
        window = [min(extent, self.pick([1, 2])) for extent in shape_of(x)[2:]]
        return itc.ConvOp(x, self.constant((2, *shape_of(x)[1:2], *window)))

    def batch_norm(self, x):
        return itc.BatchNormOp(x, *(self.constant(shape_of(x)[1:2]) for _ in range(4)), 1.0)

    def softmax(self, x):
        return itc.SoftmaxOp(x, len(shape_of(x)) - 1)


KINDS = [name for name in vars(Grower) if name not in ("pick", "constant", "partner")]
KINDS = [name for name in KINDS if not name.startswith("_")] + ["binary"] * 3


def random_module(generator):
    def build(*arguments):
        grower = Grower(generator, list(arguments))
        while len(grower.values) < 16:
            with suppress(VerifyException):
                op = getattr(grower, grower.pick(KINDS))(grower.pick(grower.values[-2:]))
                grower.values.append(op.results[0])
        flat = [itc.ReshapeOp(v, [np.prod(shape_of(v))]).result for v in grower.values[-3:]]
        return itc.ConcatOp(flat, 0)

    shapes = generator.integers(1, 4, (2, generator.integers(2, 6)))
    # Cloning leaves behind the uses by ops that were tried and not placed.
    return build_module(build, *(np.zeros(shape, F32) for shape in shapes)).clone()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(2)
def test_default_pipeline_keeps_the_numbers_and_settles(seed):
    generator = np.random.default_rng(seed)
    for _ in range(12):
        module = random_module(generator)
        assert_same_numbers(module, "default-pipeline", random_inputs(module, generator))
        once = str(module)
        run_pipeline(module, "default-pipeline")
        assert str(module) == once
