"""One LLVM function under construction: its lines, and the LLVM name of each SSA value."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from xdsl.dialects.builtin import IntegerType, MemRefType, VectorType
from xdsl.ir import Attribute, SSAValue

from itc_mlir.dialects.types import BF16, F16, F32, F64, dtype_of, shape_of
from itc_mlir.support.sizes import Dim
from itc_mlir.support.targets import Target

# bfloat16 is only moved and converted by hand, and LLVM would call a library even for that.
_FLOAT_TYPES = {F16: "half", BF16: "i16", F32: "float", F64: "double"}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """The type's part in an overloaded intrinsic's name."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)


@dataclass(frozen=True)
class Operand:
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class Function:
    target: Target
    failures: list[str] = field(default_factory=list)
    """The messages of its run-time checks."""
    declarations: set[str] = field(default_factory=set)
    buffer_count: int = 0
    lines: list[str] = field(default_factory=list)
    values: dict[SSAValue, Operand] = field(default_factory=dict)
    label: str = "entry"
    scratch_bytes: Dim = 0
    symbols: list[str] = field(default_factory=list)
    """The sizes that it reads."""
    _numbers: count = field(default_factory=count)
    _types: dict[int, Type] = field(default_factory=dict)
    _computed: dict[tuple[str, str], Operand] = field(default_factory=dict)

    def __getitem__(self, value: SSAValue) -> Operand:
        return self.values[value]

    def type_of(self, value: SSAValue) -> Type:
        # Hashing a type is slow, and a kernel's types outlive this function.
        if id(value.type) not in self._types:
            self._types[id(value.type)] = llvm_type(value.type)
        return self._types[id(value.type)]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, type_: Type, instruction: str) -> Operand:
        result = Operand(type_, self.fresh("%v"))
        self.add(f"{result.name} = {instruction}")
        return result

    def compute(self, type_: Type, instruction: str) -> Operand:
        """Like `assign`, for an instruction without effects that the block may already have."""
        key = (self.label, instruction)
        if key not in self._computed:
            self._computed[key] = self.assign(type_, instruction)
        return self._computed[key]

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def binary(self, instruction: str, lhs: Operand, rhs: Operand) -> Operand:
        return self.compute(lhs.type, f"{instruction} {lhs}, {rhs.name}")

    def convert(self, instruction: str, x: Operand, type_: Type) -> Operand:
        return x if x.type == type_ else self.compute(type_, f"{instruction} {x} to {type_}")

    def call(self, name: str, type_: Type, *arguments: Operand) -> Operand:
        self.declarations.add(
            f"declare {type_} @{name}({', '.join(str(a.type) for a in arguments)})"
        )
        call = f"call {type_} @{name}({', '.join(map(str, arguments))})"
        if type_.element != "void":
            return self.assign(type_, call)
        self.add(call)
        return Operand(type_, "")

    def pure_call(self, name: str, type_: Type, *arguments: Operand) -> Operand:
        key = (self.label, f"{name}{arguments}")
        if key not in self._computed:
            self._computed[key] = self.call(name, type_, *arguments)
        return self._computed[key]

    def shuffle(self, first: Operand, second: Operand, picks: Sequence[int]) -> Operand:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        type_ = Type(first.type.element, len(picks))
        return self.compute(type_, f"shufflevector {first}, {second}, {mask}")

    def resized(self, x: Operand, lanes: int, start: int = 0) -> Operand:
        """`lanes` lanes of `x` from `start`. Past its end they are zero."""
        if (start, lanes) == (0, x.type.lanes):
            return x
        picks = [min(lane, x.type.lanes) for lane in range(start, start + lanes)]
        return self.shuffle(x, Operand(x.type, "zeroinitializer"), picks)

    def concat(self, first: Operand, second: Operand) -> Operand:
        a, b = first.type.lanes, second.type.lanes
        width = max(a, b)
        picks = [*range(a), *range(width, width + b)]
        return self.shuffle(self.resized(first, width), self.resized(second, width), picks)


def llvm_type(type_: Attribute) -> Type:
    if isinstance(type_, MemRefType):
        return Type("ptr")
    if isinstance(type_, VectorType):
        return Type(llvm_type(type_.element_type).element, shape_of(type_)[0])
    if isinstance(type_, IntegerType):
        return Type(f"i{type_.width.data}")
    return Type(_FLOAT_TYPES.get(dtype_of(type_), "i64"))


def literal(number: float, type_: Attribute) -> str:
    dtype = dtype_of(type_)
    if dtype == BF16:
        return str(np.asarray(number, BF16).view(np.int16))
    if dtype in _FLOAT_TYPES:
        return f"0x{struct.pack('>d', number).hex().upper()}"
    return ("true" if number else "false") if dtype == np.bool_ else str(int(number))


def splat(number: int | str, type_: Type) -> Operand:
    return Operand(type_, f"splat ({type_.element} {number})" if type_.lanes else str(number))
