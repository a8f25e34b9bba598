"""Walks `@main` in order, and gives each op to the generator that serves it."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.loop_stage import record_tiling
from itc_mlir.dialects.module import is_at_loop_stage, main_function, updated_arguments
from itc_mlir.errors import UnsupportedError
from itc_mlir.lowering.kernels import row_norms
from itc_mlir.lowering.kernels.attention import blocks, cache, rotary, token
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.expression import has_elements, members_of
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.general.linalg_ops import lower_general
from itc_mlir.lowering.kernels.image.chains import chain_from, lower_chain
from itc_mlir.lowering.kernels.naming import name_values
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products import dynamic_quantize, grouped
from itc_mlir.lowering.linalg import lower_op
from itc_mlir.runtime.threads import thread_count
from itc_mlir.targets import Target, resolve_target

_GENERATORS: list[
    tuple[Callable[[Operation], bool], Callable[[KernelPlanner, Operation], None]]
] = [
    (token.is_token_attention, token.lower_token_attention),
    (cache.is_cache_update, cache.lower_cache_update),
    (rotary.is_rotary, rotary.lower_rotary),
    (blocks.is_attention, blocks.lower_attention),
    (dynamic_quantize.is_dynamic_quantize, dynamic_quantize.lower_dynamic_quantize),
    (grouped.is_grouped_linear, grouped.lower_grouped_linear),
    (row_norms.is_row_norm, row_norms.lower_row_norm),
]
"""For each generator, a test of an op's producer, and the generator itself."""

_WITHOUT_KERNEL = (
    itc.ParameterOp
    | itc.ConstantOp
    | itc.ReshapeOp
    | itc.TransposeOp
    | itc.BroadcastOp
    | itc.SliceOp
)


@dataclass(frozen=True)
class ConvertToKernels(ModulePass):
    """Lower `itc` and linalg ops to kernels of loops and vectors, tiled for one target."""

    name = "convert-to-kernels"

    target: str = "host"
    """The CPU to generate code for."""
    threads: int | None = None
    """The number of threads to divide the work for; by default, this machine's."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_at_loop_stage(op):
            target, threads = resolve_target(self.target), thread_count(self.threads)
            lower_to_kernels(op, target, threads)
            record_tiling(op, target.name, threads)
            name_values(op)


def lower_to_kernels(
    module: ModuleOp,
    target: Target,
    threads: int,
    choices: Choices | None = None,
    in_place: bool = False,
) -> None:
    """Take a module at any stage to the loop stage.

    With `in_place`, a result that updates an argument is written over it, and is not returned.
    """
    if is_at_loop_stage(module):
        return
    main = main_function(module)
    program = KernelPlanner(target, threads, choices or Choices(), main.args)
    updates = updated_arguments(module) if in_place else {}
    state = {
        result: program.own(main.args[argument], program.view(main.args[argument]))
        for result, argument in updates.items()
    }
    op = main.body.block.first_op
    while op is not None and not isinstance(op, func.ReturnOp):
        op = _lower(program, op)
    assert op is not None
    program.covered = ()
    for result, view in state.items():
        if program.view(op.operands[result]) is not view:
            raise UnsupportedError(f"result {result} cannot be computed in its argument's memory")
    kept = [number for number in range(len(op.operands)) if number not in state]
    results = [_returned(program, op.operands[number]) for number in kept]
    program.main.add_op(func.ReturnOp(*results))
    lowered = func.FuncOp(
        "main",
        ([argument.type for argument in program.main.args], [result.type for result in results]),
        Region(program.main),
        arg_attrs=main.arg_attrs,
        res_attrs=main.res_attrs and ArrayAttr(main.res_attrs.data[number] for number in kept),
    )
    module.body.block.erase_op(main)
    module.body.block.add_ops([lowered, *program.kernels])


def _lower(program: KernelPlanner, op: Operation) -> Operation | None:
    """Lower `op`, perhaps with some after it, and give the op to go on from."""
    program.covered = [op]
    if not isinstance(op, itc.ItcOp) or isinstance(op, _WITHOUT_KERNEL):
        lower_general(op, program)
    elif not (has_elements(op) and _generate(program, op)):
        block, before = op.parent_block(), op.prev_op
        assert block is not None
        lower_op(op)
        return block.first_op if before is None else before.next_op
    program.lowered.update(program.covered)
    return program.covered[-1].next_op


def _generate(program: KernelPlanner, op: Operation) -> bool:
    """Use a tuned generator, if there is one for `op`."""
    if chain := chain_from(program, op):
        program.covered = chain
        lower_chain(program, chain)
        return True
    for serves, generate in _GENERATORS:
        if serves(members_of(op)[0]):
            generate(program, op)
            return True
    return False


def _returned(program: KernelPlanner, value: SSAValue) -> SSAValue:
    view = program.view(value)
    while (buffer := program.hand_over(view, value)) is None:
        view = copy(program, view, View.allocate(view.shape, view.dtype))
    return buffer
