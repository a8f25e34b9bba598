"""Makes a module of a finished block."""

from math import prod

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from itc_mlir.dialects.control import blocks_within
from itc_mlir.dialects.types import shape_of
from itc_mlir.importers.graph.values import Value
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.limits import MOST_ELEMENTS
from itc_mlir.support.sizes import is_fixed
from itc_mlir.transforms.driver import erase_if_dead


def as_module(block: Block, input_names: list[str], outputs: list[Value]) -> ModuleOp:
    terminator = ReturnOp(*(output.ssa for output in outputs))
    block.add_op(terminator)
    for inner in reversed(list(blocks_within(block))):
        erase_if_dead(inner.ops)
    for shape in map(shape_of, (*block.args, *terminator.operands)):
        if is_fixed(*shape) and prod(shape) > MOST_ELEMENTS:
            raise UnsupportedError(
                f"a tensor of shape {[*shape]} is past the limit of {MOST_ELEMENTS:,} elements"
            )
    names = ArrayAttr(DictionaryAttr({"itc.name": StringAttr(name)}) for name in input_names)
    signature = block.arg_types, terminator.operand_types
    return ModuleOp([FuncOp("main", signature, Region(block), arg_attrs=names or None)])
