"""The `kernel` ops whose best instruction differs from one target to the next."""

from collections.abc import Callable
from functools import reduce

from itc_mlir.lowering.llvm.function import Function, Operand, Type, splat
from itc_mlir.support.errors import UnsupportedError


def dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    if kind in ("bf16", "i8-matrix"):
        if not (f.target.bf16_dot if kind == "bf16" else f.target.matrix_dot):
            raise UnsupportedError(f"the target {f.target.name} has no {kind} dot product")
        recipe = _bf16_dot if kind == "bf16" else _sdot
    elif kind == "u8-halves":
        recipe = _dot_into_halves
    elif f.target.architecture == "aarch64":
        recipe = _sdot if kind == f.target.byte_dot else _portable_dot
    elif f.target.byte_dot and kind != "i8":
        recipe = _vnni_dot
    else:
        recipe = _pmaddubsw_dot if kind == "u8-small" else _pmaddwd_dot
    return _by_register(f, lambda *operands: recipe(f, kind, *operands), total, lhs, rhs)


def round_to_integer(f: Function, x: Operand) -> Operand:
    integers = Type("i32", f.target.lanes)

    def convert(part: Operand) -> Operand:
        if f.target.architecture == "aarch64":
            lowest = splat("-2147483648.0", part.type)
            part = f.call("llvm.maxnum.v4f32", part.type, part, lowest)
            return f.call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", integers, part)
        if f.target.vector_bytes == 32:
            return f.call("llvm.x86.avx.cvt.ps2dq.256", integers, part)
        unmasked = splat(0, integers), splat(-1, Type("i16"))
        current_rounding = splat(4, Type("i32"))
        name = "llvm.x86.avx512.mask.cvtps2dq.512"
        return f.call(name, integers, part, *unmasked, current_rounding)

    return _by_register(f, convert, x)


def saturate(f: Function, x: Operand) -> Operand:
    """Narrow with saturation. On x86, LLVM's own lowering takes over twice the instructions."""
    lanes, width = x.type.lanes, f.target.lanes
    if f.target.architecture == "aarch64" or lanes not in (2 * width, 4 * width):
        for name, bound in (("smax", 0), ("smin", 255)):
            x = f.call(f"llvm.{name}.{x.type.suffix}", x.type, x, splat(bound, x.type))
        return f.convert("trunc", x, Type("i8", lanes))
    family = "llvm.x86.avx512.{}.512" if f.target.vector_bytes == 64 else "llvm.x86.avx2.{}"
    registers = [f.resized(x, width, start) for start in range(0, lanes, width)]
    halves = [
        f.call(family.format("packssdw"), Type("i16", 2 * width), *registers[at : at + 2])
        for at in range(0, len(registers), 2)
    ]
    packed = f.call(family.format("packuswb"), Type("i8", 4 * width), halves[0], halves[-1])
    # Packs work within each 128 bits, which leaves the registers interleaved four bytes at a time.
    quads = _as(f, packed, 32)
    picks = [at for register in range(len(registers)) for at in range(register, width, 4)]
    return f.convert("bitcast", f.shuffle(quads, quads, picks), Type("i8", lanes))


def pin(f: Function, x: Operand) -> Operand:
    """An empty piece of assembly, which LLVM can neither look through nor reorder."""
    register = "w" if f.target.architecture == "aarch64" else "v"
    nothing = f'asm sideeffect "", "={register},0,~{{memory}}"'
    return _by_register(f, lambda x: f.assign(x.type, f"call {x.type} {nothing}({x})"), x)


def thread_functions(architecture: str) -> str:
    """What the scheduler calls to wait, and to pass floating-point modes between threads."""
    bodies = {
        "x86_64": (
            "call void @llvm.x86.sse2.pause()",
            "call void @llvm.x86.sse.stmxcsr(ptr %modes)",
            "call void @llvm.x86.sse.ldmxcsr(ptr %modes)",
        ),
        "aarch64": (
            "call void @llvm.aarch64.hint(i32 1)",
            "%bits = call i64 @llvm.aarch64.get.fpcr()\n  store i64 %bits, ptr %modes",
            "%bits = load i64, ptr %modes\n  call void @llvm.aarch64.set.fpcr(i64 %bits)",
        ),
    }[architecture]
    heads = ("relax()", "save_modes(ptr %modes)", "load_modes(ptr %modes)")
    return "\n".join(
        f"define internal void @itc_{head} nounwind {{\n  {body}\n  ret void\n}}"
        for head, body in zip(heads, bodies, strict=True)
    )


