"""Convolution, matrix products and attention."""

from abc import ABC

from xdsl.dialects.builtin import (
    I64,
    DenseArrayBase,
    Float64Type,
    FloatAttr,
    IntegerAttr,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)

from itc_mlir.dialects import types
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    broadcast_shape,
    common_dtype,
    require,
    require_broadcast,
    require_dtype,
    require_shape,
)
from itc_mlir.dialects.itc.elementwise import NUMBERS, REALS
from itc_mlir.dialects.itc.syntax import Real
from itc_mlir.dialects.itc.window import Window, unless_all
from itc_mlir.dialects.types import DType, Shape, integer_range, shape_of, tensor_type

_ACCUMULATORS = {types.U8: types.I32, types.U16: types.I64}


class WeightedOp(ItcOp, ABC):
    """The weight's first axis is the output channel.

    With a `ui8` or `ui16` input and an `i8` or `i4` weight, the result is the exact sum of
    `(input - zero_point) * weight`, in an `i32` or `i64` accumulator. The scales and the bias are
    then applied by separate float ops. With a `bf16` input and weight, the sums, the bias and the
    result are `f32`.
    """

    input = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = opt_operand_def(TensorType)
    result = result_def(TensorType)
    zero_point = prop_def(IntegerAttr[I64], default_value=IntegerAttr(0, i64))

    def _result_dtype(self) -> DType:
        dtype = require_dtype(self.input, [*REALS, types.BF16, *_ACCUMULATORS])
        require_shape(self.bias, shape_of(self.weight)[:1], "bias")
        if dtype not in _ACCUMULATORS:
            require(self.zero_point.value.data == 0, "only an integer input has a zero point")
        if dtype == types.BF16:
            common_dtype(self.input, self.weight)
            return require_dtype(self.bias, [types.F32], "bias") if self.bias else types.F32
        if dtype in REALS:
            is_half = isinstance(self, LinearOp) and types.dtype_of(self.weight) in types.HALVES
            widens = is_half and dtype == types.F32
            return common_dtype(self.input, None if widens else self.weight, self.bias)
        require_dtype(self.weight, [types.I8, types.I4], "weight")
        require(self.bias is None, "an integer product takes no bias: add it after scaling")
        low, high = integer_range(dtype)
        require(low <= self.zero_point.value.data <= high, f"the zero point must fit in {dtype}")
        return _ACCUMULATORS[dtype]


