"""A block of scalar ops, prepared once so that it can run many times."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, singledispatch
from typing import Any

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects.types import Array
from itc_mlir.ir.interpreter.execution import semantics, values_read

Function = Callable[..., Any]


@singledispatch
def function_of(op: Operation) -> Function:
    """What `semantics` does for this op, with all that does not depend on the operands done."""
    return partial(semantics, op)


def prepares(*op_types: type[Operation]) -> Callable[[Function], Function]:
    """Register a function from an op to its `Function`, for routines and for lone ops alike."""

    def register(prepare: Function) -> Function:
        for op_type in op_types:
            function_of.register(op_type, prepare)
            semantics.register(op_type, lambda op, *operands: prepare(op)(*operands))
        return prepare

    return register


class Routine:
    """Computes `results` from `arguments` through `ops`, on scalars or on arrays that broadcast."""

    def __init__(
        self, arguments: Sequence[SSAValue], ops: Iterable[Operation], results: Sequence[SSAValue]
    ) -> None:
        slots = {value: slot for slot, value in enumerate(arguments)}
        self._steps: list[tuple[Function, list[int]]] = []
        for op in ops:
            self._steps.append((function_of(op), [slots[value] for value in values_read(op)]))
            slots.update({value: len(slots) + result for result, value in enumerate(op.results)})
        self._results = [slots[value] for value in results]

    def __call__(self, *arguments: Array) -> list[Array]:
        values = list(arguments)
        for function, slots in self._steps:
            result = function(*[values[slot] for slot in slots])
            values += result if isinstance(result, tuple) else (result,)
        return [values[slot] for slot in self._results]
