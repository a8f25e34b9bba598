"""A kernel's specification: all that its generator may see, as plain, hashable data.

Equal specs give equal code, so a spec is the key for sharing a kernel between layers, for caching
its object code, and for sending it to a worker. A generator is handed objects that are made anew
from the spec, so it cannot depend on anything that the key leaves out.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import reduce
from operator import and_
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import xxhash
from xdsl.dialects import func
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import FLOATS, DType, Shape, dtype_of, storage_dtype
from itc_mlir.lowering.kernels.builder import Buffer, KernelBuilder
from itc_mlir.support.sizes import Axes, Expr, may_be_empty, symbol
from itc_mlir.support.targets import Target

Generator = Callable[..., None]
"""A module-level function of a `KernelBuilder`, and of dataclasses, views, ops and numbers."""

_LEAVES = (NoneType, int, Expr, float, str, frozenset, np.dtype, Attribute)


@dataclass(frozen=True)
class KernelSpec:
    digest: str
    """Of the other fields. It also tells apart what `==` does not, such as 0.0 and -0.0."""
    generator: Generator = field(compare=False)
    target: Target = field(compare=False)
    grid: Shape = field(compare=False)
    tasks: int = field(compare=False)
    axes: Axes = field(compare=False)
    arguments: Hashable = field(compare=False)
    serves_empty: bool = field(compare=False)

    @staticmethod
    def of(
        generator: Generator,
        target: Target,
        grid: Shape,
        tasks: int,
        axes: Axes,
        arguments: Sequence[object],
        serves_empty: bool = False,
    ) -> tuple["KernelSpec", list[Buffer]]:
        """The spec of `generator(k, *arguments)`, and the buffers to launch that kernel with."""
        assert isinstance(generator, FunctionType) and generator.__closure__ is None
        freezer = _Freezer()
        frozen = freezer.freeze(arguments)
        found = {name: max(1, axes.typical(symbol(name))) for name in axes.bounds}
        parts = target, grid, tasks, Axes({**axes.example, **found}), frozen, serves_empty
        text = repr((generator.__module__, generator.__qualname__, *parts))
        spec = KernelSpec(xxhash.xxh3_128_hexdigest(text.encode()), generator, *parts)
        return spec, list(freezer.buffers)

    def generate(self, name: str = "kernel") -> func.FuncOp:
        thawer = _Thawer()
        arguments = thawer.thaw(self.arguments)
        k = KernelBuilder(self.target, list(thawer.buffers.values()), self.axes)
        sizes = dict.fromkeys(b.size for b in thawer.buffers.values() if may_be_empty(b.size))
        filled = [k.number(size) > 0 for size in sizes if not self.serves_empty]
        with k.when(reduce(and_, filled) if filled else True):
            for _ in k.points(self.grid, self.tasks):
                self.generator(k, *arguments)
        return k.finish(name)


class _Buffer(NamedTuple):
    number: int
    size: int
    dtype: DType


class _Number(NamedTuple):
    """A constant of one element, which is compiled into the code."""

    data: bytes
    dtype: DType


class _Value(NamedTuple):
    number: int
    type: Attribute


class _Block(NamedTuple):
    arguments: tuple[_Value, ...]
    ops: tuple["_Op", ...]


class _Op(NamedTuple):
    kind: type[Operation]
    operands: tuple[_Value, ...]
    properties: tuple[tuple[str, Attribute], ...]
    blocks: tuple[_Block, ...]
    results: tuple[_Value, ...]
    location: LocationAttr | None


class _Record(NamedTuple):
    kind: type
    arguments: tuple[Any, ...]


class _Freezer:
    """Numbers buffers and values as they appear, so that repeated layers come out the same."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._values: dict[SSAValue, int] = {}

    def freeze(self, item: Any) -> Any:
        match item:
            case _ if isinstance(item, _LEAVES):
                return item
            case tuple() | list():
                return tuple(map(self.freeze, item))
            case Buffer() if item.is_number:
                return _Number(item.read().tobytes(), item.dtype)
            case Buffer():
                number = self.buffers.setdefault(item, len(self.buffers))
                return _Buffer(number, item.size, item.dtype)
            case SSAValue():
                return _Value(self._values.setdefault(item, len(self._values)), item.type)
            case Block():
                return _Block(self._define(item.args), self.freeze(list(item.ops)))
            case Operation():
                return _Op(
                    type(item),
                    self.freeze(list(item.operands)),
                    tuple(item.properties.items()),
                    self.freeze([block for region in item.regions for block in region.blocks]),
                    self._define(item.results),
                    item.location if _names_its_place(item) else None,
                )
            case Mapping():
                return _Record(dict, (self.freeze(list(item.items())),))
            case _ if is_dataclass(item):
                seen = [getattr(item, each.name) for each in fields(item) if each.compare]
                return _Record(type(item), self.freeze(seen))
        raise TypeError(f"a kernel's spec cannot hold a {type(item).__name__}")

    def _define(self, values: Sequence[SSAValue]) -> tuple[_Value, ...]:
        assert self._values.keys().isdisjoint(values), "an op must come before its results' uses"
        return self.freeze(list(values))


class _Thawer:
    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self._values: dict[_Value, SSAValue] = {}
        self._outside = Block()

    def thaw(self, item: Any) -> Any:
        match item:
            case _Buffer(number, size, dtype):
                return self.buffers.setdefault(number, Buffer(size, dtype))
            case _Number(data, dtype):
                return Buffer(1, dtype, lambda: np.frombuffer(data, storage_dtype(dtype)))
            case _Value():
                if item not in self._values:
                    self._values[item] = self._outside.insert_arg(item.type, 0)
                return self._values[item]
            case _Block(arguments, ops):
                block = Block(arg_types=[argument.type for argument in arguments])
                self._values.update(zip(arguments, block.args, strict=True))
                block.add_ops(self.thaw(ops))
                return block
            case _Op():
                op = item.kind.create(
                    operands=self.thaw(item.operands),
                    properties=dict(item.properties),
                    regions=[Region(block) for block in self.thaw(item.blocks)],
                    result_types=[result.type for result in item.results],
                    location=item.location,
                )
                self._values.update(zip(item.results, op.results, strict=True))
                return op
            case _Record(kind, arguments):
                return kind(*self.thaw(arguments))
            case tuple():
                return tuple(map(self.thaw, item))
        return item


def _names_its_place(op: Operation) -> bool:
    """Whether an epilogue's op has a run-time check, whose message must name the right layer."""
    divides = isinstance(op, itc.DivOp | itc.RemOp) and dtype_of(op.result) not in FLOATS
    return divides or isinstance(op, itc.CheckIndexOp)
