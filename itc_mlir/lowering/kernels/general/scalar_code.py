"""Rebuilds the scalar code of a linalg body or an `scf.for` inside a kernel, on vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, cf, scf, tensor
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, TensorType
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, I64, Shape, dtype_of, integer_range, shape_of
from itc_mlir.dialects.upstream import DIVISIONS
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View, lanes_of
from itc_mlir.lowering.kernels.general.loop_nest import Point
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim


@dataclass(frozen=True)
class Ramp:
    """An integer that grows by `step` from lane to lane. Reads through it need no gather."""

    start: Position
    step: int


Item = Element | Ramp | View


class ScalarCode:
    def __init__(
        self,
        k: KernelBuilder,
        outside: Mapping[SSAValue, View | Dim],
        place: str | None,
        point: Point | None = None,
        extents: Shape = (),
    ) -> None:
        """`outside` has the tensors, sizes and constants that the code reads from around it.

        With a `place` to name, indices and divisors are checked, and bad ones are made safe.
        """
        self.k, self.place, self.extents = k, place, extents
        self.point = point or Point({}, -1, 0)
        self.items: dict[SSAValue, Item] = {}
        for value, item in outside.items():
            if not isinstance(item, View):
                self.items[value] = Ramp(item, 0)
            else:
                self.items[value] = item if isinstance(value.type, TensorType) else k.load(item)

    def run(self, block: Block, arguments: list[Item]) -> list[Item]:
        """Rebuild a block, and give what it yields."""
        self.items.update(zip(block.args, arguments, strict=False))
        *ops, terminator = block.ops
        for op in ops:
            self.items.update(
                zip(op.results, self.rebuild(op, [self.items[x] for x in op.operands]), strict=True)
            )
        return [self.items[operand] for operand in terminator.operands]

    def value(self, item: Item) -> Element:
        if isinstance(item, Ramp):
            start = self.k.number(item.start)
            return start + self.k.lane_numbers(self.point.lanes) * item.step if item.step else start
        assert isinstance(item, Element)
        return item

    def rebuild(self, op: Operation, operands: list[Item]) -> list[Item]:
        if self.place:
            operands = self._made_safe(op, operands)
        match op, operands:
            case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number), _:
                return [self.k.constant(number.value.data, dtype_of(op.result))]
            case ExtentOp(), _:
                return [Ramp(op.dim, 0)]
            case linalg.IndexOp(), _:
                loop = op.dim.value.data
                return [
                    Ramp(self.point.positions.get(loop, 0), int(loop == self.point.vector_loop))
                ]
            case arith.IndexCastOp(), [source]:
                dtype = dtype_of(op.result)
                if BOOL in (dtype, dtype_of(op.input)):
                    kind = arith.TruncIOp if dtype == BOOL else arith.ExtSIOp
                    return [self.k.emit(kind, [self.value(source)], dtype)]
                return [source if dtype_of(op.input) == dtype else self.value(source).to(dtype)]
            case tensor.ExtractOp(), [View() as view, *index]:
                return [self._extract(view, index)]
            case tensor.InsertOp(), [element, View() as view, *index] if not self.point.lanes:
                self.k.store(self.value(element), view, *map(self._position, index))
                return [view]
            case cf.AssertOp(), [condition]:
                self.k.require(self.value(condition), op.msg.data)
                return []
            case scf.ForOp(), _ if not self.point.lanes:
                return self._loop(op, operands)
            case scf.IfOp(), [condition] if not self.point.lanes:
                return self._branch(op, self.value(condition))
        if op.dialect_name() not in ("arith", "math") or len(op.results) != 1 or not operands:
            raise UnsupportedError(f"{describe(op)} has no native code in this place")
        return [self._ramp_arithmetic(op, operands) or self._lanewise(op, operands)]

    def _made_safe(self, op: Operation, operands: list[Item]) -> list[Item]:
        if isinstance(op, tensor.ExtractOp | tensor.InsertOp):
            first = len(operands) - len(op.indices)
            shape = shape_of(op.operands[first - 1])
            return [*operands[:first], *map(self._within, op.indices, shape)]
        if not isinstance(op, DIVISIONS):
            return operands
        k, (x, y) = self.k, map(self.value, operands)
        if y.known not in (None, 0, -1):
            return operands
        k.require(is_safe := k.compare("ne", y, 0), f"{self.place}: an integer is divided by zero")
        if isinstance(op, arith.DivSIOp | arith.RemSIOp) and x.dtype != BOOL:
            # The CPU traps on the one quotient that overflows, and gives the same bits for 1.
            is_safe &= k.compare("ne", x, integer_range(x.dtype)[0]) | k.compare("ne", y, -1)
        return [x, k.select(is_safe, y, 1)]

    def _within(self, index: SSAValue, extent: Dim) -> Item:
        loop = index.owner
        if isinstance(loop, linalg.IndexOp) and self.extents[loop.dim.value.data] == extent:
            return self.items[index]
        position = self.value(self.items[index])
        is_inside = (position >= 0) & (position < extent)
        self.k.require(is_inside, f"{self.place}: an index is out of range")
        return self.k.select(is_inside, position, 0)

    def _branch(self, op: scf.IfOp, condition: Element) -> list[Item]:
        results = [self.k.variable(self.k.constant(0, dtype_of(x))) for x in op.results]
        for region, is_taken in zip(op.regions, (condition, condition ^ 1), strict=True):
            with self.k.when(is_taken):
                yielded = self.run(region.block, []) if region.blocks else []
                for result, item in zip(results, yielded, strict=True):
                    result.value = self.value(item)
        return [result.value for result in results]

    def _lanewise(self, op: Operation, operands: list[Item]) -> Element:
        values = [self.value(operand) for operand in operands]
        return self.k.emit(type(op), values, dtype_of(op.results[0]), **op.properties)

    def _as_ramp(self, item: Item) -> Ramp | None:
        if isinstance(item, Element) and item.dtype == I64 and not lanes_of(item):
            return Ramp(self.k.position(item), 0)
        return item if isinstance(item, Ramp) else None

    def _ramp_arithmetic(self, op: Operation, operands: list[Item]) -> Ramp | None:
        """Follow a loop's position through sums with constants and other positions."""
        if not any(isinstance(item, Ramp) for item in operands) or not all(
            isinstance(item, Ramp) or (isinstance(item, Element) and item.known is not None)
            for item in operands
        ):
            return None
        match op, [*map(self._as_ramp, operands)]:
            case arith.AddiOp(), [Ramp() as a, Ramp() as b]:
                return Ramp(a.start + b.start, a.step + b.step)
            case arith.SubiOp(), [Ramp() as a, Ramp() as b]:
                return Ramp(a.start - b.start, a.step - b.step)
            case arith.MuliOp(), [Ramp() as a, Ramp(int(factor), 0)]:
                return Ramp(a.start * factor, a.step * factor)
        return None

    def _position(self, item: Item) -> Position:
        if isinstance(item, Ramp):
            return item.start
        number = self.value(item)
        return self.k.position(number.to(I64) if number.known is None else number)

    def _extract(self, view: View, index: list[Item]) -> Element:
        offset, step, scattered = view.offset, 0, list[Element]()
        for item, stride in zip(index, view.strides, strict=True):
            if (ramp := self._as_ramp(item)) is None:
                scattered.append(self.value(item) * stride)
            else:
                offset, step = offset + ramp.start * stride, step + ramp.step * stride
        if scattered:
            return self.k.gather(view, sum(scattered, self.value(Ramp(offset, step))))
        line = View((self.point.lanes,), (step,), view.buffer, view.dtype, offset)
        return self.k.load(line, 0, lanes=self.point.lanes if step else 0)

    def _loop(self, op: scf.ForOp, operands: list[Item]) -> list[Item]:
        """A carried tensor is updated in place, which is right only if nothing else reads it."""
        start, stop, step = map(self._position, operands[:3])
        if not isinstance(step, int) or step <= 0:
            raise UnsupportedError(f"{describe(op)} needs a constant, positive step")
        carried = [
            x if isinstance(x, View) else self.k.variable(self.value(x)) for x in operands[3:]
        ]

        def current() -> list[Item]:
            return [x if isinstance(x, View) else x.value for x in carried]

        for position in self.k.loop(start, stop, step):
            counter, dtype = Ramp(position, 0), dtype_of(op.lb)
            counter = counter if dtype == I64 else self.value(counter).to(dtype)
            yielded = self.run(op.body.block, [counter, *current()])
            for slot, item in zip(carried, yielded, strict=True):
                if not isinstance(slot, View):
                    slot.value = self.value(item)
                elif slot is not item:
                    raise UnsupportedError(f"{describe(op)} must yield the tensors that it carries")
        return current()


@dataclass(frozen=True)
class LinalgBody:
    """The body of a `linalg.generic`, as that of a loop nest."""

    outside: Mapping[SSAValue, View | Dim]
    block: Block
    extents: Shape
    place: str | None

    def __call__(
        self, k: KernelBuilder, at: Point, read: list[Element], current: list[Element]
    ) -> list[Element]:
        code = ScalarCode(k, self.outside, self.place, at, self.extents)
        yielded = code.run(self.block, [*read, *current])
        return [code.value(item) for item in yielded] or [k.constant(0, BOOL)]


def run_sequentially(
    k: KernelBuilder,
    outside: Mapping[SSAValue, View | Dim],
    op: Operation,
    updated: Sequence[View],
    scalars: Sequence[View],
    place: str | None,
) -> None:
    """`updated` has the memory of the op's tensor operands, if it writes to them."""
    code, tensors = ScalarCode(k, outside, place), iter(updated)
    operands = [
        next(tensors) if updated and isinstance(x.type, TensorType) else code.items[x]
        for x in op.operands
    ]
    results = (x for x in code.rebuild(op, operands) if not isinstance(x, View))
    for result, view in zip(results, scalars, strict=True):
        k.store(code.value(result), view)
