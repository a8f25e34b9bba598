"""Generates a kernel once for all the layers that need the same one.

A deep model repeats a few kernels hundreds of times, and generating each anew would be most of its
compile time.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import FLOATS, Shape, dtype_of
from itc_mlir.lowering.kernels.builder import Buffer, KernelBuilder
from itc_mlir.lowering.kernels.planner import KernelPlanner


def launch_shared(
    program: KernelPlanner,
    kind: str,
    grid: Shape,
    generate: Callable[..., None],
    *arguments: object,
    multiply_adds: int = 0,
    integer: bool = False,
) -> None:
    """Launch the kernel that `generate(k, *arguments)` builds, which may depend on nothing else."""
    outline = _Outline()
    key = (kind, grid, generate, outline.of(arguments))
    if key not in program.shared:
        k = KernelBuilder(program.target, grid)
        generate(k, *arguments)
        program.shared[key] = program.define(kind, k), [outline.buffers[b] for b in k.buffers]
    name, order = program.shared[key]
    buffers = list(outline.buffers)
    program.launch(name, grid, [buffers[number] for number in order], multiply_adds, integer)


class _Outline:
    """Describes all that a generator can see, with buffers and values numbered as they appear."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._values: dict[SSAValue, int] = {}

    def of(self, item: Any) -> Hashable:
        match item:
            case Buffer():
                # A constant of one element is compiled into the code.
                inlined = item.array.tobytes() if item.array is not None and item.size == 1 else b""
                number = self.buffers.setdefault(item, len(self.buffers))
                return number, item.size, item.dtype, inlined
            case SSAValue():
                return self._values.setdefault(item, len(self._values)), item.type
            case Operation():
                place = item.location if _names_its_place(item) else None
                values = self.of([*item.operands, *item.results])
                return item.name, tuple(item.properties.items()), values, place
            case Mapping():
                return self.of(list(item.items()))
            case tuple() | list():
                return tuple(map(self.of, item))
            case _ if is_dataclass(item):
                return type(item), *(self.of(getattr(item, field.name)) for field in fields(item))
        return item


def _names_its_place(op: Operation) -> bool:
    """Whether an epilogue's op has a run-time check, whose message must name the right layer."""
    divides = isinstance(op, itc.DivOp | itc.RemOp) and dtype_of(op.result) not in FLOATS
    return divides or isinstance(op, itc.CheckIndexOp)
