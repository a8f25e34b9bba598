"""ONNX Runtime's family of attention ops. Each ends in `itc.attention`."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import Any

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph import products
from itc_mlir.importers.graph.control import counted, require
from itc_mlir.importers.graph.indexing import checked, scatter_rows
from itc_mlir.importers.graph.norms import as_rows
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.importers.onnx.converters.runtime_products import dequantized_product
from itc_mlir.importers.onnx.registry import MICROSOFT, Node, converts
from itc_mlir.importers.onnx.shapes import sizes_in, with_shape
from itc_mlir.support.sizes import Dim, greatest

_HIDDEN = -10_000.0


def _heads(x: Value, count: int) -> Value:
    """From `[batch, length, features]` to `[batch, heads, length, features of a head]`."""
    return x.reshape([*x.shape[:2], count, x.shape[2] // count]).move_axis(2, 1)


def _split(x: Value, widths: Sequence[int]) -> list[Value]:
    x = with_shape(x, (*x.shape[:-1], sum(widths)))
    return [x.narrow(-1, at, n) for at, n in zip(accumulate([0, *widths]), widths, strict=False)]


def _after(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    return concat([with_shape(past, with_extent(new.shape, 2, past.shape[2])), new], 2)


def _key_mask(mask: Value | None, key: Value, hidden: float) -> Value | None:
    """What to add to the scores. The mask holds flags, or each row's end and then its start."""
    if mask is None:
        return None
    batch, _, length, _ = key.shape
    if mask.rank == 1:
        ends, at = mask.cast(I64).along(0, 4), key.builder.arange(length)
        if mask.shape[0] == 2 * batch:
            seen = (at < ends.narrow(0, 0, batch)) & (at >= ends.narrow(0, batch, batch))
        else:
            seen = at < with_shape(ends, (batch, 1, 1, 1))
    else:
        refuse_if(mask.rank > 3, "its mask has four axes")
        last = 1 if mask.shape[-1] == 1 else length
        mask = with_shape(mask, (batch, *mask.shape[1:-1], last))
        seen = (mask > 0).reshape([batch, 1, mask.shape[1] if mask.rank == 3 else 1, last])
    return key.like(0).where(seen, hidden)


def _attended(
    query: Value,
    key: Value,
    value: Value,
    added: Sequence[Value | None],
    is_causal: int,
    scale: float,
    past: Dim = 0,
) -> Value:
    """A causal query counts from the end of the past. In ONNX Runtime the last sees every key."""
    key = with_shape(key, (query.shape[0], *key.shape[1:3], query.shape[3]))
    value = with_shape(value, (*key.shape[:3], value.shape[3]))
    scores, mask = (*query.shape[:3], key.shape[2]), None
    for term in filter(None, added):
        term = with_shape(
            term,
            tuple(
                1 if n == 1 else m for n, m in zip(term.shape, scores[-term.rank :], strict=True)
            ),
        )
        mask = mask + term if mask else term
    if is_causal and (past != 0 or key.shape[2] != query.shape[2]):
        own = query.positions(2)
        is_past = key.builder.arange(key.shape[2]) <= own + past
        if key.shape[2] != past + query.shape[2]:
            is_past |= own.eq(query.shape[2] - 1)
        mask, is_causal = mask.where(is_past, -inf) if mask else is_past, False
    scale = scale or query.shape[3] ** -0.5
    y = query.apply(itc.AttentionOp, key, value, mask, scale=scale, causal=bool(is_causal))
    return as_rows(y.move_axis(1, 2), 2)


def _self_attention(
    node: Node,
    parts: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    heads: int,
    is_causal: int,
    scale: float,
    hidden: float,
) -> list[Value]:
    """`past` holds the keys and the values along its first axis, and so does the second result."""
    query, *new = (_heads(x, heads) for x in parts)
    pasts = [past and past.narrow(0, n, 1).reshape(past.shape[1:]) for n in (0, 1)]
    key, value = map(_after, pasts, new)
    added = [_key_mask(mask, key, hidden), bias]
    y = _attended(query, key, value, added, is_causal, scale, past.shape[3] if past else 0)
    return [y, *([concat([key.with_rank(5), value.with_rank(5)], 0)] if node.wants(1) else [])]


