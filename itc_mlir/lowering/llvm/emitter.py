"""Turns one kernel's scf, vector, memref and arith ops into LLVM IR, by table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, cf, func, memref, scf, vector
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, IndexType, IntegerAttr
from xdsl.dialects.utils.fast_math import FastMathFlag
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects import kernel
from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import dtype_of
from itc_mlir.lowering.llvm import intrinsics
from itc_mlir.lowering.llvm.function import Function, Operand, Type, literal, splat
from itc_mlir.lowering.llvm.sizes import emit_size
from itc_mlir.runtime.memory import aligned
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, lowest


def _table(dialect: str, pairs: str) -> dict[str, str]:
    """Op names to LLVM names, from `name:llvm_name`, or from `name` where the two are the same."""
    split = (pair.partition(":") for pair in pairs.split())
    return {f"{dialect}.{name}": llvm_name or name for name, _, llvm_name in split}


_BINARY = _table(
    "arith",
    "addi:add subi:sub muli:mul divsi:sdiv divui:udiv remsi:srem remui:urem andi:and ori:or "
    "xori:xor shli:shl shrsi:ashr shrui:lshr addf:fadd subf:fsub mulf:fmul divf:fdiv remf:frem",
)
_CONVERSIONS = _table(
    "arith",
    "extsi:sext extui:zext trunci:trunc extf:fpext truncf:fptrunc sitofp uitofp bitcast",
) | _table("vector", "bitcast")
_INTRINSICS = _table(
    "arith",
    "maxsi:smax maxui:umax minsi:smin minui:umin maximumf:maximum minimumf:minimum "
    "maxnumf:maxnum minnumf:minnum",
) | _table(
    "math",
    "absf:fabs sqrt fma floor ceil trunc roundeven round copysign exp log sin cos powf:pow ctpop",
)
_LIBM = _table("math", "erf expm1 log1p log2 log10 cbrt sinh cosh tanh")
_LIBM |= _table("math", "asin acos atan2 asinh acosh atanh")

_UNKNOWN_ROUNDS = 2
_POINTER, _I32 = Type("ptr"), Type("i32")
_Emitter = Callable[[Function, Any], Operand | None]
_EMITTERS: dict[str, _Emitter] = {}


def emit_kernel(f: Function, source: func.FuncOp) -> str:
    """The text of a kernel after its name, with the signature that `scheduler.ll` calls."""
    task, *buffers = source.args
    f.buffer_count = len(buffers)
    f.values[task] = Operand(Type("i64"), "%task")
    for position, buffer in enumerate(buffers):
        address = f.assign(_POINTER, f"getelementptr ptr, ptr %slots, {_argument(f, position)}")
        f.values[buffer] = f.assign(_POINTER, f"load ptr, {address}")
    _emit_block(f, source.body.block)
    signature = "(ptr %slots, ptr %arguments, i64 %task, ptr %scratch, ptr %failure) #0"
    return "\n".join([f"{signature} {{", "entry:", *f.lines, "  ret void", "}"])


def _argument(f: Function, position: int) -> Operand:
    entry = f.assign(_POINTER, f"getelementptr i32, ptr %arguments, i64 {position}")
    return f.assign(_I32, f"load i32, {entry}")


def _size(f: Function, dim: Dim) -> Operand:
    """A symbol's value lies in a slot, whose number follows the kernel's other arguments."""

    def load(name: str) -> Operand:
        f.symbols += [] if name in f.symbols else [name]
        position = f.buffer_count + 1 + f.symbols.index(name)
        entry = f.compute(_POINTER, f"getelementptr i32, ptr %arguments, i64 {position}")
        slot = f.compute(_I32, f"load i32, {entry}")
        address = f.compute(_POINTER, f"getelementptr i64, ptr %slots, {slot}")
        return f.compute(Type("i64"), f"load i64, {address}")

    return emit_size(f, dim, load)


def _emit_block(f: Function, block: Block) -> list[Operand]:
    """Emit a block's ops, and give what it yields."""
    for op in block.ops:
        if isinstance(op, scf.YieldOp | func.ReturnOp):
            return [f[operand] for operand in op.operands]
        name = _function_name(op)
        if name not in _EMITTERS:
            raise UnsupportedError(f"{describe(op)}: {name} has no native code")
        if (result := _EMITTERS[name](f, op)) is not None:
            f.values[op.results[0]] = result
    return []


def _function_name(op: Operation) -> str:
    return op.function.data if isinstance(op, kernel.LanewiseOp) else op.name


