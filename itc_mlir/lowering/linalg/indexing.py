"""Reads and writes at indices that are known only at run time."""

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import shape_of
from itc_mlir.lowering.linalg.bodies import Body, Code, Elements, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.scalar import Value, checked_index, combine


@lowering.register
def _gather(op: itc.GatherOp, b: TensorBuilder, x: Tensor, indices: Tensor) -> Elements:
    first = op.axis.value.data
    past = first + len(indices.shape)

    def element(body: Body) -> Value:
        index = checked_index(body, op, body.read(indices, body.axes[first:past]), x.shape[first])
        before, after = map(body.index, body.axes[:first]), map(body.index, body.axes[past:])
        return body.extract(x, [*before, index, *after])

    return Elements(shape_of(op.result), element)


@lowering.register
def _scatter(
    op: itc.ScatterOp, b: TensorBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    if 0 in indices.shape:
        return x

    def write_row(code: Code, source: list[SSAValue], result: Tensor) -> Tensor:
        row = code.as_index(checked_index(code, op, code.extract(indices, source), x.shape[0]))

        def write(code: Code, within: list[SSAValue], result: Tensor) -> Tensor:
            element = code.extract(updates, [*source, *within])
            if op.combine.data != "replace":
                present = code.extract(result, [row, *within])
                element = combine(code, op.combine.data, present, element)
            return code.insert(element, result, [row, *within])

        return code.update(result, x.shape[1:], write)

    return b.code.update(b.map(x.shape, lambda body: body.read(x)), indices.shape, write_row)
