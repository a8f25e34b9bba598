"""The convolutions and linears that can be quantized, and their names."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import F32, HALVES, Array, dtype_of, shape_of
from itc_mlir.support.sizes import depends_on_data
from itc_mlir.transforms.driver import function_blocks
from itc_mlir.transforms.quantization.folding import limits_of
from itc_mlir.transforms.values import made_by, parameter_name, readers, size_of

KINDS = ("conv", "depthwise", "linear", "down_projection", "head")
"""What a recipe can match. A layer can be of several kinds."""

_ACTIVATIONS = itc.GeluOp | itc.SiluOp | itc.ReluOp | itc.MishOp
_FINGERPRINT_SAMPLES = 4096


@dataclass(eq=False)
class Layer:
    """One module's weight, with every op that applies it, such as the steps of a recurrence."""

    name: str
    ops: list[itc.WeightedOp] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)

    @property
    def weight(self) -> Array:
        return np.asarray(itc.constant_value(self.ops[0].weight))

    @property
    def bias(self) -> Array | None:
        return itc.constant_value(self.ops[0].bias)

    @property
    def groups(self) -> int:
        op = self.ops[0]
        return op.groups.value.data if isinstance(op, itc.ConvOp) else 1

    @property
    def filters(self) -> Array:
        """The weight as `[groups, outputs of a group, input channels of a group, taps]`."""
        return self.as_filters(self.weight)

    def as_filters(self, rows: Array) -> Array:
        """Some of the weight's rows, or all of them if it has groups, in the form of `filters`."""
        shape = self.groups, len(rows) // self.groups, rows.shape[1], -1
        return rows.astype(F32, copy=False).reshape(shape)

    @property
    def is_padded(self) -> bool:
        return any(isinstance(op, itc.ConvOp) and op.padding is not None for op in self.ops)

    @property
    def limits(self) -> tuple[float, float]:
        """What a ReLU or a clamp keeps the input within."""
        lows, highs = zip(*(limits_of(_before_pooling(op.input)) for op in self.ops), strict=True)
        return min(lows), max(highs)

    @cached_property
    def modules(self) -> list[str]:
        """The paths of the PyTorch modules that were folded or merged into this layer."""
        return [origin.module for origin in origins(*self.ops)]

    @cached_property
    def fingerprint(self) -> str:
        """Tells whether numbers that were found for some weight belong to this one."""
        flat = self.weight.reshape(-1)
        sample = flat[:: flat.size // _FINGERPRINT_SAMPLES | 1].astype(F32)
        return f"{[*self.weight.shape]}:{itc.Weight('', sample).digest[:16]}"


def find_layers(module: ModuleOp) -> list[Layer]:
    """The layers in order. A name is the module's path, and does not depend on input shapes."""
    layers, namesakes = dict[Hashable, Layer](), Counter[str]()
    for block in function_blocks(module):
        followed = _followed_by_a_layer(block)
        for op in block.ops:
            if isinstance(op, itc.RecurrentOp):
                # Unrolled, its weights would be layers. Later ones are numbered as if they were.
                namesakes[next((o.module for o in origins(op)), "")] += 2 if op.projection else 1
            if not isinstance(op, itc.WeightedOp) or why_not_quantizable(op):
                continue
            path = _path(op)
            key = (path, *map(_identity, op.operands[1:]), op.properties.get("groups"))
            if key not in layers:
                namesakes[path] += 1
                layers[key] = Layer(path if namesakes[path] == 1 else f"{path}#{namesakes[path]}")
            layers[key].ops.append(op)
            layers[key].kinds.update(_kinds(op, is_last=op not in followed))
    return [layer for layer in layers.values() if _is_finite(layer.weight)]


def _is_finite(weight: Array) -> bool:
    if weight.dtype not in HALVES:
        return bool(np.isfinite(weight).all())
    # NumPy would widen every element, which takes far longer than looking at its bits.
    bits, infinity = (x.view(np.int16) for x in (weight, np.array(np.inf, weight.dtype)))
    return bool(bits.max() < infinity and bits.view(np.uint16).max() < 0x8000 + int(infinity))


def why_not_quantizable(op: itc.WeightedOp) -> str | None:
    if dtype_of(op.input) != F32:
        return f"its input is {dtype_of(op.input)}, and not float32"
    if any(itc.constant_value(operand) is None for operand in op.operands[1:]):
        return "its weights are not known at compile time"
    # Calibration needs a layer to run once on each sample, and on some rows.
    if not isinstance(op.parent_op(), FuncOp):
        return "it is in a branch or a loop"
    if depends_on_data(*shape_of(op.input)):
        return "the shape of its input depends on the data"
    return None if all(map(size_of, op.operands)) else "an operand is empty"


def _identity(constant: SSAValue) -> Hashable:
    """Equal for one weight in several functions."""
    assert isinstance(constant, OpResult)
    return tuple(constant.op.properties.values())


def _path(op: itc.WeightedOp) -> str:
    path = next((origin.module for origin in origins(op)), "")
    stem = (parameter_name(op.weight) or "").partition(":")[0].removesuffix(".weight")
    return path or stem or op.name.removeprefix("itc.")


def _followed_by_a_layer(block: Block) -> set[Operation]:
    followed = set[Operation]()
    for op in reversed(block.ops):
        if op in followed or isinstance(op, itc.WeightedOp):
            followed.update(value.op for value in itc.inputs_of(op) if isinstance(value, OpResult))
    return followed


def _kinds(op: itc.WeightedOp, is_last: bool) -> Iterator[str]:
    if isinstance(op, itc.ConvOp):
        yield "conv"
        if op.groups.value.data > 1 and shape_of(op.weight)[1] == 1:
            yield "depthwise"
        return
    yield "linear"
    source = _before_rescaling(op.input)
    # A language model picks the rows that need logits after its last norm.
    picked = made_by(source, itc.GatherOp)
    rows = _before_rescaling(picked.input) if picked else source
    if is_last and isinstance(rows.owner, itc.RowNormOp | itc.L2NormOp):
        yield "head"
    if _is_activated(source) and any(isinstance(user, itc.AddOp) for user in readers(op.result)):
        yield "down_projection"


def _is_activated(value: SSAValue) -> bool:
    """Whether this is the middle of a feed-forward block, gated or plain."""
    factors = product.operands if (product := made_by(value, itc.MulOp)) else [value]
    return any(isinstance(_before_rescaling(factor).owner, _ACTIVATIONS) for factor in factors)


def _before_pooling(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ViewOp | itc.MaxPoolOp):
        value = value.owner.input
    return value


def _before_rescaling(value: SSAValue) -> SSAValue:
    """Look past views, casts, gains and biases."""
    while isinstance(op := value.owner, ViewOp | itc.CastOp | itc.MulOp | itc.AddOp):
        computed = [operand for operand in op.operands if itc.constant_value(operand) is None]
        if len(computed) != 1:
            break
        value = computed[0]
    return value