def _emits(*names: str) -> Callable[[_Emitter], _Emitter]:
    def register(emitter: _Emitter) -> _Emitter:
        _EMITTERS.update(dict.fromkeys(names, emitter))
        return emitter

    return register


def _operands(f: Function, op: Operation) -> list[Operand]:
    return [f[operand] for operand in op.operands]


@_emits("arith.constant")
def _constant(f: Function, op: arith.ConstantOp) -> Operand:
    type_ = f.type_of(op.results[0])
    if not isinstance(op.value, DenseIntOrFPElementsAttr):
        return Operand(type_, literal(op.value.value.data, op.result.type))  # pyright: ignore[reportAttributeAccessIssue]
    numbers = np.frombuffer(op.value.data.data, dtype_of(op.result)).tolist()
    lanes = (f"{type_.element} {literal(number, op.result.type)}" for number in numbers)
    return Operand(type_, f"<{', '.join(lanes)}>")


@_emits("itc.extent")
def _extent(f: Function, op: ExtentOp) -> Operand:
    return _opaque(f, _size(f, op.dim))


@_emits(*_BINARY)
def _binary(f: Function, op: Operation) -> Operand:
    instruction, flags = _BINARY[_function_name(op)], op.properties.get("fastmath")
    if isinstance(flags, arith.FastMathFlagsAttr) and FastMathFlag.ALLOW_CONTRACT in flags.data:
        instruction += " contract"
    elif isinstance(op.results[0].type, IndexType) and instruction in ("add", "mul"):
        instruction += " nsw"
    lhs, rhs = _operands(f, op)
    result = f.binary(instruction, lhs, rhs)
    return _opaque(f, result) if instruction in ("udiv", "urem") and "%" in rhs.name else result


def _opaque(f: Function, x: Operand) -> Operand:
    """LLVM gives up on a loop's addresses if it can trace them to a division by a variable."""
    return f.compute(x.type, f"freeze {x}")


@_emits(*_CONVERSIONS)
def _conversion(f: Function, op: Operation) -> Operand:
    return f.convert(_CONVERSIONS[_function_name(op)], f[op.operands[0]], f.type_of(op.results[0]))


@_emits("arith.fptosi", "arith.fptoui")
def _float_to_integer(f: Function, op: Operation) -> Operand:
    instruction = _function_name(op).removeprefix("arith.")
    converted = f.convert(instruction, f[op.operands[0]], f.type_of(op.results[0]))
    # Out of range, the result is poison, which could remove a later bounds check.
    return f.compute(converted.type, f"freeze {converted}")


@_emits("arith.index_cast")
def _index_cast(f: Function, op: Operation) -> Operand:
    type_ = f.type_of(op.results[0])
    return f.convert("sext" if type_.element == "i64" else "trunc", f[op.operands[0]], type_)


@_emits(*_INTRINSICS)
def _intrinsic(f: Function, op: Operation) -> Operand:
    type_ = f.type_of(op.results[0])
    name = f"llvm.{_INTRINSICS[_function_name(op)]}.{type_.suffix}"
    return f.call(name, type_, *_operands(f, op))


@_emits(*_LIBM)
def _library_call(f: Function, op: Operation) -> Operand:
    type_ = f.type_of(op.results[0])
    scalar = Type(type_.element)
    name = _LIBM[_function_name(op)] + ("f" if type_.element == "float" else "")
    if not type_.lanes:
        return f.call(name, scalar, *_operands(f, op))
    result = Operand(type_, "poison")
    for lane in range(type_.lanes):
        arguments = (f.compute(scalar, f"extractelement {x}, i32 {lane}") for x in _operands(f, op))
        element = f.call(name, scalar, *arguments)
        result = f.compute(type_, f"insertelement {result}, {element}, i32 {lane}")
    return result


@_emits("arith.negf")
def _negate(f: Function, op: Operation) -> Operand:
    return f.compute(f.type_of(op.results[0]), f"fneg {f[op.operands[0]]}")


@_emits("arith.cmpi", "arith.cmpf")
def _compare(f: Function, op: arith.CmpiOp) -> Operand:
    instruction, predicates = {
        "arith.cmpi": ("icmp", arith.CMPI_COMPARISON_OPERATIONS),
        "arith.cmpf": ("fcmp", arith.CMPF_COMPARISON_OPERATIONS),
    }[_function_name(op)]
    lhs, rhs = _operands(f, op)
    predicate = predicates[op.predicate.value.data]
    return f.compute(f.type_of(op.results[0]), f"{instruction} {predicate} {lhs}, {rhs.name}")


