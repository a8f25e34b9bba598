"""Emits the code that evaluates dynamic sizes and lays out a call's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from itc_mlir.lowering.llvm.function import Function, Operand, Type, splat
from itc_mlir.runtime.memory import aligned
from itc_mlir.support.sizes import Axes, Dim, fold, least_size, symbol
from itc_mlir.support.targets import Target

I64 = Type("i64")
_BIT, _POINTER = Type("i1"), Type("ptr")
_MOST_BYTES = 1 << 46
NO_MEMORY = -1
"""What `itc_team_fit` returns if the call's memory cannot be had."""


def emit_size(f: Function, dim: Dim, load: Callable[[str], Operand]) -> Operand:
    return fold(dim, lambda x: load(x) if isinstance(x, str) else splat(x, I64), _arithmetic(f))


def _arithmetic(f: Function, overflows: list[Operand] | None = None) -> Callable[..., Operand]:
    def apply(function: str, a: Operand, b: Operand) -> Operand:
        if function in ("min", "max"):
            return f.pure_call(f"llvm.s{function}.i64", I64, a, b)
        if function == "floordiv":
            b = b if b.name.isdigit() else apply("max", b, splat(1, I64))
            below = f.binary(
                "and", f.binary("ashr", a, splat(63, I64)), f.binary("sub", b, splat(1, I64))
            )
            return f.binary("sdiv", f.binary("sub", a, below), b)
        if overflows is None:
            return f.binary(function, a, b)
        both = f.pure_call(f"llvm.s{function}.with.overflow.i64", Type("{ i64, i1 }"), a, b)
        overflows.append(f.compute(_BIT, f"extractvalue {both}, 1"))
        return f.compute(I64, f"extractvalue {both}, 0")

    return apply


class CheckedSizes:
    """Evaluates expressions of sizes that the caller supplied, and checks for overflow."""

    def __init__(self, f: Function, axes: Axes, values: Sequence[Operand]) -> None:
        self._f, self._axes = f, axes
        self._values = dict(zip(axes.example, values, strict=True))
        self._overflows = list[Operand]()
        self.apply = _arithmetic(f, self._overflows)

    def __call__(self, dim: Dim) -> Operand:
        values = self._values
        return fold(dim, lambda x: values[x] if isinstance(x, str) else splat(x, I64), self.apply)

    def verdict(self, first_failure: int, byte_counts: Sequence[Operand] = ()) -> Operand:
        """0, or the number of the first of `checks` to fail, or NO_MEMORY for too large a size."""
        f, code = self._f, Type("i32")
        margins = [self(margin) for margin in checks(self._axes)]
        too_large = [f.compute(_BIT, f"icmp ugt {count}, {_MOST_BYTES}") for count in byte_counts]
        faults = [(flag, NO_MEMORY) for flag in dict.fromkeys([*self._overflows, *too_large])]
        for number, margin in reversed(list(enumerate(margins, first_failure))):
            faults.append((f.compute(_BIT, f"icmp slt {margin}, 0"), number))
        result = splat(0, code)
        for flag, number in faults:
            result = f.assign(code, f"select {flag}, i32 {number}, {result}")
        return result


def checks(axes: Axes) -> list[Dim]:
    return [*(symbol(name) - least_size(name) for name in axes.example), *axes.conditions]


@dataclass(frozen=True)
class Layout:
    """The memory layout of a call with dynamic shapes."""

    axes: Axes
    first_size: int
    """The slot of the first symbol. The others follow it."""
    first_buffer: int
    buffers: Sequence[tuple[int, Dim, Sequence[int]]]
    """From the lowest in the arena: its number, its bytes, and the buffers that lie below it."""
    others: Sequence[Dim]
    """The bytes of the inputs and outputs."""
    scratch: Sequence[Dim]
    first_failure: int

    def function(self, target: Target) -> tuple[str, set[str]]:
        """Return `itc_team_fit`, which checks sizes and places buffers, and its declarations."""
        f = Function(target)

        def slot(number: int) -> Operand:
            return f.assign(_POINTER, f"getelementptr i64, ptr %slots, i64 {number}")

        numbers = range(self.first_size, self.first_size + len(self.axes.example))
        size = CheckedSizes(f, self.axes, [f.assign(I64, f"load i64, {slot(n)}") for n in numbers])

        def largest(values: Sequence[Operand]) -> Operand:
            return reduce(partial(size.apply, "max"), values, splat(0, I64))

        starts, ends = dict[int, Operand](), dict[int, Operand]()
        for number, count, below in self.buffers:
            starts[number] = largest([ends[other] for other in below])
            # In a branch that the call does not take, a size may be negative.
            taken = largest([size(aligned(count))])
            ends[number] = size.apply("add", starts[number], taken)
        arena = largest(list(dict.fromkeys(ends.values())))
        scratch = largest([size(aligned(count)) for count in self.scratch])
        verdict = size.verdict(self.first_failure, [arena, scratch, *map(size, self.others)])
        f.add(f"br {f.assign(_BIT, f'icmp eq {verdict}, 0')}, label %reserve, label %refuse")
        f.start_block("reserve")
        base = f.assign(_POINTER, f"call ptr @itc_team_reserve(ptr %team, {arena}, {scratch})")
        for number, start in starts.items():
            address = f.assign(_POINTER, f"getelementptr i8, {base}, {start}")
            f.add(f"store {address}, {slot(self.first_buffer + number)}")
        is_null = f.assign(_BIT, f"icmp eq {base}, null")
        f.add(f"ret {f.assign(Type('i32'), f'select {is_null}, i32 {NO_MEMORY}, i32 0')}")
        f.start_block("refuse")
        f.add(f"ret {verdict}")
        head = "define i32 @itc_team_fit(ptr %team, ptr %slots) nounwind {\nentry:"
        return "\n".join([head, *f.lines, "}"]), f.declarations
