"""Running reductions."""

from functools import partial

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, FLOATS, DType
from itc_mlir.lowering.linalg.bodies import Body, Code, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.scalar import Element, combine, identity_of
from itc_mlir.support.sizes import is_fixed


@lowering.register
def _scan(op: itc.ScanOp, b: TensorBuilder, x: Tensor) -> Lowered:
    kind, axis = op.kind.data, op.axis.value.data
    # PyTorch keeps running sums and products in double precision.
    working = F64 if x.dtype in FLOATS and kind in ("sum", "prod") else x.dtype
    # IREE miscompiles `tensor.insert` of elements that are wider than a byte.
    if not b.portable:
        return _scan_in_loops(b, kind, x, axis, working)
    if not is_fixed(x.shape[axis]):
        return _scan_by_masking(b, kind, x, axis, working)
    if working == x.dtype:
        return scan_by_doubling(b, kind, x, axis)
    totals = scan_by_doubling(b, kind, b.map(x.shape, lambda body: body.read(x).to(working)), axis)
    return Elements(x.shape, lambda body: body.read(totals).to(x.dtype))


def scan_by_doubling(
    b: TensorBuilder, kind: str, x: Tensor, axis: int, segments: Tensor | None = None
) -> Tensor:
    """Scan in parallel passes, each of which doubles how far back an element has seen.

    The scan starts afresh wherever the ascending vector `segments` changes.
    """

    def extend(totals: Tensor, distance: int, body: Body) -> Element:
        back = body.position(body.axes[axis]) - distance
        joins, back = back >= 0, body.maximum(back, 0)
        if segments is not None:
            own = body.read(segments, [body.axes[axis]])
            joins &= body.compare("eq", body.extract(segments, [back]), own)
        place = [back if at == axis else body.index(loop) for at, loop in enumerate(body.axes)]
        total = body.read(totals)
        return body.select(joins, combine(body, kind, body.extract(totals, place), total), total)

    for level in range((x.shape[axis] - 1).bit_length()):
        x = b.map(x.shape, partial(extend, x, 1 << level))
    return x


def _scan_by_masking(b: TensorBuilder, kind: str, x: Tensor, axis: int, working: DType) -> Elements:
    """The number of doublings would vary, so each element reduces all that come before it."""

    def term(body: Body) -> Element:
        (tap,), own = body.taps, body.axes[axis]
        element = body.read(x, [tap if loop is own else loop for loop in body.axes]).to(working)
        is_before = body.position(tap) <= body.position(own)
        return body.select(is_before, element, identity_of(kind, working))

    totals = b.reduce(kind, x.shape, (x.shape[axis],), term)
    return Elements(x.shape, lambda body: body.read(totals).to(x.dtype))


def _scan_in_loops(b: TensorBuilder, kind: str, x: Tensor, axis: int, working: DType) -> Tensor:
    def scan_row(code: Code, others: list[SSAValue], result: Tensor) -> Tensor:
        def step(code: Code, index: SSAValue, row: SSAValue, total: SSAValue) -> list[SSAValue]:
            position = [*others[:axis], index, *others[axis:]]
            element = code.extract(x, position).to(working)
            running = combine(code, kind, code.wrap(total, working), element)
            written = code.insert(running.to(x.dtype), Tensor(row, x.dtype), position)
            return [written.ssa, running.ssa]

        start = code.constant(identity_of(kind, working), working)
        return Tensor(code.loop(x.shape[axis], [result.ssa, start.ssa], step)[0], x.dtype)

    return b.code.update(b.empty(x.shape, x.dtype), x.shape[:axis] + x.shape[axis + 1 :], scan_row)