@_emits("arith.select")
def _select(f: Function, op: Operation) -> Operand:
    return f.compute(f.type_of(op.results[0]), f"select {', '.join(map(str, _operands(f, op)))}")


@_emits("vector.fma")
def _vector_fma(f: Function, op: Operation) -> Operand:
    return f.call(
        f"llvm.fma.{f.type_of(op.results[0]).suffix}", f.type_of(op.results[0]), *_operands(f, op)
    )


@_emits("vector.broadcast")
def _broadcast(f: Function, op: vector.BroadcastOp) -> Operand:
    x, type_ = f[op.source], f.type_of(op.results[0])
    if not x.type.lanes:
        if not x.name.startswith("%"):
            return splat(x.name, type_)
        single = Type(type_.element, 1)
        x = f.compute(single, f"insertelement {single} poison, {x}, i32 0")
    return f.shuffle(x, x, [lane % x.type.lanes for lane in range(type_.lanes)])


@_emits("vector.shuffle")
def _shuffle(f: Function, op: vector.ShuffleOp) -> Operand:
    first, second = _operands(f, op)
    if first.type != second.type:
        first = second = f.concat(first, second)
    return f.shuffle(first, second, op.mask.get_values())


@_emits("vector.extract")
def _extract(f: Function, op: vector.ExtractOp) -> Operand:
    lane = (
        f[op.dynamic_position[0]]
        if op.dynamic_position
        else f"i32 {op.static_position.get_values()[0]}"
    )
    return f.compute(f.type_of(op.results[0]), f"extractelement {f[op.vector]}, {lane}")


@_emits("kernel.dot")
def _dot(f: Function, op: kernel.DotOp) -> Operand:
    return intrinsics.dot(f, op.kind.data, *_operands(f, op))


@_emits("kernel.round")
def _round(f: Function, op: kernel.RoundOp) -> Operand:
    return intrinsics.round_to_integer(f, f[op.input])


@_emits("kernel.saturate")
def _saturate(f: Function, op: kernel.SaturateOp) -> Operand:
    return intrinsics.saturate(f, f[op.input])


@_emits("kernel.pin")
def _pin(f: Function, op: kernel.PinOp) -> Operand:
    return intrinsics.pin(f, f[op.input])


def _address(f: Function, buffer: SSAValue, index: Sequence[SSAValue]) -> Operand:
    """The address of an element, or of one for each lane of a vector index."""
    element, address = f"[{dtype_of(buffer).itemsize} x i8]", f[buffer]
    (position,) = index
    # A constant part in a step of its own becomes the instruction's displacement.
    total = position.owner
    if isinstance(total, arith.AddiOp) and isinstance(total.rhs.owner, arith.ConstantOp):
        index = total.operands
    for part in index:
        type_ = Type("ptr", f[part].type.lanes)
        address = f.compute(type_, f"getelementptr {element}, {address}, {f[part]}")
    return address


@_emits("memref.alloca")
def _scratch(f: Function, op: memref.AllocaOp) -> Operand:
    offset, f.scratch_bytes = (
        f.scratch_bytes,
        f.scratch_bytes + aligned(kernel.byte_size(op.memref)),
    )
    return f.compute(_POINTER, f"getelementptr i8, ptr %scratch, {_size(f, offset)}")


@_emits("memref.load", "vector.load")
def _load(f: Function, op: Operation) -> Operand:
    address = _address(f, op.operands[0], op.operands[1:])
    return f.assign(
        f.type_of(op.results[0]), f"load {f.type_of(op.results[0])}, {address}, align 1"
    )


@_emits("memref.store", "vector.store")
def _store(f: Function, op: Operation) -> None:
    f.add(f"store {f[op.operands[0]]}, {_address(f, op.operands[1], op.operands[2:])}, align 1")


@_emits("kernel.gather")
def _gather(f: Function, op: kernel.GatherOp) -> Operand:
    type_, addresses = f.type_of(op.results[0]), _address(f, op.buffer, [op.positions])
    name = f"llvm.masked.gather.{type_.suffix}.{addresses.type.suffix}"
    return f.call(name, type_, addresses, _all_lanes(type_), Operand(type_, "poison"))


@_emits("kernel.scatter")
def _scatter(f: Function, op: kernel.ScatterOp) -> None:
    value, addresses = f[op.value], _address(f, op.buffer, [op.positions])
    name = f"llvm.masked.scatter.{value.type.suffix}.{addresses.type.suffix}"
    f.call(name, Type("void"), value, addresses, _all_lanes(value.type))