def _by_register(f: Function, apply: Callable[..., Operand], *operands: Operand) -> Operand:
    """Apply an instruction that takes exactly one register of 32-bit lanes to any number."""
    lanes, width = operands[0].type.lanes, f.target.lanes
    parts = [
        apply(*(f.resized(operand, width, start) for operand in operands))
        for start in range(0, lanes, width)
    ]
    while len(parts) > 1:
        parts = [reduce(f.concat, parts[at : at + 2]) for at in range(0, len(parts), 2)]
    return f.resized(parts[0], lanes)


def _as(f: Function, x: Operand, bits: int) -> Operand:
    return f.convert("bitcast", x, Type(f"i{bits}", f.target.vector_bytes * 8 // bits))


def _vnni_dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    instruction, bits = ("vpdpwssd", 16) if kind == "i16" else ("vpdpbusd", 8)
    name = f"llvm.x86.avx512.{instruction}.{f.target.vector_bytes * 8}"
    return f.call(name, total.type, total, _as(f, lhs, bits), _as(f, rhs, bits))


def _pair_sums(f: Function, lhs: Operand, rhs: Operand) -> Operand:
    """Each half's two products of an unsigned and a signed byte, where their sum fits `i16`."""
    halves = Type("i16", 2 * f.target.lanes)
    if f.target.architecture == "aarch64":
        pairs = zip(_bytes_of_halves(f, lhs, "lshr"), _bytes_of_halves(f, rhs, "ashr"), strict=True)
        return f.binary("add", *(f.binary("mul", a, b) for a, b in pairs))
    wide = f.target.vector_bytes == 64
    name = "llvm.x86.avx512.pmaddubs.w.512" if wide else "llvm.x86.avx2.pmadd.ub.sw"
    return f.call(name, halves, _as(f, lhs, 8), _as(f, rhs, 8))


def _bytes_of_halves(f: Function, x: Operand, shift_right: str) -> list[Operand]:
    words = _as(f, x, 16)
    eight = splat(8, words.type)
    return [f.binary(shift_right, w, eight) for w in (f.binary("shl", words, eight), words)]


def _dot_into_halves(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    return _as(f, f.binary("add", _as(f, total, 16), _pair_sums(f, lhs, rhs)), 32)


def _pmaddubsw_dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    pairs = _pair_sums(f, lhs, rhs)
    return _pmaddwd_dot(f, "i16", total, pairs, splat(1, pairs.type))


def _pmaddwd_dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    """Widen to 16 bits first: `vpmaddubsw` is shorter, but saturates on full-range bytes."""

    def halves(x: Operand, shift_right: str) -> list[Operand]:
        return [_as(f, x, 16)] if kind == "i16" else _bytes_of_halves(f, x, shift_right)

    wide = f.target.vector_bytes == 64
    name = "llvm.x86.avx512.pmaddw.d.512" if wide else "llvm.x86.avx2.pmadd.wd"
    for a, b in zip(
        halves(lhs, "lshr" if kind == "u8" else "ashr"), halves(rhs, "ashr"), strict=True
    ):
        total = f.binary("add", total, f.call(name, total.type, a, b))
    return total


def _sdot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    name = f"llvm.aarch64.neon.{'smmla' if kind == 'i8-matrix' else 'sdot'}.v4i32.v16i8"
    return f.call(name, total.type, total, _as(f, lhs, 8), _as(f, rhs, 8))


def _bf16_dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    is_arm, lanes = f.target.architecture == "aarch64", f.target.lanes
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if is_arm else "llvm.x86.avx512bf16.dpbf16ps.512"
    sums = f.convert("bitcast", total, Type("float", lanes))
    pairs = (f.convert("bitcast", x, Type("bfloat", 2 * lanes)) for x in (lhs, rhs))
    return _as(f, f.call(name, sums.type, sums, *pairs), 32)


def _portable_dot(f: Function, kind: str, total: Operand, lhs: Operand, rhs: Operand) -> Operand:
    bits = 16 if kind == "i16" else 8
    for start in range(0, 32, bits):
        up, down = splat(32 - bits - start, total.type), splat(32 - bits, total.type)
        a = f.binary("lshr" if kind.startswith("u8") else "ashr", f.binary("shl", lhs, up), down)
        b = f.binary("ashr", f.binary("shl", rhs, up), down)
        total = f.binary("add", total, f.binary("mul", a, b))
    return total
