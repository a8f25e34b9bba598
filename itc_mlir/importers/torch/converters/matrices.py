"""Determinants, inverses, factorizations and linear systems of small matrices.

Each is a loop that eliminates one column in each round, for the whole batch at once.
"""

from collections.abc import Callable, Sequence

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import broadcast_shape
from itc_mlir.dialects.types import I32, I64
from itc_mlir.importers.graph.control import repeat, require
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts

_LARGEST = 32
"""Beyond this, LAPACK's blocked algorithms are far faster."""


def _rounds(count: int, carried: Sequence[Value], step: Callable[..., list[Value]]) -> list[Value]:
    """`step` first gets the round's number, as a vector of one."""
    refuse_if(count > _LARGEST, f"its matrix is larger than {_LARGEST} by {_LARGEST}")
    if any(x.size == 0 for x in carried):
        return list(carried)
    return repeat(0, count, carried, lambda k, *values: step(k.reshape([1]), *values))


def _transposed(x: Value) -> Value:
    return x.move_axis(-1, -2)


def _on_diagonal(x: Value) -> Value:
    return x.positions(-2).eq(x.positions(-1))


def _diagonal(x: Value) -> Value:
    """As a row."""
    return x.where(_on_diagonal(x), 0).reduce("sum", [-2]).slice(-1, 0, x.shape[-2])


def _batched_like(b: Value, a: Value) -> Value:
    return b.broadcast([*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]])


def _swapped(x: Value, k: Value, other: Value) -> Value:
    """Row `k` changes places with each matrix's `other` row."""
    rows = x.positions(-2)
    chosen = x.where(rows.eq(other), 0).reduce("sum", [-2])
    return chosen.where(rows.eq(k), x.gather(k, -2).where(rows.eq(other), x))


def _factorized(a: Value, pivoting: bool = True) -> tuple[Value, Value]:
    """L and U in one matrix, and a row that tells which row each round swapped in."""
    refuse_if(not pivoting, "PyTorch has no LU without pivoting on the CPU")
    rows, columns, count = a.positions(-2), a.positions(-1), min(a.shape[-2:])

    def eliminate(k: Value, a: Value, pivots: Value) -> list[Value]:
        sizes = abs(a.gather(k, -1)).where(rows >= k, -1)
        best = a.builder.add(itc.ArgReduceOp, "max", sizes, a.rank - 2)
        a = _swapped(a, k, best)
        row, column = a.gather(k, -2), a.gather(k, -1)
        factors = (column / (pivot := row.gather(k, -1))).where(pivot.ne(0), column)
        below = factors.where(columns.eq(k), (a - factors * row).where(columns > k, a))
        return [below.where(rows > k, a), best.where(pivots.positions(-1).eq(k), pivots)]

    none = a.builder.constant(0, I64).broadcast([*a.shape[:-2], 1, count])
    lu, pivots = _rounds(count, [a, none], eliminate)
    return lu, pivots


def _permuted(x: Value, pivots: Value, backwards: bool = False) -> Value:
    def swap(k: Value, x: Value) -> list[Value]:
        k = pivots.shape[-1] - 1 - k if backwards else k
        return [_swapped(x, k, pivots.gather(k, -1))]

    return x if pivots.size == 0 else _rounds(pivots.shape[-1], [_batched_like(x, pivots)], swap)[0]


