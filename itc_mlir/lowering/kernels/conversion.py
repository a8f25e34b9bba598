"""Walks `@main` in order, and gives each op to the generator that serves it."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.lowering.kernels import attention, grouped_linear, row_norms
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.expression import has_elements, members_of
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.general.linalg_ops import lower_general
from itc_mlir.lowering.kernels.image.chains import chain_from, lower_chain
from itc_mlir.lowering.kernels.program import ProgramBuilder
from itc_mlir.lowering.linalg import lower_op
from itc_mlir.runtime.threads import thread_count
from itc_mlir.targets import Target, resolve_target

_GENERATORS: list[
    tuple[Callable[[Operation], bool], Callable[[ProgramBuilder, Operation], None]]
] = [
    (attention.is_attention, attention.lower_attention),
    (grouped_linear.is_dynamic_quantize, grouped_linear.lower_dynamic_quantize),
    (grouped_linear.is_grouped_linear, grouped_linear.lower_grouped_linear),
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
        lower_to_kernels(op, resolve_target(self.target), thread_count(self.threads))


def lower_to_kernels(
    module: ModuleOp, target: Target, threads: int, choices: Choices | None = None
) -> None:
    """Take a module at any stage to the loop stage, in place."""
    main = main_function(module)
    signature = (*main.function_type.inputs, *main.function_type.outputs)
    if any(isinstance(type_, MemRefType) for type_ in signature):
        return
    program = ProgramBuilder(target, threads, choices or Choices(), main.args)
    op = main.body.block.first_op
    while op is not None and not isinstance(op, func.ReturnOp):
        op = _lower(program, op)
    assert op is not None
    program.covered = ()
    results = [_returned(program, value) for value in op.operands]
    program.main.add_op(func.ReturnOp(*results))
    lowered = func.FuncOp(
        "main",
        ([argument.type for argument in program.main.args], [result.type for result in results]),
        Region(program.main),
        arg_attrs=main.arg_attrs,
        res_attrs=main.res_attrs,
    )
    module.body.block.erase_op(main)
    module.body.block.add_ops([lowered, *program.kernels])


def _lower(program: ProgramBuilder, op: Operation) -> Operation | None:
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


def _generate(program: ProgramBuilder, op: Operation) -> bool:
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


def _returned(program: ProgramBuilder, value: SSAValue) -> SSAValue:
    view = program.view(value)
    while (buffer := program.hand_over(view, value)) is None:
        view = copy(program, view, View.allocate(view.shape, view.dtype))
    return buffer
