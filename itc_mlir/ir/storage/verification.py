"""Checks a module, and names the op at fault."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects import varying
from itc_mlir.dialects.itc.tiling import tiling_of
from itc_mlir.dialects.module import is_at_loop_stage
from itc_mlir.dialects.origin import describe
from itc_mlir.ir.storage.workarounds import verify_alone
from itc_mlir.support.errors import FormatError, InputError, ItcError


class InvalidOpError(FormatError):
    """An op does not verify."""

    def __init__(self, op: Operation, reason: str) -> None:
        super().__init__(f"{describe(op)}: {reason}")
        self.op = op


def verify(module: ModuleOp) -> None:
    if not isinstance(module, ModuleOp):
        raise InputError(f"expected a module, as import_torch gives, not {type(module).__name__}")
    _verify(module, set())
    for function in module.ops:
        # A kernel's sizes are those of @main.
        if isinstance(function, FuncOp) and function.sym_name.data == "main":
            for op, reason in varying.faults(function):
                raise InvalidOpError(op, reason)
    if is_at_loop_stage(module):
        # Other stages do not pay for importing the dialects of this one.
        from itc_mlir.dialects.loop_stage import faults

        for op, reason in faults(module):
            raise InvalidOpError(op, reason)


def _verify(op: Operation, visible: set[SSAValue]) -> None:
    for region in op.regions:
        if op.name == "func.func" and any(block.is_empty for block in region.blocks):
            raise InvalidOpError(op, "a function must end with func.return")
        defined: list[SSAValue] = [value for block in region.blocks for value in block.args]
        if len(region.blocks) > 1:
            defined += [value for b in region.blocks for inner in b.ops for value in inner.results]
        visible.update(defined)
        for inner in (inner for block in region.blocks for inner in block.ops):
            # xDSL lets a value be read before its definition, and even by its own op.
            if not visible.issuperset(inner.operands):
                raise InvalidOpError(inner, "an operand is read where it is not yet defined")
            _verify(inner, visible)
            visible.update(inner.results)
            defined += inner.results
        visible.difference_update(defined)
    try:
        verify_alone(op)
        tiling_of(op)
        if hasattr(op, "get_indexing_maps") and op.name != "linalg.fill":
            # Only a module with linalg pays for importing that dialect.
            from itc_mlir.dialects.structured.nests import check_nest

            check_nest(op)  # pyright: ignore[reportArgumentType]
    except (VerifyException, ItcError) as error:
        raise InvalidOpError(op, str(error)) from None
    except Exception as error:
        # xDSL's own verifiers index and assert their way through malformed ops.
        raise InvalidOpError(op, f"the op is malformed: {error!r}") from error
