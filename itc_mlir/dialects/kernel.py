"""The `kernel` dialect: what the loop stage needs beyond xDSL's scf, vector, memref and arith.

At the loop stage, `@main` allocates buffers and launches kernels. A kernel is a function of a task
number and flat buffers; its `memref.alloca`s are scratch memory of the thread that runs it.
"""

from math import prod
from typing import cast

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
    VectorType,
)
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    base,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)

from itc_mlir.dialects.itc.base import TYPES, require
from itc_mlir.dialects.types import dtype_of, shape_of

USUAL_ROUNDS = "kernel.usual_rounds"
"""An attribute of an `scf.for` whose bounds vary. It guides the allocation of registers."""


def byte_size(buffer: SSAValue) -> int:
    return prod(shape_of(buffer)) * dtype_of(buffer).itemsize


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """Run a kernel once for each task, on any threads, and wait for all of them.

    `multiply_adds` is the useful work that the kernel does, for profiles.
    """

    name = "kernel.launch"
    callee = prop_def(SymbolRefAttr)
    tasks = prop_def(IntegerAttr[I64])
    multiply_adds = opt_prop_def(IntegerAttr[I64])
    integer = opt_prop_def(UnitAttr)
    buffers = var_operand_def(base(MemRefType) | base(TensorType))
    assembly_format = (
        "$callee `tasks` $tasks (`multiply_adds` $multiply_adds^)? (`integer` $integer^)? "
        "`(` $buffers `)` attr-dict `:` `(` type($buffers) `)`"
    )

    def check_against(self, kernel: object) -> func.FuncOp:
        """Check that `kernel`, which the callee names, takes this launch's buffers."""
        require(isinstance(kernel, func.FuncOp) and kernel.body.blocks, f"no kernel {self.callee}")
        kernel = cast(func.FuncOp, kernel)
        require(kernel.args and kernel.args[0].type == IndexType(), "a kernel takes an index first")
        arguments = kernel.args[1:]
        require(
            all(isinstance(argument.type, MemRefType) for argument in arguments)
            and [*map(byte_size, arguments)] == [*map(byte_size, self.buffers)],
            f"the buffers do not have the sizes that {self.callee} takes",
        )
        return kernel

    def verify_(self) -> None:
        require(self.tasks.value.data > 0, "a launch needs at least one task")


@irdl_op_definition
class JumpOp(IRDLOperation):
    """Go on that many steps further, or further back, unless the buffer's first byte is nonzero.

    Launches, jumps and `itc.bind_size` count as steps. A run that has failed a check ends here.
    """

    name = "kernel.jump"
    distance = prop_def(IntegerAttr[I64])
    unless = opt_operand_def(MemRefType)
    assembly_format = "$distance (`unless` $unless^ `:` type($unless))? attr-dict"


@irdl_op_definition
class LanewiseOp(IRDLOperation):
    """Apply an arith op lane by lane, where xDSL's definition of it takes only scalars."""

    name = "kernel.lanewise"
    function = prop_def(StringAttr)
    predicate = opt_prop_def(IntegerAttr[I64])
    inputs = var_operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$function $inputs (`predicate` $predicate^)? {TYPES}"


@irdl_op_definition
class DotOp(IRDLOperation):
    """Add to each `i32` lane the products of the integers that `lhs` and `rhs` hold in that lane.

    With kind `"u8"`, a lane holds four unsigned bytes on the left and four signed bytes on the
    right. With `"i8"` both are signed, and with `"i16"` each holds two signed halves. `"u8-small"`
    is `"u8"` for when the two products in each half of a lane are known to sum to an `i16`.
    `"u8-halves"` then adds each of those sums to its own half of the lane, modulo 2**16.

    With `"bf16"` a lane holds two bfloat16, and its sum is the bits of an `f32`. With `"i8-matrix"`
    each operand is two rows of eight signed bytes, and the four lanes get `lhs @ rhs^T`. Only some
    targets have these two.
    """

    name = "kernel.dot"
    kind = prop_def(StringAttr)
    accumulator = operand_def(VectorType)
    lhs = operand_def(VectorType)
    rhs = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$kind $accumulator `,` $lhs `,` $rhs {TYPES}"

    def verify_(self) -> None:
        kinds = ("u8", "u8-small", "u8-halves", "i8", "i16", "bf16", "i8-matrix")
        require(self.kind.data in kinds, f"the kind must be one of {', '.join(kinds)}")


@irdl_op_definition
class RoundOp(IRDLOperation):
    """Round `f32` lanes to `i32`, half to even. What is too low or NaN gives the lowest `i32`."""

    name = "kernel.round"
    input = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$input {TYPES}"


@irdl_op_definition
class SaturateOp(IRDLOperation):
    """Clamp signed `i32` lanes to 0..255, as bytes."""

    name = "kernel.saturate"
    input = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$input {TYPES}"


@irdl_op_definition
class PinOp(IRDLOperation):
    """Give back a vector, once it is in a register. No load or store is moved across this op."""

    name = "kernel.pin"
    input = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$input {TYPES}"


@irdl_op_definition
class GatherOp(IRDLOperation):
    """Load each lane from its own position in a flat buffer."""

    name = "kernel.gather"
    buffer = operand_def(MemRefType)
    positions = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = f"$buffer `[` $positions `]` {TYPES}"


@irdl_op_definition
class ScatterOp(IRDLOperation):
    """Store each lane to its own position in a flat buffer."""

    name = "kernel.scatter"
    value = operand_def(VectorType)
    buffer = operand_def(MemRefType)
    positions = operand_def(VectorType)
    assembly_format = "$value `,` $buffer `[` $positions `]` attr-dict `:` type(operands)"


@irdl_op_definition
class PrefetchOp(IRDLOperation):
    """Start loading a cache line into the cache of that `level`. It may lie outside the buffer."""

    name = "kernel.prefetch"
    buffer = operand_def(MemRefType)
    position = operand_def(IndexType)
    level = prop_def(IntegerAttr[I64])
    assembly_format = "$buffer `[` $position `]` `level` $level attr-dict `:` type($buffer)"


_MEMORY_OPS = GatherOp, ScatterOp, PrefetchOp
KERNEL = Dialect(
    "kernel", [LaunchOp, JumpOp, LanewiseOp, DotOp, RoundOp, SaturateOp, PinOp, *_MEMORY_OPS]
)
