"""A recurrent layer as a Scan. ONNX's LSTM has no projection, and gives only its last memory."""

from onnx import TensorProto, helper

from itc_mlir.dialects import itc
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate


@translate.register
def _recurrent(
    op: itc.RecurrentOp, b: OnnxBuilder, x: Tensor, initial: Tensor, *weights: Tensor
) -> Tensor:
    outer, b.nodes = b.nodes, []
    inputs = [b.fresh("state"), b.fresh("step")]
    state = _step(op, b, *inputs, *weights)
    outputs = [state, b("Identity", state)]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (inputs, outputs)
    )
    body, b.nodes = helper.make_graph(b.nodes, b.fresh("body"), inputs, outputs), outer
    direction = [int(op.backward is not None)]
    order = {"scan_input_directions": direction, "scan_output_directions": direction}
    return b.node("Scan", [initial, x], 2, body=body, num_scan_inputs=1, **order)[1]


def _step(
    op: itc.RecurrentOp,
    b: OnnxBuilder,
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None = None,
) -> Tensor:
    def columns(whole: Tensor, first: int, count: int = op.size) -> Tensor:
        return b("Slice", whole, *map(b.constant, ([first], [first + count], [1])))

    hidden, cell = columns(state, 0, op.hidden_size), op.cell.data
    from_hidden = b("Gemm", hidden, weight, bias, transB=1)
    total = b("Add", from_hidden, x)
    if cell.startswith("rnn"):
        return b("Tanh" if cell == "rnn_tanh" else "Relu", total)
    first, second = (b("Sigmoid", columns(total, gate * op.size)) for gate in (0, 1))
    if cell == "gru":
        reset = b("Mul", first, columns(from_hidden, 2 * op.size))
        candidate = b("Tanh", b("Add", columns(x, 2 * op.size), reset))
        return b("Add", b("Mul", b("Sub", hidden, candidate), second), candidate)
    admitted = b("Mul", first, b("Tanh", columns(total, 2 * op.size)))
    memory = b("Add", b("Mul", second, columns(state, op.hidden_size)), admitted)
    hidden = b("Mul", b("Sigmoid", columns(total, 3 * op.size)), b("Tanh", memory))
    hidden = b("Gemm", hidden, projection, transB=1) if projection else hidden
    return b("Concat", hidden, memory, axis=1)
