"""A recurrent layer as one loop over time."""

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)

from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    require,
    require_dtype,
    require_shape,
)
from itc_mlir.dialects.types import F32, shape_of, tensor_type


@irdl_op_definition
class RecurrentOp(ItcOp):
    """Run an `lstm`, `gru`, `rnn_tanh` or `rnn_relu` layer, and return the state at every step.

    The result is `[time, batch, size]`. The input, `[time, batch, gates * size]`, has already been
    multiplied by the input weights. Each step combines it with `hidden @ weight^T + bias`, as
    PyTorch's cell does. An LSTM's state is its hidden state and its cell state, concatenated along
    the last axis. With a `projection`, the hidden state is multiplied by `projection^T`. With
    `backward`, the steps run in reverse order.
    """

    name = "itc.recurrent"
    GATES: ClassVar = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
    input = operand_def(TensorType)
    initial = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = operand_def(TensorType)
    projection = opt_operand_def(TensorType)
    result = result_def(TensorType)
    cell = prop_def(StringAttr)
    backward = opt_prop_def(UnitAttr)
    assembly_format = (
        "$cell $input `,` $initial `,` $weight `,` $bias (`,` $projection^)? "
        f"(`backward` $backward^)? {TYPES}"
    )

    def __init__(
        self,
        cell: str,
        input: SSAValue,
        initial: SSAValue,
        weight: SSAValue,
        bias: SSAValue,
        projection: SSAValue | None = None,
        backward: bool = False,
    ) -> None:
        operands = [input, initial, weight, bias, projection]
        self._build(operands, cell=StringAttr(cell), backward=backward)

    @property
    def size(self) -> int:
        """The number of features in each gate."""
        return int(shape_of(self.weight)[0]) // self.GATES[self.cell.data]

    @property
    def hidden_size(self) -> int:
        return int(shape_of(self.weight)[1])

    def shape_rule(self) -> TensorType:
        shape, is_lstm = shape_of(self.input), self.cell.data == "lstm"
        require(self.cell.data in self.GATES, f"expected one of {tuple(self.GATES)}")
        require(len(shape) == 3 and len(shape_of(self.weight)) == 2, "expected ranks 3 and 2")
        require(is_lstm or self.projection is None, "only an LSTM has a projection")
        rows, hidden = self.size * self.GATES[self.cell.data], self.hidden_size
        require(self.size and hidden, "the state must not be empty")
        require_shape(self.weight, (rows, hidden if self.projection else self.size), "weight")
        require_shape(self.input, (*shape[:2], rows), "input")
        require_shape(self.bias, (rows,), "bias")
        require_shape(self.projection, (hidden, self.size), "projection")
        require_shape(self.initial, state := (shape[1], hidden + is_lstm * self.size), "state")
        require_dtype(self.input, [F32])
        return tensor_type((shape[0], *state), common_dtype(*self.operands))
