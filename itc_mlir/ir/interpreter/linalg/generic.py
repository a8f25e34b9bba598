"""`linalg.generic` and the named ops. A body runs on whole tiles of the iteration space at once."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects.structured import StructuredOp, loop_extents, reduced_loops
from itc_mlir.dialects.types import BOOL, I64, Array, Shape
from itc_mlir.ir.interpreter.execution import semantics, values_read
from itc_mlir.ir.interpreter.linalg.iteration import Tile, in_tile, over_loops, tiles
from itc_mlir.ir.interpreter.linalg.routine import Routine
from itc_mlir.ir.interpreter.numerics import multiply_matrices, reduce

# The elements that all of a body's values may hold together.
_MOST_ELEMENTS = 1 << 23
_FEWEST_POINTS = 1 << 10

_SUMS, _PRODUCTS = (arith.AddfOp, arith.AddiOp), (arith.MulfOp, arith.MuliOp)
_COMBINERS: dict[type[Operation], np.ufunc] = {
    **dict.fromkeys(_SUMS, np.add),
    **dict.fromkeys(_PRODUCTS, np.multiply),
    **dict.fromkeys((arith.MaximumfOp, arith.MaxSIOp, arith.MaxUIOp), np.maximum),
    **dict.fromkeys((arith.MinimumfOp, arith.MinSIOp, arith.MinUIOp), np.minimum),
}
_UNSIGNED = (arith.MaxUIOp, arith.MinUIOp)


@semantics.register
def _generic(op: StructuredOp, *inputs: Array) -> tuple[Array, ...]:
    outside = dict(zip(values_read(op), inputs, strict=True))
    extents = loop_extents(op)
    results = [np.array(outside[output], order="C") for output in op.outputs]
    if 0 not in extents:
        _Nest(op, extents, outside, results).run()
    return tuple(results)


class _Nest:
    """One execution of a generic, which writes into `results`."""

    def __init__(
        self,
        op: StructuredOp,
        extents: Shape,
        outside: Mapping[SSAValue, Array],
        results: Sequence[Array],
    ) -> None:
        self.extents, self.outside, block = extents, outside, op.body.block
        self.reduced, self.maps = reduced_loops(op), op.get_indexing_maps().data
        arrays = [*(outside[value] for value in op.inputs), *results]
        self.views: dict[SSAValue, Array] = {
            argument: over_loops(op, array, map_.data, extents)
            for argument, array, map_ in zip(block.args, arrays, self.maps, strict=True)
        }
        self.accumulators = block.args[len(op.inputs) :]
        self.ops: list[Operation] = []
        for inner in block.ops:
            if isinstance(inner, linalg.IndexOp):
                loop = inner.dim.value.data
                shape = [n if axis == loop else 1 for axis, n in enumerate(extents)]
                self.views[inner.result] = np.arange(extents[loop], dtype=I64).reshape(shape)
            else:
                self.ops.append(inner)
        self.yielded = self.ops.pop().operands
        self.loops_of = self._dependences()

    def run(self) -> None:
        combiner = self._combiner()
        if combiner is None:
            self._step_through()
            return
        (term,) = (value for value in combiner.operands if value is not self.accumulators[0])
        product = term.owner
        if isinstance(combiner, _SUMS) and isinstance(product, _PRODUCTS) and self._shares(product):
            self._contract(combiner, product)
        else:
            self._reduce(combiner, term)

    def _step_through(self) -> None:
        """Right for any body, but it takes the points of a reduction one at a time."""
        for tile, values in self._evaluate(self.yielded, [], self.reduced):
            # One result may be another's old contents.
            values = [np.array(value) for value in values] if len(values) > 1 else values
            for accumulator, value in zip(self.accumulators, values, strict=True):
                in_tile(self.views[accumulator], tile)[...] = value

    def _reduce(self, combiner: Operation, term: SSAValue) -> None:
        function = _COMBINERS[type(combiner)]
        for tile, (terms,) in self._evaluate([term], [combiner]):
            total = in_tile(self.views[self.accumulators[0]], tile)
            terms = np.broadcast_to(terms, [part.stop - part.start for part in tile])
            if isinstance(combiner, _UNSIGNED):
                total, terms = (x.view(f"u{x.itemsize}") for x in (total, terms))
            function(total, reduce(function, terms, self.reduced), out=total)

    def _contract(self, combiner: Operation, product: Operation) -> None:
        for tile, (lhs, rhs) in self._evaluate(product.operands, [combiner, product]):
            total = in_tile(self.views[self.accumulators[0]], tile)
            total += _sum_of_products(lhs, rhs, self.reduced)

    def _evaluate(
        self, wanted: Sequence[SSAValue], skipped: Sequence[Operation], single: Sequence[int] = ()
    ) -> Iterator[tuple[Tile, list[Array]]]:
        """Run the body but for `skipped`, and give the `wanted` values of each tile."""
        ops = [op for op in self.ops if op not in skipped]
        routine = Routine([*self.outside, *self.views], ops, wanted)
        held = [*wanted, *self.accumulators, *(value for op in ops for value in op.results)]
        footprints = dict.fromkeys(self.loops_of.get(value, frozenset()) for value in held)
        limit = max(_FEWEST_POINTS, _MOST_ELEMENTS // (len(held) or 1))
        for tile in tiles(self.extents, footprints, limit, single):
            parts = (in_tile(view, tile) for view in self.views.values())
            yield tile, routine(*self.outside.values(), *parts)

    def _dependences(self) -> dict[SSAValue, frozenset[int]]:
        """The loops along which each of the body's values varies."""
        loops_of = {
            value: frozenset(loop for loop, extent in enumerate(view.shape) if extent > 1)
            for value, view in self.views.items()
        }
        for op in self.ops:
            loops = frozenset[int]().union(*(loops_of.get(value, ()) for value in op.operands))
            loops_of.update(dict.fromkeys(op.results, loops))
        return loops_of

    def _combiner(self) -> Operation | None:
        """The op of a body that ends in `yield combine(accumulator, term)`."""
        if not self.reduced or len(self.yielded) != 1 or not self.yielded[0].has_one_use():
            return None
        op, (accumulator,) = self.yielded[0].owner, self.accumulators
        if not isinstance(op, Operation) or type(op) not in _COMBINERS:
            return None
        # NumPy's arithmetic on `bool` is not that of `i1`.
        if self.views[accumulator].dtype == BOOL and not isinstance(op, _UNSIGNED):
            return None
        return op if accumulator.has_one_use() and accumulator in op.operands else None

    def _shares(self, product: Operation) -> bool:
        """Whether both factors run along every reduction loop, as in a matrix product."""
        summed = {loop for loop in self.reduced if self.extents[loop] > 1}
        factors = (self.loops_of.get(value, frozenset()) for value in product.operands)
        shared = all(loops and summed <= loops for loops in factors)
        return shared and product in self.ops and product.results[0].has_one_use()


def _sum_of_products(lhs: Array, rhs: Array, summed: Sequence[int]) -> Array:
    """`(lhs * rhs).sum(summed, keepdims=True)` as one batch of matrix products."""
    kept = [axis for axis in range(lhs.ndim) if axis not in summed]
    batch = [axis for axis in kept if lhs.shape[axis] == rhs.shape[axis]]
    rows = [axis for axis in kept if lhs.shape[axis] > rhs.shape[axis]]
    columns = [axis for axis in kept if lhs.shape[axis] < rhs.shape[axis]]

    def matrices(x: Array, own: list[int], absent: list[int]) -> Array:
        extents = [prod(x.shape[axis] for axis in axes) for axes in (batch, own, summed)]
        return x.transpose(*batch, *own, *summed, *absent).reshape(extents)

    left, right = matrices(lhs, rows, columns), matrices(rhs, columns, rows)
    sums = multiply_matrices(left, right.swapaxes(1, 2), lhs.dtype)
    order = [*batch, *rows, *columns, *summed]
    shape = [max(lhs.shape[axis], rhs.shape[axis]) if axis in kept else 1 for axis in order]
    return sums.reshape(shape).transpose(np.argsort(order))