def _all_lanes(type_: Type) -> Operand:
    return splat("true", Type("i1", type_.lanes))


@_emits("kernel.prefetch")
def _prefetch(f: Function, op: kernel.PrefetchOp) -> None:
    read, locality, data = (splat(n, _I32) for n in (0, max(0, min(3, 4 - op.level.value.data)), 1))
    address = _address(f, op.buffer, [op.position])
    f.call("llvm.prefetch.p0", Type("void"), address, read, locality, data)


@_emits("cf.assert")
def _assert(f: Function, op: cf.AssertOp) -> None:
    if op.msg.data not in f.failures:
        f.failures.append(op.msg.data)
    failed, passed = f.fresh("failed"), f.fresh("checked")
    f.add(f"br {f[op.arg]}, label %{passed}, label %{failed}")
    f.start_block(failed)
    # The first failure is the cause; those after it may only be its effects.
    own = splat(f.failures.index(op.msg.data) + 1, _I32)
    number = f.binary("add", _argument(f, f.buffer_count), own)
    f.assign(_I32, f"cmpxchg ptr %failure, i32 0, {number} monotonic monotonic")
    f.add(f"br label %{passed}")
    f.start_block(passed)


@_emits("scf.for")
def _for(f: Function, op: scf.ForOp) -> None:
    body, done, before = f.fresh("loop"), f.fresh("done"), f.label
    start, stop, step, *initial = _operands(f, op)
    bounds = [bound.name for bound in (start, stop, step)]
    rounds = len(range(*map(int, bounds))) if all(map(str.isdigit, bounds)) else None
    varies, usually = op.ub.owner, op.attributes.get(kernel.USUAL_ROUNDS)
    if isinstance(varies, ExtentOp) and start.name == "0" and lowest(varies.dim) > 0:
        rounds = _UNKNOWN_ROUNDS
    weight = max(1, usually.value.data) if isinstance(usually, IntegerAttr) else rounds
    # A branch around the loop would keep each accumulator's initial value live.
    if rounds:
        f.add(f"br label %{body}")
    else:
        entered = f.assign(Type("i1"), f"icmp slt {start}, {stop.name}")
        f.add(f"br {entered}, label %{body}, label %{done}")
    f.start_block(body)
    phis_at, arguments = len(f.lines), op.body.block.args
    for argument in arguments:
        f.values[argument] = Operand(f.type_of(argument), f.fresh("%v"))
    yielded = _emit_block(f, op.body.block)
    following = f.binary("add nsw", f[arguments[0]], step)
    again = f.assign(Type("i1"), f"icmp slt {following}, {stop.name}")
    # Left to guess, LLVM gives the registers to the deepest loop instead of the busiest.
    weights = f'!{{!"branch_weights", i32 {min(weight or _UNKNOWN_ROUNDS, 1 << 16)}, i32 1}}'
    f.add(f"br {again}, label %{body}, label %{done}, !prof {weights}")
    last = f.label
    f.lines[phis_at:phis_at] = [
        f"  {f[argument].name} = {_phi(first, before, later, last)}"
        for argument, first, later in zip(
            arguments, [start, *initial], [following, *yielded], strict=True
        )
    ]
    f.start_block(done)
    for result, first, later in zip(op.results, initial, yielded, strict=True):
        f.values[result] = (
            later if rounds else f.assign(first.type, _phi(first, before, later, last))
        )


@_emits("scf.if")
def _if(f: Function, op: scf.IfOp) -> None:
    labels, done = (f.fresh("then"), f.fresh("else")), f.fresh("done")
    f.add(f"br {f[op.cond]}, label %{labels[0]}, label %{labels[1]}")
    ends: list[tuple[list[Operand], str]] = []
    for label, region in zip(labels, op.regions, strict=True):
        f.start_block(label)
        ends.append((_emit_block(f, region.block) if region.blocks else [], f.label))
        f.add(f"br label %{done}")
    f.start_block(done)
    (if_true, true_end), (if_false, false_end) = ends
    for result, a, b in zip(op.results, if_true, if_false, strict=True):
        f.values[result] = f.assign(a.type, _phi(a, true_end, b, false_end))


def _phi(a: Operand, from_a: str, b: Operand, from_b: str) -> str:
    return f"phi {a.type} [ {a.name}, %{from_a} ], [ {b.name}, %{from_b} ]"
