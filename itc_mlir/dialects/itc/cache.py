"""Ops on a language model's KV cache, whose shape is `[batch, heads, length, features]`.

Positions are `i64` values that are known only at run time, and one outside the cache is an error.
"""

from xdsl.dialects.builtin import I64, Float64Type, FloatAttr, IntegerAttr, TensorType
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
    common_dtype,
    require,
    require_dtype,
    require_shape,
    with_extent,
)
from itc_mlir.dialects.itc.contraction import attention_shape, attention_type
from itc_mlir.dialects.itc.syntax import Real
from itc_mlir.dialects.types import HALVES, dtype_of, shape_of, tensor_type


@irdl_op_definition
class UpdateCacheOp(ItcOp):
    """Return the `[batch, heads, length, features]` cache with `rows` written at `position`.

    A scalar `position` is where the first row goes, and a vector has a place for each row. A
    half-precision cache also takes `f32` rows, and rounds them.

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
        together = 1 if shape_of(self.position) else shape_of(self.rows)[2]
        return shape_of(self.cache)[2] - together + 1

    def shape_rule(self) -> TensorType:
        shape, rows = shape_of(self.cache), shape_of(self.rows)
        require(len(shape) == len(rows) == 4, "the cache and the rows need rank 4")
        require_shape(self.rows, with_extent(shape, 2, rows[2]), "rows")
        if shape_of(self.position):
            require_dtype(self.position, [types.I64], "position")
            require_shape(self.position, rows[2:3], "position")
        else:
            _require_position(self.position, rows[2], shape[2])
        is_rounded = dtype_of(self.cache) in HALVES and dtype_of(self.rows) == types.F32
        return tensor_type(
            shape, dtype_of(self.cache) if is_rounded else common_dtype(self.cache, self.rows)
        )


@irdl_op_definition
class CachedAttentionOp(ItcOp):
    """Causal `itc.attention` over a KV cache: query `i` attends to keys `0..position + i`.

    Later rows of the cache are never read. With `window W`, a query attends to only the last `W` of
    its keys. With `softcap C`, a scaled score `s` becomes `C * tanh(s / C)`. Stored modules
    may hold this op, but only `itc.paged_attention` has tuned kernels.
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


@irdl_op_definition
class PagedAttentionOp(ItcOp):
    """Attention for `[1, heads, tokens, features]` queries that belong to different sequences.

    Each row of `table` lists the positions in the cache of one sequence's keys. Each token's row
    of `spans` is `[sequence, first, stop]`, and it attends to `table[sequence, first:stop]`, which
    must not be empty. `bias` is added to the scores, and has an entry for each head, token and
    column of the table. With `softcap C`, a scaled score `s` becomes `C * tanh(s / C)`. The cache
    may be in half precision.
    """

    name = "itc.paged_attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    table = operand_def(TensorType)
    spans = operand_def(TensorType)
    bias = opt_operand_def(TensorType)
    result = result_def(TensorType)
    scale = prop_def(FloatAttr[Float64Type])
    softcap = opt_prop_def(FloatAttr[Float64Type])
    custom_directives = (Real,)
    assembly_format = (
        "$query `,` $key `,` $value `at` $table `,` $spans (`bias` $bias^)? "
        "`scale` custom<Real>($scale) (`softcap` custom<Real>($softcap)^)? " + TYPES
    )

    def __init__(
        self,
        query: SSAValue,
        key: SSAValue,
        value: SSAValue,
        table: SSAValue,
        spans: SSAValue,
        bias: SSAValue | None = None,
        *,
        scale: float,
        softcap: float | None = None,
    ) -> None:
        cap = None if softcap is None else float(softcap)
        self._build([query, key, value, table, spans, bias], scale=float(scale), softcap=cap)

    def shape_rule(self) -> TensorType:
        shape, table = attention_shape(self.query, self.key, self.value), shape_of(self.table)
        require(shape[0] == 1 and len(table) == 2, "it takes a batch of 1, and a table of rank 2")
        require(0 not in (*table, shape_of(self.key)[2]), "the cache must not be empty")
        require_shape(self.spans, (shape[2], 3), "spans")
        require_shape(self.bias, (*shape[1:3], table[1]), "bias")
        require_dtype(self.key, (types.F32, *HALVES), "key")
        require(common_dtype(self.table, self.spans) == types.I64, "positions must be int64")
        require(self.softcap is None or self.softcap.value.data > 0, "the cap must be positive")
        common_dtype(self.key, self.value)
        common_dtype(self.query, self.bias)
        return tensor_type(shape, require_dtype(self.query, [types.F32], "query"))


def _require_position(position: SSAValue, rows: int, length: int) -> None:
    require_dtype(position, [types.I64], "position")
    require_shape(position, (), "position")
    require(0 < rows <= length, f"{rows} rows cannot stand in a cache of length {length}")
