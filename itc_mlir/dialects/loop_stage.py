"""What a module at the loop stage may hold. LLVM gets nothing else, so it has no cause to abort."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects import arith, func, memref, scf, vector
from xdsl.dialects.builtin import (
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    ModuleOp,
    NoneAttr,
    StringAttr,
    VectorType,
    bf16,
    f16,
    f32,
    f64,
    i1,
    i8,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects import kernel
from itc_mlir.dialects.dims import BindSizeOp, ExtentOp
from itc_mlir.dialects.itc import ParameterOp
from itc_mlir.dialects.itc.base import possibly, require
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import dims_of, dtype_of, shape_of
from itc_mlir.dialects.varying import sizes_in, stated_axes
from itc_mlir.support.sizes import symbols_in

_TARGET, _THREADS = "kernel.target", "kernel.threads"
_MOST_LANES = 1024
STEPS = kernel.LaunchOp | kernel.JumpOp | BindSizeOp
_SCALARS = (i1, *map(IntegerType, (8, 16, 32, 64)), IndexType(), f16, bf16, f32, f64)


def _names(dialect: str, names: str) -> set[str]:
    return {f"{dialect}.{name}" for name in names.split()}


_MOVEMENT = (
    _names("arith", "constant bitcast select")
    | _names("vector", "bitcast broadcast shuffle extract load store")
    | _names("memref", "alloca load store")
    | _names("kernel", "gather scatter prefetch")
    | _names("scf", "for if yield")
    | {"func.return", "cf.assert", "itc.extent"}
)
_MATH = {"vector.fma"} | _names(
    "math",
    "absf sqrt fma floor ceil trunc roundeven round copysign exp log sin cos powf erf tanh expm1 "
    "log1p log2 log10 cbrt sinh cosh asin acos atan2 asinh acosh atanh",
)
_ARITHMETIC = _names(
    "arith",
    "addi subi muli divsi divui remsi remui andi ori xori shli shrsi shrui maxsi maxui minsi minui "
    "addf subf mulf divf remf negf maximumf minimumf maxnumf minnumf cmpi cmpf extsi extui trunci "
    "extf truncf sitofp uitofp fptosi fptoui index_cast",
)
KERNEL_OPS = (
    _MOVEMENT | _MATH | _ARITHMETIC | _names("kernel", "dot round saturate pin") | {"math.ctpop"}
)
"""What a kernel may use, besides `kernel.lanewise` of the arith ops among them."""


@dataclass(frozen=True)
class TiledFor:
    """What the kernels were tiled for. They are right on any target and number of threads."""

    target: str | None = None
    threads: int | None = None

    @staticmethod
    def of(module: ModuleOp) -> "TiledFor":
        target, threads = (module.attributes.get(key) for key in (_TARGET, _THREADS))
        return TiledFor(
            target.data if isinstance(target, StringAttr) else None,
            threads.value.data if isinstance(threads, IntegerAttr) else None,
        )


def record_tiling(module: ModuleOp, target: str, threads: int) -> None:
    module.attributes |= {_TARGET: StringAttr(target), _THREADS: IntegerAttr(threads, i64)}


def faults(module: ModuleOp) -> Iterator[tuple[Operation, str]]:
    """The ops of a verified module that break the rules of the loop stage, with the reasons."""
    main = main_function(module)
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    del kernels["main"]
    steps = [op for op in main.body.ops if isinstance(op, STEPS)]
    known = {*stated_axes(main).example, *(op.symbol for op in steps if isinstance(op, BindSizeOp))}
    for number, op in enumerate(steps):
        if isinstance(op, kernel.JumpOp) and not 0 <= number + op.distance.value.data <= len(steps):
            yield op, "it jumps out of @main"
    for top in module.ops:
        for op in top.walk():
            try:
                if op is top:
                    _check_function(op, op is main)
                elif top is main:
                    _check_in_main(op, kernels)
                else:
                    _check_in_kernel(op)
                require(symbols_in(*sizes_in(op)) <= known, "no axis of an input gives its size")
            except VerifyException as error:
                yield op, str(error)


def _check_function(op: Operation, is_main: bool) -> None:
    if not isinstance(op, func.FuncOp) or len(op.body.blocks) != 1:
        raise VerifyException("at the loop stage, a module holds only functions of one block")
    require(is_main or not op.function_type.outputs, "a kernel returns nothing")
    for argument in op.args:
        (_check_buffer if is_main else _check_type)(argument.type)


def _check_in_main(op: Operation, kernels: Mapping[str, func.FuncOp]) -> None:
    match op:
        case kernel.LaunchOp():
            op.check_against(kernels.get(op.callee.string_value()))
        case memref.AllocOp():
            _check_buffer(op.memref.type)
        case func.ReturnOp():
            allocated = {x for x in op.operands if isinstance(x.owner, memref.AllocOp)}
            require(len(allocated) == len(op.operands), "each result must be its own memref.alloc")
        case _:
            require(
                isinstance(op, ParameterOp | ExtentOp | STEPS),
                "@main may only allocate buffers and launch",
            )


def _check_in_kernel(op: Operation) -> None:
    blocks = [block for region in op.regions for block in region.blocks]
    values = [*op.operands, *op.results, *(value for block in blocks for value in block.args)]
    name = op.function.data if isinstance(op, kernel.LanewiseOp) else op.name
    require(name in KERNEL_OPS, f"a kernel cannot use {name}")
    require(all(len(region.blocks) <= 1 for region in op.regions), "a region has one block")
    for value in values:
        _check_type(value.type)
    elements = {_element(value) for value in values}
    require(name in _MOVEMENT or bf16 not in elements, "bf16 can only be moved and bitcast")
    require(name != "math.ctpop" or not elements & {f16, f32, f64}, "it takes integers")
    require(name not in _MATH or elements <= {f32, f64}, "it takes f32 or f64")
    _check_operands(op)


def _check_operands(op: Operation) -> None:
    """What xDSL's definitions leave open, and LLVM does not."""
    match op:
        case kernel.LanewiseOp():
            _check_lanewise(op)
        case arith.ConstantOp():
            require(not isinstance(op.result.type, MemRefType), "it cannot give a buffer")
        case arith.ExtFOp():
            require(_bits(op.input) < _bits(op.result), "the result must be wider")
        case arith.TruncFOp():
            require(_bits(op.input) > _bits(op.result), "the result must be narrower")
            require(_bits(op.input) == 2 * _bits(op.result), "f64 becomes f16 by way of f32")
        case vector.LoadOp() | kernel.GatherOp():
            _check_access(op.results[0], *op.operands)
        case vector.StoreOp() | kernel.ScatterOp():
            _check_access(*op.operands)
        case kernel.DotOp():
            types = {*op.operand_types, op.result.type}
            require(len(types) == 1 and _element(op.result) == i32, "it takes one vector of i32")
        case kernel.RoundOp():
            require(_converts_lanes(op, f32, i32), "it rounds lanes of f32 to i32")
        case kernel.SaturateOp():
            require(_converts_lanes(op, i32, i8), "it narrows lanes of i32 to i8")
        case kernel.PinOp():
            same = op.input.type == op.result.type and _element(op.result) in (i32, f32)
            require(same, "it takes and gives one vector of i32 or f32")
        case vector.ExtractOp():
            picks = op.static_position.get_values()
            is_lane = len(picks) == 1 and (op.dynamic_position or 0 <= picks[0] < _lanes(op.vector))
            require(is_lane and op.result.type == _element(op.vector), "it must pick one lane")
        case vector.ShuffleOp():
            lanes = sum(map(_lanes, op.operands))
            require(all(0 <= n < lanes for n in op.mask.get_values()), "a lane is out of range")
        case vector.BroadcastOp():
            same = _element(op.source) == _element(op.vector)
            fits = not isinstance(op.source.type, MemRefType) and (
                _lanes(op.source) in (0, 1, _lanes(op.vector))
            )
            require(same and fits, "the source does not broadcast to the result")
        case vector.BitcastOp() | arith.BitcastOp():
            values = (*op.operands, *op.results)
            require(len({max(_lanes(x), 1) * _bits(x) for x in values}) == 1, "the sizes differ")
            require(not any(isinstance(x.type, MemRefType) for x in values), "it takes no buffer")
        case scf.ForOp():
            step = getattr(op.step.owner, "value", None)
            is_forward = not isinstance(step, IntegerAttr) or step.value.data > 0
            require(is_forward and op.step.type != i1, "the step must be positive")