def _substituted(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """Solves a triangular system. The other triangle of `a` may hold anything."""
    rows, count = b.positions(-2), a.shape[-1]

    def solve_row(k: Value, b: Value) -> list[Value]:
        k = count - 1 - k if upper else k
        column, row = a.gather(k, -1), b.gather(k, -2)
        row = row if unit else row / column.gather(k, -2)
        return [row.where(rows.eq(k), (b - column * row).where(rows < k if upper else rows > k, b))]

    return _rounds(count, [_batched_like(b, a)], solve_row)[0]


def _solved(lu: Value, pivots: Value, b: Value, transposed: bool = False) -> Value:
    if not transposed:
        return _substituted(lu, _substituted(lu, _permuted(b, pivots), False, unit=True), True)
    lu = _transposed(lu)
    return _permuted(_substituted(lu, _substituted(lu, b, False), True, unit=True), pivots, True)


def _identity(a: Value) -> Value:
    return a.like(_on_diagonal(a)).broadcast(a.shape)


def _status(is_bad: Value, checked: bool, call: Call) -> Value:
    """LAPACK's `info`: the first bad place of each row, counted from 1, or else 0."""
    count = is_bad.shape[-1]
    first = (is_bad.positions(-1) + 1).where(is_bad, count + 1).pad(-1, 0, 1, count + 1)
    status = first.reduce("min", [-1]).fmod(count + 1).reshape(is_bad.shape[:-2]).cast(I32)
    if checked:
        check_errors(call, status, call.name, is_matrix=True)
    return status


@converts("_linalg_check_errors")
def check_errors(call: Call, status: Value, function: str, *, is_matrix: bool) -> None:
    failures = status.ne(0).cast(I64).reduce("sum", range(status.rank))
    require(failures.eq(0), f"{function}: a matrix is singular, or not positive definite")


def _numbered(pivots: Value) -> Value:
    return (pivots + 1).reshape([*pivots.shape[:-2], pivots.shape[-1]]).cast(I32)


def _from_numbered(pivots: Value) -> Value:
    return pivots.cast(I64).reshape([*pivots.shape[:-1], 1, pivots.shape[-1]]) - 1


@converts("linalg_lu_factor_ex")
def lu_factor(call: Call, a: Value, *, pivot: bool, check_errors: bool) -> list[Value]:
    lu, pivots = _factorized(a, pivot)
    return [lu, _numbered(pivots), _status(_diagonal(lu).eq(0), check_errors, call)]


@converts("linalg_lu")
def lu(call: Call, a: Value, *, pivot: bool) -> list[Value]:
    packed, pivots = _factorized(a, pivot)
    return lu_unpack(call, packed, _numbered(pivots), True, True)


@converts("lu_unpack")
def lu_unpack(call: Call, lu: Value, pivots: Value, data: bool, order: bool) -> list[Value]:
    rows, columns, count = lu.positions(-2), lu.positions(-1), min(lu.shape[-2:])
    lower = lu.where(rows > columns, _on_diagonal(lu)).narrow(-1, 0, count)
    upper, nothing = lu.where(rows <= columns, 0).narrow(-2, 0, count), lu.like(0).broadcast([0])
    square = lu.like(0).broadcast([*lu.shape[:-1], lu.shape[-2]])
    swaps = _permuted(_identity(square), _from_numbered(pivots), True) if order else nothing
    return [swaps, *((lower, upper) if data else (nothing, nothing))]


@converts("_linalg_det _linalg_slogdet")
def determinant(call: Call, a: Value) -> list[Value | None]:
    lu, pivots = _factorized(a)
    factors = _diagonal(lu).where(pivots.eq(pivots.positions(-1)), -_diagonal(lu))
    if call.name == "_linalg_det":
        return [factors.reduce("prod", [-1]).reshape(call.shape), None, None]
    sign = (a.like(factors > 0) - (factors < 0)).reduce("prod", [-1])
    logarithm = abs(factors).apply(itc.LogOp).reduce("sum", [-1])
    return [sign.reshape(call.shape), logarithm.reshape(call.shape), None, None]


@converts("linalg_inv_ex")
def inverse(call: Call, a: Value, *, check_errors: bool) -> list[Value]:
    lu, pivots = _factorized(a)
    return [_solved(lu, pivots, _identity(a)), _status(_diagonal(lu).eq(0), check_errors, call)]


@converts("_linalg_solve_ex")
def solve(call: Call, a: Value, b: Value, *, left: bool, check_errors: bool) -> list[Value | None]:
    lu, pivots = _factorized(a)
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    columns = b.reshape([*b.shape, 1]) if is_vector else b
    x = lu_solve(call, lu, _numbered(pivots), columns, left=left, adjoint=False)
    return [x.reshape(call.shape), None, None, _status(_diagonal(lu).eq(0), check_errors, call)]


@converts("linalg_lu_solve")
def lu_solve(call: Call, lu: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    x = _solved(lu, _from_numbered(pivots), b if left else _transposed(b), adjoint == left)
    return x if left else _transposed(x)


@converts("linalg_solve_triangular")
def solve_triangular(
    call: Call, a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    if left:
        return _substituted(a, b, upper, unitriangular)
    return _transposed(_substituted(_transposed(a), _transposed(b), not upper, unitriangular))


@converts("triangular_solve")
def triangular_solve(
    call: Call, b: Value, a: Value, upper: bool, transposed: bool, unit: bool
) -> list[Value]:
    x = _substituted(_transposed(a) if transposed else a, b, upper != transposed, unit)
    return [x, _batched_like(a, b)]


@converts("linalg_cholesky_ex")
def cholesky_with_status(call: Call, a: Value, *, upper: bool, check_errors: bool) -> list[Value]:
    rows, columns = a.positions(-2), a.positions(-1)

    def eliminate(k: Value, a: Value) -> list[Value]:
        column = a.gather(k, -1)
        column = column / column.gather(k, -2).apply(itc.SqrtOp)
        rest = (a - column * _transposed(column)).where(columns > k, a)
        return [column.where(columns.eq(k), rest)]

    (lower,) = _rounds(a.shape[-1], [_transposed(a) if upper else a], eliminate)
    lower = lower.where(rows >= columns, 0)
    status = _status(~(_diagonal(lower) > 0), check_errors, call)
    return [_transposed(lower) if upper else lower, status]


@converts("cholesky")
def cholesky(call: Call, a: Value, upper: bool) -> Value:
    return cholesky_with_status(call, a, upper=upper, check_errors=True)[0]


@converts("cholesky_solve")
def cholesky_solve(call: Call, b: Value, factor: Value, upper: bool) -> Value:
    lower = _transposed(factor) if upper else factor
    return _substituted(_transposed(lower), _substituted(lower, b, False), True)


@converts("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Value, upper: bool) -> Value:
    _status(_diagonal(factor).eq(0), True, call)
    return cholesky_solve(call, _identity(factor), factor, upper)
