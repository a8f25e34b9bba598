"""The `raise-linalg` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.tiling import keep_tiling
from itc_mlir.dialects.module import ELEMENT_TYPE, is_foreign, taken_from
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.types import dtype_of, shape_of, tensor_type
from itc_mlir.dialects.varying import data_conditions
from itc_mlir.importers.graph.values import GraphBuilder
from itc_mlir.importers.linalg import idioms
from itc_mlir.importers.linalg.legalizing import LegalizeLinalg
from itc_mlir.importers.linalg.nests import raise_nest
from itc_mlir.importers.linalg.tensors import raised
from itc_mlir.support.sizes import NeedsFixedSize
from itc_mlir.transforms import canonicalize, recognize
from itc_mlir.transforms.constant_folding import fold_constant
from itc_mlir.transforms.cse import Cse
from itc_mlir.transforms.driver import (
    Declined,
    apply_rules,
    function_blocks,
    remark_on,
)
from itc_mlir.transforms.running import run_pass


@dataclass(frozen=True)
class RaiseLinalg(ModulePass):
    """Turn linalg and tensor ops, named or generic, into `itc` ops.

    It runs `legalize-linalg`, and then finds matrix products, convolutions, pools, softmax, norms
    and attention. An op that it cannot raise stays as it is, with a remark. Compiling and
    quantizing run this pass first.
    """

    name = "raise-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_pass(op, LegalizeLinalg())
        for block in function_blocks(op):
            for inner in filter(is_foreign, [*block.ops]):
                _raise(inner)
        for function in op.ops:
            if isinstance(function, FuncOp) and len(function.body.blocks) == 1:
                _restore_element_types(function)
        rules = [*idioms.RULES, *canonicalize.RULES]
        # As in `simplify`, folding waits, so that a weight that is transposed twice is not copied.
        for more in ([], [fold_constant], [fold_constant, *recognize.RULES]):
            apply_rules(op, [*rules, *more], remarks=False)
            Cse().apply(ctx, op)


def _raise(op: Operation) -> None:
    builder = GraphBuilder()
    try:
        results = raise_nest(op, builder) if isinstance(op, StructuredOp) else raised(op, builder)
        if results and [x and x.ssa.type for x in results] != [
            x and old.type for x, old in zip(results, op.results, strict=True)
        ]:
            raise Declined("itc has no such type")
        if any(map(data_conditions, builder.block.ops)):
            raise Declined("the data may leave it without elements")
    except (Declined, NeedsFixedSize, VerifyException) as reason:
        builder.block.drop_all_references()
        remark_on(op, f"is not raised: {reason}")
        return
    if results:
        made = [builder.block.detach_op(new) for new in [*builder.block.ops]]
        for new in made:
            new.location = op.location
        keep_tiling([op], made)
        Rewriter.replace_op(op, made, [x and x.ssa for x in results])


def _restore_element_types(function: FuncOp) -> None:
    """Arguments and results get back the unsigned types that lowering had to note beside them."""
    block = function.body.block
    function.arg_attrs, inputs = taken_from(function.arg_attrs, ELEMENT_TYPE)
    function.res_attrs, outputs = taken_from(function.res_attrs, ELEMENT_TYPE)
    for position, element in inputs.items():
        argument, stored = block.args[position], dtype_of(block.args[position])
        real = tensor_type(shape_of(argument), dtype_of(element))
        cast = itc.CastOp(argument := Rewriter.replace_value_with_new_type(argument, real), stored)
        Rewriter.insert_op(cast, InsertPoint.at_start(block))
        argument.replace_uses_with_if(cast.result, lambda use, cast=cast: use.operation is not cast)
    for position, element in outputs.items():
        last = block.last_op
        assert last is not None
        cast = itc.CastOp(last.operands[position], dtype_of(element))
        Rewriter.insert_op(cast, InsertPoint.before(last))
        last.operands[position] = cast.result
    if inputs or outputs:
        function.update_function_type()
