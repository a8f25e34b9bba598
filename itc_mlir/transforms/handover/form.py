"""Rewrites a module into edge form, which has about one op for each ONNX node.

Other tools may put an encoding on any tensor of the ONNX graph, so each needs its own SSA value.
"""

from itertools import takewhile
from math import inf, prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.dims import BindSizeOp
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.origin import Origin, describe, origins
from itc_mlir.dialects.types import BOOL, FLOATS, I32, dtype_of, shape_of
from itc_mlir.ir import storage
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.sizes import is_fixed
from itc_mlir.transforms.constant_folding import fold_constant
from itc_mlir.transforms.driver import apply_rules, insert_before, remove_dead_ops
from itc_mlir.transforms.projections import separate_names
from itc_mlir.transforms.simplify import simplify_without_merging
from itc_mlir.transforms.values import (
    broadcast,
    made_by,
    parameter_name,
    readers,
    reshaped,
    with_operands,
)

_SIMPLIFIED = "itc.simplified"


def edge_form(module: ModuleOp) -> ModuleOp:
    """Return a copy of `@main` in edge form. A quantized module stays quantized."""
    if not isinstance(module, ModuleOp):
        raise InputError(
            f"expected a module, not {type(module).__name__}; itc.import_torch makes one"
        )
    storage.verify(module)
    copy = ModuleOp([main_function(module).clone()])
    _unfuse(main_function(copy))
    simplify_unless_quantized(copy)
    apply_rules(copy, [separate_projection])
    _untie_weights(copy)
    apply_rules(copy, [_expand_attention, _expand_rotary, _expand_silu, _on_rows, fold_constant])
    return copy


def simplify_unless_quantized(module: ModuleOp) -> None:
    """Quantization has simplified already, and a second time would fold away what it added."""
    for op in module.walk():
        if isinstance(op, itc.ScaledOp | itc.GroupedLinearOp) or _SIMPLIFIED in op.attributes:
            return
    simplify_without_merging(Context(), module)


def mark_simplified(function: Operation) -> None:
    function.attributes[_SIMPLIFIED] = UnitAttr()


def module_path(op: Operation) -> str:
    return next((origin.module for origin in origins(op)), "")


def scalar(number: float, like: SSAValue) -> SSAValue:
    return itc.ConstantOp(np.array(number, dtype_of(like))).result


def _unfuse(main: FuncOp) -> None:
    *ops, _ = main.body.ops
    for op in ops:
        if isinstance(op, scf.IfOp | scf.WhileOp | BindSizeOp):
            cause = "a branch, a loop or a size that depends on the data"
            raise UnsupportedError(f"{describe(op)}: ONNX and encodings files cannot hold {cause}")
        if not isinstance(op, itc.ItcOp):
            raise InputError(f"this needs a module of the itc stage, but it has {describe(op)}")
        if isinstance(op, itc.FusedOp):
            members = [op.body.block.detach_op(member) for member in op.members]
            main.body.block.insert_ops_before(members, op)
            op.result.replace_all_uses_with(members[-1].results[0])
            main.body.block.erase_op(op)


def separate_projection(op: itc.SliceOp) -> SSAValue | None:
    """Undo `merge-projections`, so that each weight has its name from `state_dict()` again."""
    if (linear := made_by(op.input, itc.LinearOp)) is None:
        return None
    restored = made_by(linear.weight, itc.DequantizeOp)
    joined = parameter_name(restored.input if restored else linear.weight) or ""
    if "+" not in joined or shape_of(op.result)[:-1] != shape_of(op.input)[:-1] or op.step:
        return None
    constants = [*(restored.operands if restored else [linear.weight]), *linear.operands[2:]]
    slices = [reader for reader in readers(op.input) if isinstance(reader, itc.SliceOp)]
    starts = sorted({other.start.get_values()[-1] for other in slices})
    names = separate_names(joined, [origin.module for origin in origins(linear)])
    if any(itc.constant_value(one) is None for one in constants) or len(starts) > len(names):
        return None
    start, stem = op.start.get_values()[-1], module_path(op)
    if stem not in names:
        # The slices go in order, and each is gone once it has been rewritten.
        stem = names[starts.index(start) - len(starts)]
    rows = slice(start, start + shape_of(op.result)[-1])

    def part(value: SSAValue, role: str) -> SSAValue:
        array = np.asarray(itc.constant_value(value))
        if role in ("weight", "bias") or (array.ndim == 2 and len(array) > 1):
            return itc.ParameterOp(f"{stem}.{role}", array[rows]).result
        return value

    if restored:
        roles = ("weight", "weight_scale", "weight_zero_point")
        weight = with_operands(restored, [*map(part, restored.operands, roles)])
    else:
        weight = part(linear.weight, "weight")
    separate = itc.LinearOp(linear.input, weight, linear.bias and part(linear.bias, "bias"))
    separate.location = op.location
    return separate.result