@irdl_op_definition
class ConvOp(WeightedOp):
    """Convolve `[batch, channels, *space]` with `[out_channels, channels / groups, *window]`.

    There are one to three spatial axes. `padding` lists the padding before each axis, then the
    padding after each axis. Padded elements represent 0.0, so an integer input is padded with its
    zero point.
    """

    name = "itc.conv"
    stride = opt_prop_def(DenseArrayBase[I64])
    padding = opt_prop_def(DenseArrayBase[I64])
    dilation = opt_prop_def(DenseArrayBase[I64])
    groups = prop_def(IntegerAttr[I64], default_value=IntegerAttr(1, i64))
    assembly_format = (
        "$input `,` $weight (`,` $bias^)? (`stride` $stride^)? (`padding` $padding^)? "
        "(`dilation` $dilation^)? (`groups` $groups^)? (`zero_point` $zero_point^)? " + TYPES
    )

    def __init__(
        self,
        input: SSAValue,
        weight: SSAValue,
        bias: SSAValue | None = None,
        *,
        stride: Shape | None = None,
        padding: Shape | None = None,
        dilation: Shape | None = None,
        groups: int = 1,
        zero_point: int = 0,
    ) -> None:
        self._build(
            [input, weight, bias],
            stride=unless_all(stride, 1),
            padding=unless_all(padding, 0),
            dilation=unless_all(dilation, 1),
            groups=groups,
            zero_point=zero_point,
        )

    @property
    def window(self) -> Window:
        size = shape_of(self.weight)[2:]
        return Window.from_properties(size, self.stride, self.padding, self.dilation)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of the result comes from the same pixel of the input alone."""
        window = self.window
        return {*window.size, *window.stride} == {1} and not any(
            window.pad_before + window.pad_after
        )

    def shape_rule(self) -> TensorType:
        shape, filters, groups = shape_of(self.input), shape_of(self.weight), self.groups.value.data
        require(3 <= len(shape) == len(filters) <= 5, "input and weight need one rank, from 3 to 5")
        require(groups > 0 and filters[0] % groups == 0, f"{groups} groups do not fit the weight")
        require(
            shape[1] == filters[1] * groups,
            f"the input has {shape[1]} channels, but the weight takes {filters[1] * groups}",
        )
        space = self.window.output_size(shape[2:])
        return tensor_type((shape[0], filters[0], *space), self._result_dtype())


@irdl_op_definition
class LinearOp(WeightedOp):
    """Multiply `[..., features]` by the transpose of `[out_features, features]`.

    With an `f32` input, the weight may be in half precision. It is widened as it is read.
    """

    name = "itc.linear"
    assembly_format = f"$input `,` $weight (`,` $bias^)? (`zero_point` $zero_point^)? {TYPES}"

    def __init__(
        self, input: SSAValue, weight: SSAValue, bias: SSAValue | None = None, zero_point: int = 0
    ) -> None:
        self._build([input, weight, bias], zero_point=zero_point)

    def shape_rule(self) -> TensorType:
        shape, matrix = shape_of(self.input), shape_of(self.weight)
        require(shape and len(matrix) == 2, "the input needs an axis, and the weight two")
        require(
            shape[-1] == matrix[1],
            f"the input has {shape[-1]} features, but the weight takes {matrix[1]}",
        )
        return tensor_type((*shape[:-1], matrix[0]), self._result_dtype())


@irdl_op_definition
class MatmulOp(ItcOp):
    """Multiply `[..., M, K]` by `[..., K, N]`. The leading axes broadcast."""

    name = "itc.matmul"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$lhs `,` $rhs {TYPES}"

    def __init__(self, lhs: SSAValue, rhs: SSAValue) -> None:
        self._build([lhs, rhs])

    def shape_rule(self) -> TensorType:
        left, right = [*shape_of(self.lhs)], [*shape_of(self.rhs)]
        require(min(len(left), len(right)) >= 2, "both operands need at least two axes")
        require(left[-1] == right[-2], f"the inner extents {left[-1]} and {right[-2]} differ")
        require_dtype(self.lhs, NUMBERS)
        batch = broadcast_shape(tuple(left[:-2]), tuple(right[:-2]))
        return tensor_type((*batch, left[-2], right[-1]), common_dtype(self.lhs, self.rhs))


@irdl_op_definition
class AttentionOp(ItcOp):
    """`softmax(query @ key^T * scale + mask) @ value` on `[batch, heads, length, features]`.

    If there are fewer key heads than query heads, consecutive query heads share one (grouped-query
    attention). The mask broadcasts to the scores. A float mask is added, and in a boolean mask,
    false hides a key. With `causal`, query `i` attends to keys `0..i`. A query whose keys are all
    masked gives zeros. With `nan_if_blind` it gives NaN, as a plain softmax does.
    """

    name = "itc.attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    mask = opt_operand_def(TensorType)
    result = result_def(TensorType)
    scale = prop_def(FloatAttr[Float64Type])
    causal = opt_prop_def(UnitAttr)
    nan_if_blind = opt_prop_def(UnitAttr)
    custom_directives = (Real,)
    assembly_format = (
        "$query `,` $key `,` $value (`,` $mask^)? `scale` custom<Real>($scale) "
        "(`causal` $causal^)? (`nan_if_blind` $nan_if_blind^)? " + TYPES
    )

    def __init__(
        self,
        query: SSAValue,
        key: SSAValue,
        value: SSAValue,
        mask: SSAValue | None = None,
        *,
        scale: float,
        causal: bool = False,
        nan_if_blind: bool = False,
    ) -> None:
        operands = [query, key, value, mask]
        self._build(operands, scale=float(scale), causal=causal, nan_if_blind=nan_if_blind)

    def shape_rule(self) -> TensorType:
        type_ = attention_type(self.query, self.key, self.value)
        if self.mask is not None:
            require_dtype(self.mask, [types.BOOL, types.dtype_of(type_)], "mask")
            require_broadcast(self.mask, (*shape_of(type_)[:3], shape_of(self.key)[2]), "mask")
        return type_


@irdl_op_definition
class PackedAttentionOp(ItcOp):
    """`itc.attention` within each of the sequences that lie end to end in a batch of 1.

    `ends` gives the position after each sequence. None may be empty, and the last ends with the
    batch. The mask is that of the padded batch, so its last axis bounds a sequence's length, and
    it broadcasts to `[sequences, heads, bound, bound]`.
    """

    name = "itc.packed_attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    mask = operand_def(TensorType)
    ends = operand_def(TensorType)
    result = result_def(TensorType)
    scale = prop_def(FloatAttr[Float64Type])
    causal = opt_prop_def(UnitAttr)
    nan_if_blind = opt_prop_def(UnitAttr)
    custom_directives = (Real,)
    assembly_format = (
        "$query `,` $key `,` $value `,` $mask `ends` $ends `scale` custom<Real>($scale) "
        "(`causal` $causal^)? (`nan_if_blind` $nan_if_blind^)? " + TYPES
    )

    def __init__(
        self,
        query: SSAValue,
        key: SSAValue,
        value: SSAValue,
        mask: SSAValue,
        ends: SSAValue,
        *,
        scale: float,
        causal: bool = False,
        nan_if_blind: bool = False,
    ) -> None:
        operands = [query, key, value, mask, ends]
        self._build(operands, scale=float(scale), causal=causal, nan_if_blind=nan_if_blind)

    @property
    def padded_scores(self) -> Shape:
        bound = shape_of(self.mask)[3]
        return *shape_of(self.ends), shape_of(self.query)[1], bound, bound

    def shape_rule(self) -> TensorType:
        type_ = attention_type(self.query, self.key, self.value)
        batch, _, tokens, _ = shape_of(type_)
        require((batch, tokens) == (1, shape_of(self.key)[2]), "it takes one flat batch of tokens")
        ranks = len(shape_of(self.mask)), len(shape_of(self.ends))
        require(ranks == (4, 1), "the mask needs rank 4, and the ends rank 1")
        require(0 not in self.padded_scores, "there must be room for a sequence")
        require_dtype(self.ends, [types.I64], "ends")
        require_dtype(self.mask, [types.BOOL, types.dtype_of(type_)], "mask")
        require_broadcast(self.mask, self.padded_scores, "mask")
        return type_


def attention_type(query: SSAValue, key: SSAValue, value: SSAValue) -> TensorType:
    shape = attention_shape(query, key, value)
    require_dtype(query, REALS, "query")
    return tensor_type(shape, common_dtype(query, key, value))


def attention_shape(query: SSAValue, key: SSAValue, value: SSAValue) -> Shape:
    shapes = [shape_of(operand) for operand in (query, key, value)]
    require(all(len(shape) == 4 for shape in shapes), "query, key and value need rank 4")
    (batch, heads, queries, features), (_, key_heads, keys, _), (*_, value_features) = shapes
    require(key_heads and heads % key_heads == 0, "the key heads must divide the query heads")
    require_shape(key, (batch, key_heads, keys, features), "key")
    require_shape(value, (batch, key_heads, keys, value_features), "value")
    return batch, heads, queries, value_features


@irdl_op_definition
class RotaryOp(ItcOp):
    """Rotary embedding: `x * cos + concat(-second_half, first_half) * sin` along the last axis."""

    name = "itc.rotary"
    input = operand_def(TensorType)
    cos = operand_def(TensorType)
    sin = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input `,` $cos `,` $sin {TYPES}"

    def __init__(self, input: SSAValue, cos: SSAValue, sin: SSAValue) -> None:
        self._build([input, cos, sin])

    def shape_rule(self) -> TensorType:
        shape = shape_of(self.input)
        require(shape and shape[-1] % 2 == 0, "the last axis must have an even extent")
        require_dtype(self.input, REALS)
        require_broadcast(self.cos, shape, "cosine")
        require_broadcast(self.sin, shape, "sine")
        return tensor_type(shape, common_dtype(*self.operands))
