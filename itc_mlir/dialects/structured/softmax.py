"""`linalg.softmax`, the one named op that is not a single loop nest."""

from xdsl.dialects.builtin import I64, IntegerAttr, TensorType
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def

from itc_mlir.dialects.itc.base import require, require_axis, require_dtype
from itc_mlir.dialects.types import FLOATS


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    name = "linalg.softmax"
    input = operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    dimension = prop_def(IntegerAttr[I64])
    assembly_format = (
        "attr-dict `dimension` `` `(` $dimension `)` `ins` `` `(` $input `:` type($input) `)` "
        "`outs` `` `(` $output `:` type($output) `)` `->` type($result)"
    )

    def verify_(self) -> None:
        require_axis(self.input, self.dimension.value.data)
        require_dtype(self.input, FLOATS)
        require(self.input.type == self.output.type == self.result.type, "the types must be equal")