def _untie_weights(module: ModuleOp) -> None:
    """An embedding and the head that shares its table are quantized apart, under two names."""
    for op in list(main_function(module).body.ops):
        if not isinstance(op, itc.GatherOp) or not (table := made_by(op.input, itc.ParameterOp)):
            continue
        uses = list(table.result.uses)
        if any(isinstance(use.operation, itc.WeightedOp) for use in uses):
            for reader, index in [(use.operation, use.index) for use in uses]:
                if isinstance(reader, itc.WeightedOp | itc.GatherOp) and module_path(reader):
                    own = itc.ParameterOp(f"{module_path(reader)}.weight", table.array)
                    insert_before(reader, own.result)
                    reader.operands[index] = own.result
    remove_dead_ops(module)


def _on_rows(op: itc.LinearOp) -> SSAValue | None:
    """Flatten a linear's input to 2D for Gemm, which unlike MatMul keeps the weight's layout."""
    *leading, features = shape_of(op.input)
    if len(leading) == 1 or dtype_of(op.input) not in FLOATS:
        return None
    rows = reshaped(op.input, (prod(leading), features))
    return reshaped(with_operands(op, [rows, *op.operands[1:]]), shape_of(op.result))


def _expand_silu(op: itc.SiluOp) -> SSAValue:
    return itc.MulOp(op.input, itc.SigmoidOp(op.input).result).result


def _expand_rotary(op: itc.RotaryOp) -> SSAValue:
    shape, last = shape_of(op.input), len(shape_of(op.input)) - 1
    half = with_extent(shape, last, shape[-1] // 2)
    first, second = (
        itc.SliceOp(op.input, (*[0] * last, start), half).result for start in (0, half[-1])
    )
    turned = itc.ConcatOp([itc.NegOp(second).result, first], last).result
    return itc.AddOp(itc.MulOp(op.input, op.cos).result, itc.MulOp(turned, op.sin).result).result


def _expand_attention(op: itc.AttentionOp) -> SSAValue:
    if len(paths := {origin.module for origin in origins(op)}) > 1:
        levels = map(set, zip(*(path.split(".") for path in paths), strict=False))
        shared = [names.pop() for names in takewhile(lambda names: len(names) == 1, levels)]
        op.location = Origin(".".join(shared)).location()
    heads = shape_of(op.query)[1]
    keys = itc.TransposeOp(_for_each_head(op.key, heads), (0, 1, 3, 2)).result
    scores = itc.MatmulOp(op.query, keys).result
    if op.scale.value.data != 1:
        scores = itc.MulOp(scores, scalar(op.scale.value.data, scores)).result
    if mask := _additive_mask(op):
        scores = itc.AddOp(scores, mask).result
    weights = itc.SoftmaxOp(scores, 3).result
    if mask and op.nan_if_blind is None and _can_be_blind(op):
        peak = itc.ReduceOp("max", mask, [len(shape_of(mask)) - 1]).result
        blind = itc.CompareOp("eq", peak, scalar(-inf, peak)).result
        weights = itc.WhereOp(blind, scalar(0, weights), weights).result
    return itc.MatmulOp(weights, _for_each_head(op.value, heads)).result


def _for_each_head(value: SSAValue, heads: int) -> SSAValue:
    batch, shared, *rest = shape_of(value)
    if shared == heads:
        return value
    grouped = reshaped(value, (batch, shared, 1, *rest))
    repeated = broadcast(grouped, (batch, shared, heads // shared, *rest))
    return reshaped(repeated, (batch, heads, *rest))


def _additive_mask(op: itc.AttentionOp) -> SSAValue | None:
    mask = op.mask and reshaped(op.mask, shape_of(op.mask) or (1,))
    if mask and dtype_of(mask) == BOOL:
        mask = itc.WhereOp(mask, scalar(0, op.query), scalar(-inf, op.query)).result
    if op.causal is None:
        return mask
    queries, keys = (shape_of(value)[2] for value in (op.query, op.key))
    if is_fixed(queries, keys):
        rows, columns = (itc.constant_op(np.arange(n, dtype=I32)).result for n in (queries, keys))
    else:
        rows, columns = (itc.ArangeOp((n,)).result for n in (queries, keys))
    visible = itc.CompareOp("ge", reshaped(rows, (queries, 1)), columns).result
    return itc.WhereOp(visible, mask or scalar(0, op.query), scalar(-inf, op.query)).result


def _can_be_blind(op: itc.AttentionOp) -> bool:
    """Whether some query may see no key."""
    if (mask := itc.constant_value(op.mask)) is None:
        return op.mask is not None
    visible = np.atleast_1d(mask if mask.dtype == BOOL else mask != -inf)
    return not (visible[..., 0] if op.causal else visible.any(-1)).all()
