"""Ops on a language model's KV cache, whose shape is `[batch, heads, length, features]`.

The cache is filled from the start. `position` is a scalar `i64` that is known only at run time. It
is an error if the new rows, starting at `position`, do not fit in the cache.
"""

from xdsl.dialects.builtin import I64, Float64Type, FloatAttr, IntegerAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from itc_mlir.dialects import types
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    require,
    require_dtype,
    require_shape,
    with_extent,
)
from itc_mlir.dialects.itc.contraction import attention_type
from itc_mlir.dialects.itc.syntax import Real
from itc_mlir.dialects.types import shape_of, tensor_type


@irdl_op_definition
class UpdateCacheOp(ItcOp):
    """Return the `[batch, heads, length, features]` cache with `rows` written at `position`.

    Native code updates the cache in place if nothing else reads the old value.
    """

    name = "itc.update_cache"
    cache = operand_def(TensorType)
    rows = operand_def(TensorType)
    position = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$cache `,` $rows `at` $position {TYPES}"

    def __init__(self, cache: SSAValue, rows: SSAValue, position: SSAValue) -> None:
        self._build([cache, rows, position])

    @property
    def positions(self) -> int:
        """How many positions are valid."""
        return shape_of(self.cache)[2] - shape_of(self.rows)[2] + 1

    def shape_rule(self) -> TensorType:
        shape, rows = shape_of(self.cache), shape_of(self.rows)
        require(len(shape) == len(rows) == 4, "the cache and the rows need rank 4")
        require_shape(self.rows, with_extent(shape, 2, rows[2]), "rows")
        _require_position(self.position, rows[2], shape[2])
        return tensor_type(shape, common_dtype(self.cache, self.rows))


@irdl_op_definition
class CachedAttentionOp(ItcOp):
    """Causal `itc.attention` over a KV cache: query `i` attends to keys `0..position + i`.

    Later rows of the cache are never read. With `window W`, a query attends to only the last `W` of
    its keys. With `softcap C`, a scaled score `s` becomes `C * tanh(s / C)`.
    """

    name = "itc.cached_attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    position = operand_def(TensorType)
    result = result_def(TensorType)
    scale = prop_def(FloatAttr[Float64Type])
    window = opt_prop_def(IntegerAttr[I64])
    softcap = opt_prop_def(FloatAttr[Float64Type])
    custom_directives = (Real,)
    assembly_format = (
        "$query `,` $key `,` $value `at` $position `scale` custom<Real>($scale) "
        "(`window` $window^)? (`softcap` custom<Real>($softcap)^)? " + TYPES
    )

    def __init__(
        self,
        query: SSAValue,
        key: SSAValue,
        value: SSAValue,
        position: SSAValue,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        cap = None if softcap is None else float(softcap)
        self._build([query, key, value, position], scale=float(scale), window=window, softcap=cap)

    @property
    def positions(self) -> int:
        """How many positions are valid."""
        return shape_of(self.key)[2] - shape_of(self.query)[2] + 1

    @property
    def reach(self) -> int:
        """The most keys that a query sees."""
        length = shape_of(self.key)[2]
        return length if self.window is None else min(self.window.value.data, length)

    def shape_rule(self) -> TensorType:
        type_ = attention_type(self.query, self.key, self.value)
        _require_position(self.position, shape_of(self.query)[2], shape_of(self.key)[2])
        require(self.reach > 0, "the window must be positive")
        require(self.softcap is None or self.softcap.value.data > 0, "the cap must be positive")
        return type_


def _require_position(position: SSAValue, rows: int, length: int) -> None:
    require_dtype(position, [types.I64], "position")
    require_shape(position, (), "position")
    require(0 < rows <= length, f"{rows} rows cannot stand in a cache of length {length}")
