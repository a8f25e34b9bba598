"""Walks `@main` in order, and has the kernels for each op planned by the module that serves it."""

from collections.abc import Callable, Set
from functools import partial

from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Block, Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.tiling import TILING, tiling_of
from itc_mlir.dialects.module import (
    input_types,
    main_function,
    output_types,
    updated_arguments,
)
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.varying import axes_of, branch_conditions, data_conditions
from itc_mlir.lowering.kernels import row_norms
from itc_mlir.lowering.kernels.attention import blocks, cache, paged, rotary, token
from itc_mlir.lowering.kernels.builder import Buffer, View
from itc_mlir.lowering.kernels.chains import chain_from, lower_chain
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.control_flow import ControlFlow, ControlOp
from itc_mlir.lowering.kernels.expression import has_elements, is_sweep, members_of, swept_extents
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.general.linalg_ops import lower_general, operand_view
from itc_mlir.lowering.kernels.plan import Plan
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products import activations, dynamic_quantize, grouped, recurrent
from itc_mlir.lowering.linalg import lower_op
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.sizes import NeedsFixedSize, may_be_empty
from itc_mlir.support.targets import Target

_TUNED: list[tuple[Callable[[Operation], bool], Callable[[KernelPlanner, Operation], None]]] = [
    (blocks.is_prompt_attention, blocks.lower_attention),
    (paged.is_paged, token.lower_token_attention),
    (cache.is_cache_update, cache.lower_cache_update),
    (rotary.is_rotary, rotary.lower_rotary),
    (blocks.is_attention, blocks.lower_attention),
    (dynamic_quantize.is_dynamic_quantize, dynamic_quantize.lower_dynamic_quantize),
    (grouped.is_grouped_linear, grouped.lower_grouped_linear),
    (activations.is_product_of_activations, activations.lower_product_of_activations),
    (recurrent.is_recurrent, recurrent.lower_recurrent),
    (row_norms.is_row_norm, row_norms.lower_row_norm),
]
"""For each tuned kernel, a test of an op's producer, and the function that plans it."""

_WITHOUT_KERNEL = itc.ParameterOp | itc.ConstantOp | ViewOp


def plan_main(
    module: ModuleOp, target: Target, threads: int, choices: Choices, in_place: bool
) -> Plan:
    main = main_function(module)
    planner = KernelPlanner(target, threads, choices, axes_of(module))
    planner.foreign = {op for op in main.walk() if op.dialect_name() != "itc"}
    planner.tiled_by_hand = {op: tiling for op in main.walk() if (tiling := tiling_of(op))}
    arguments = [planner.argument(value) for value in main.args]
    updates = updated_arguments(module) if in_place else {}
    state = {
        result: planner.own(main.args[argument], arguments[argument])
        for result, argument in updates.items()
    }
    op = _plan_block(planner, main.body.block)
    for unused in planner.tiled_by_hand:
        raise FormatError(f"{describe(unused)}: its kernel takes no {TILING}")
    planner.covered = ()
    inputs = dict(zip((view.buffer for view in arguments), input_types(module), strict=True))
    outputs: dict[Buffer, TensorType] = {}
    for number, (result, type_) in enumerate(zip(op.operands, output_types(module), strict=True)):
        view = operand_view(result, planner)
        if number not in state:
            outputs[_own_buffer(planner, view, inputs.keys() | outputs.keys())] = type_
        elif view is not state[number]:
            raise UnsupportedError(f"result {number} cannot be computed in its argument's memory")
    return Plan(inputs, outputs, planner.launches, planner.axes)


def _plan_block(planner: KernelPlanner, block: Block) -> Operation:
    """Plan all but the terminator, and give that."""
    if block.last_op and (margins := branch_conditions(block)):
        planner.covered = [block.last_op]
        planner.check(margins)
    op = block.first_op
    while op is not None and op is not block.last_op:
        try:
            op = _lower(planner, op)
        except NeedsFixedSize as error:
            raise NeedsFixedSize(error.symbols, describe(op)) from None
    assert op is not None
    return op


def _lower(planner: KernelPlanner, op: Operation) -> Operation | None:
    """Lower `op`, perhaps with some after it, and give the op to go on from."""
    planner.covered = [op]
    if isinstance(op, ControlOp):
        ControlFlow(planner, partial(_plan_block, planner)).plan(op)
        planner.covered = [op]
    elif not isinstance(op, itc.ItcOp) or isinstance(op, _WITHOUT_KERNEL):
        planner.require(data_conditions(op))
        lower_general(op, planner)
    elif not (has_elements(op) and _plan_tuned(planner, op)):
        block, before = op.parent_block(), op.prev_op
        assert block is not None
        lower_op(op)
        return block.first_op if before is None else before.next_op
    planner.lowered.update(planner.covered)
    return planner.covered[-1].next_op


def _plan_tuned(planner: KernelPlanner, op: Operation) -> bool:
    """Use a tuned kernel, if there is one for `op`."""
    if chain := chain_from(planner, op):
        planner.covered = chain
        _check_sweeps(planner)
        lower_chain(planner, chain)
        return True
    for serves, plan in _TUNED:
        if serves(members_of(op)[0]):
            _check_sweeps(planner)
            plan(planner, op)
            return True
    return False


def _check_sweeps(planner: KernelPlanner) -> None:
    for op in filter(is_sweep, planner.covered):
        lengths = (n - 1 for n in swept_extents(op) if may_be_empty(n))
        planner.check([*data_conditions(op), *lengths])


def _own_buffer(planner: KernelPlanner, view: View, taken: Set[Buffer]) -> Buffer:
    """A buffer that holds just the view, and is no constant, input or other output."""
    buffer = view.buffer
    if buffer.is_constant or buffer in taken or view.size != buffer.size or not view.is_dense():
        return copy(planner, view, View.allocate(view.shape, view.dtype)).buffer
    return buffer