@converts("Attention", MICROSOFT)
def attention(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _HIDDEN,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    refuse_if(do_rotary or past_present_share_buffer, "it rotates, or shares its past's buffer")
    x = with_shape(x, (*x.shape[:2], weight.shape[0]))
    projected = products.linear(x, weight.transpose([1, 0]), bias)
    parts = _split(projected, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    options = num_heads, unidirectional, scale, mask_filter_value
    return _self_attention(node, parts, mask, past, score_bias, *options)


@converts("QAttention", MICROSOFT)
def quantized_attention(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    input_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _HIDDEN,
) -> list[Value]:
    operands = input_scale, weight_scale, input_zero, weight_zero, bias
    parts = _split(dequantized_product(node, x, weight, *operands), [weight.shape[1] // 3] * 3)
    options = num_heads, unidirectional, scale, mask_filter_value
    return _self_attention(node, parts, mask, past, None, *options)


@converts("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    node: Node,
    query: Value,
    key: Any = None,
    value: Any = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _HIDDEN,
) -> list[Value]:
    parts = [one for x in (query, key, value) if x for one in _unpacked(x)]
    refuse_if(len(parts) != 3, "it lacks its keys or its values")
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    biases = _split(bias, widths) if bias else [None] * 3
    # Keys that come with their heads apart were projected earlier, with their bias.
    query, key, value = (
        x if x.rank == 4 else _heads(x + own if own else x, num_heads)
        for x, own in zip(parts, biases, strict=True)
    )
    key, value = _after(past_key, key), _after(past_value, value)
    added = [_key_mask(mask, key, mask_filter_value), score_bias]
    past = past_key.shape[2] if past_key else 0
    return [_attended(query, key, value, added, unidirectional, scale, past), key, value]


def _unpacked(x: Value) -> list[Value]:
    """Five axes are the batch, the length, the heads, two or three tensors, and the features."""
    return [as_rows(x.narrow(3, n, 1), 3) for n in range(x.shape[3])] if x.rank == 5 else [x]


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: int) -> Value:
    """`x` has its heads apart, and `positions` is `[batch, length]`. Later features stay."""
    half, rows = cos.shape[1], checked(positions, cos.shape[0])
    rows = rows.reshape([rows.shape[0], 1, rows.shape[1]])
    cos, sin, part = cos.gather(rows, 0), sin.gather(rows, 0), x.narrow(3, 0, 2 * half)
    if is_interleaved:
        even, odd = (part.narrow(3, n, half, 2) for n in (0, 1))
        turned = (
            y.reshape([*y.shape, 1]) for y in (even * cos - odd * sin, odd * cos + even * sin)
        )
        part = as_rows(concat([*turned], 4), 2)
    else:
        part = part.apply(itc.RotaryOp, concat([cos, cos], 3), concat([sin, sin], 3))
    return concat([part, x.narrow(3, 2 * half, x.shape[3] - 2 * half)], 3)


@converts("RotaryEmbedding", MICROSOFT)
def rotary_embedding(
    node: Node,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    refuse_if(scale != 1 or is_packed_batching, "it has a scale, or packs its batch")
    split = x if x.rank == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    batch, _, length, _ = split.shape
    if positions.rank < 2:
        positions = (with_shape(positions.flatten(), (1,)) + node.builder.arange(length)).with_rank(
            2
        )
    else:
        positions = with_shape(positions, (1 if positions.shape[0] == 1 else batch, length))
    cos, sin = (y.narrow(1, 0, rotary_embedding_dim // 2 or y.shape[1]) for y in (cos, sin))
    y = _rotated(split, positions, cos, sin, interleaved)
    return y if x.rank == 4 else as_rows(y.move_axis(1, 2), 2)


@converts("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    node: Node,
    query: Value,
    key: Any,
    value: Any,
    past_key: Value | None,
    past_value: Value | None,
    lasts: Value,
    total: Value,
    cos: Any = None,
    sin: Any = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
) -> list[Value]:
    """`lasts` holds each sequence's last position, and `total` the length of the longest."""
    refuse_if(
        softcap or smooth_softmax > 0 or not causal,
        "it caps or smooths its scores, or is not causal",
    )
    counts, builder = (num_heads, kv_num_heads, kv_num_heads), node.builder
    parts = (
        [query, key, value]
        if key
        else _split(query, [query.shape[2] // sum(counts) * n for n in counts])
    )
    batch, length = query.shape[:2]
    query, key, value = (
        _heads(with_shape(x, (batch, length, x.shape[2])), n)
        for x, n in zip(parts, counts, strict=True)
    )
    # A first prompt starts at 0 however much of it is padding.
    lasts, first = (
        with_shape(lasts.cast(I64).flatten(), (batch,)).along(0, 2),
        total.reshape(()).eq(length),
    )
    starts = lasts.like(0).where(first, lasts + 1 - length)
    places = starts + builder.arange(length)
    if do_rotary:
        turns = places
        if positions:  # Of a first prompt's positions, ONNX Runtime reads only the very first.
            given = with_shape(positions, (batch, length))
            turns = (given.flatten().narrow(0, 0, 1) + places).where(first, given)
        query, key = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (query, key))
    held = past_key.shape[2] if past_key else 0
    (size,) = sizes_in(total) or [counted(total.reshape(()) - length, held) + length]
    size = greatest(size, held)
    fits = (starts >= 0) & (starts <= held) & (starts + length <= size)
    require(fits.reduce("min", [0]), "a sequence's length does not fit its past")
    key, value = (_written(*pair, places, size) for pair in ((past_key, key), (past_value, value)))
    at, own = builder.arange(size), places.reshape([batch, 1, length, 1])
    latest = own.minimum(lasts.along(0, 4))  # No row sees padding.
    seen = at <= latest
    if local_window_size > 0:
        # ONNX Runtime's kernel that gives a cache lets the window slide on through the padding.
        seen &= at > (own if node.wants(1) else latest) - local_window_size
    if score_bias:
        seen = score_bias.pad(3, 0, size - score_bias.shape[3]).where(seen, -inf)
    return [_attended(query, key, value, [seen], False, scale), key, value]


def _written(past: Value | None, new: Value, places: Value, size: int) -> Value:
    """A cache of that size: the past before each sequence's new rows, and zeros after them."""
    batch, heads, length, features = new.shape
    whole = _after(past, new)
    whole = whole.pad(2, 0, greatest(size - whole.shape[2], 0)).narrow(2, 0, size)
    starts = places.narrow(1, 0, 1).reshape([batch, 1, 1, 1])
    kept = whole.where(whole.positions(2) < starts, 0).reshape([batch * heads * size, features])
    planes = new.builder.arange(batch * heads).reshape([batch, heads, 1]) * size
    rows = planes + places.reshape([batch, 1, length])
    return scatter_rows(kept, rows, new.reshape([rows.size, features]), None).reshape(whole.shape)