def _check_lanewise(op: kernel.LanewiseOp) -> None:
    """The op on one lane must be valid."""
    kinds = {kind.name: kind for kind in arith.Arith.operations}
    name = op.function.data
    require(name in kinds and name != "arith.constant", f"{name} cannot be applied lane by lane")
    require(all(_lanes(x) == _lanes(op.result) for x in op.inputs), "the lanes differ in number")
    scalar = kinds[name].create(
        operands=Block(arg_types=map(_element, op.inputs)).args,
        result_types=[_element(op.result)],
        properties={} if op.predicate is None else {"predicate": op.predicate},
    )
    scalar.verify()
    _check_operands(scalar)


def _check_access(value: SSAValue, buffer: SSAValue, *index: SSAValue) -> None:
    require(_element(value) == _element(buffer), "the vector and the buffer differ in elements")
    require(len(index) == 1, "a flat buffer takes one index")
    is_integer = isinstance(_element(index[0]), IntegerType | IndexType)
    require(is_integer and _lanes(index[0]) in (0, _lanes(value)), "each lane needs a position")


def _check_type(type_: Attribute) -> None:
    if isinstance(type_, MemRefType):
        _check_buffer(type_)
        is_valid = len(shape_of(type_)) == 1 and type_.element_type in _SCALARS[1:]
        reason = "a kernel's buffer is flat, and holds whole bytes without signedness"
    elif isinstance(type_, VectorType):
        shape, is_fixed = shape_of(type_), not type_.get_num_scalable_dims()
        is_valid = is_fixed and len(shape) == 1 and 0 < shape[0] <= _MOST_LANES
        is_valid &= type_.element_type in _SCALARS
        reason = f"a vector has one axis of up to {_MOST_LANES} lanes of a plain scalar"
    else:
        is_valid, reason = type_ in _SCALARS, "a scalar is an index, a plain integer or a float"
    if not is_valid:
        raise VerifyException(f"{type_} is not allowed: {reason}")


def _check_buffer(type_: Attribute) -> None:
    if not (
        isinstance(type_, MemRefType)
        and type_.layout == NoneAttr()
        and (type_.memory_space == NoneAttr() or dims_of(type_) is not None)
        and possibly(*shape_of(type_))
        and not isinstance(type_.element_type, VectorType | MemRefType)
    ):
        raise VerifyException(f"{type_} is not a memref of scalars with a static, plain shape")
    dtype_of(type_)


def _converts_lanes(op: Operation, source: Attribute, result: Attribute) -> bool:
    ends = op.operands[0], op.results[0]
    return tuple(map(_element, ends)) == (source, result) and len(set(map(shape_of, ends))) == 1


def _element(value: SSAValue) -> Attribute:
    return getattr(value.type, "element_type", value.type)


def _lanes(value: SSAValue) -> int:
    return shape_of(value)[0] if isinstance(value.type, VectorType) else 0


def _bits(value: SSAValue) -> int:
    return getattr(_element(value), "bitwidth", 64)
