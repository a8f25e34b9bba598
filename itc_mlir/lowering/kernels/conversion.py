"""A plan written out as a module at the loop stage, for people to read and edit, and read back."""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    ArrayAttr,
    FunctionType,
    IntegerAttr,
    ModuleOp,
    SymbolRefAttr,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.kernel import JumpOp, LaunchOp
from itc_mlir.dialects.loop_stage import STEPS, record_tiling
from itc_mlir.dialects.module import (
    input_types,
    is_at_loop_stage,
    main_function,
    multiplies_bf16,
    output_types,
    updated_arguments,
)
from itc_mlir.dialects.types import dtype_of, element_type, memref_type, shape_of
from itc_mlir.dialects.varying import axes_of, state_axes
from itc_mlir.lowering.kernels.builder import Buffer, View
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.dispatch import plan_main
from itc_mlir.lowering.kernels.naming import name_values
from itc_mlir.lowering.kernels.plan import Bind, Jump, Launch, Plan
from itc_mlir.lowering.kernels.spec import KernelSpec
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.sizes import Axes, is_fixed
from itc_mlir.support.targets import Target, resolve_target


@dataclass(frozen=True)
class ConvertToKernels(ModulePass):
    """Lower `itc` and linalg ops to kernels of loops and vectors, tiled for one target."""

    name = "convert-to-kernels"

    target: str = "host"
    """The CPU to generate code for."""
    threads: int | None = None
    """The number of threads to divide the work for; by default, this machine's."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_at_loop_stage(op):
            target, threads = (
                resolve_target(self.target, multiplies_bf16(op)),
                thread_count(self.threads),
            )
            write_plan(plan_kernels(op, target, threads), op, target, threads)


def plan_kernels(
    module: ModuleOp,
    target: Target,
    threads: int,
    choices: Choices | None = None,
    in_place: bool = False,
) -> Plan:
    """The plan for a valid module at any stage, whose ops may be lowered on the way.

    With `in_place`, a result that updates an argument is written over it, and is not returned.
    """
    if is_at_loop_stage(module):
        return _read(module)
    return plan_main(module, target, threads, choices or Choices(), in_place)


def write_plan(
    plan: Plan, module: ModuleOp, target: Target, threads: int, in_place: bool = False
) -> None:
    """Take the module to the loop stage, given what `plan_kernels` made of it or of its copy."""
    if is_at_loop_stage(module):
        return
    if in_place:
        _drop_updates(module)
    _write(plan, module)
    record_tiling(module, target.name, threads)
    name_values(module)


def _drop_updates(module: ModuleOp) -> None:
    """From the signature, which is all that `_write` keeps of `@main`."""
    main, updates = main_function(module), updated_arguments(module)
    kept = [n for n in range(len(main.function_type.outputs)) if n not in updates]
    outputs = [main.function_type.outputs.data[n] for n in kept]
    main.function_type = FunctionType.from_lists(main.function_type.inputs.data, outputs)
    main.res_attrs = main.res_attrs and ArrayAttr(main.res_attrs.data[n] for n in kept)


def _write(plan: Plan, module: ModuleOp) -> None:
    main = main_function(module)
    inputs, outputs = (
        [memref_type(shape_of(type_), element_type(dtype_of(type_))) for type_ in types]
        for types in (main.function_type.inputs, main.function_type.outputs)
    )
    block, output_type = Block(arg_types=inputs), dict(zip(plan.outputs, outputs, strict=True))
    values: dict[Buffer, SSAValue] = dict(zip(plan.inputs, block.args, strict=True))

    def value_of(buffer: Buffer) -> SSAValue:
        if buffer not in values:
            if buffer.is_constant:
                op = itc.ParameterOp(buffer.name, buffer.read())
            else:
                type_ = output_type.get(
                    buffer, memref_type([buffer.size], element_type(buffer.dtype))
                )
                sizes = [itc.ExtentOp(dim) for dim in shape_of(type_) if not is_fixed(dim)]
                block.add_ops(sizes)
                op = memref.AllocOp([size.result for size in sizes], [], type_)
            block.add_op(op)
            values[buffer] = op.results[0]
        return values[buffer]

    for launch in plan.launches:
        block.add_op(_step_op(launch, list(map(value_of, launch.buffers)), plan.axes))
    block.add_op(func.ReturnOp(*map(value_of, plan.outputs)))
    lowered = func.FuncOp(
        "main", (inputs, outputs), Region(block), arg_attrs=main.arg_attrs, res_attrs=main.res_attrs
    )
    state_axes(lowered, plan.axes)
    specs = {
        each.name: each.kernel for each in plan.launches if isinstance(each.kernel, KernelSpec)
    }
    module.body.block.erase_op(main)
    module.body.block.add_ops([lowered, *(spec.generate(name) for name, spec in specs.items())])


def _step_op(launch: Launch, buffers: list[SSAValue], axes: Axes) -> Operation:
    match launch.kernel:
        case Jump(distance):
            return JumpOp.create(
                operands=buffers, properties={"distance": IntegerAttr(distance, i64)}
            )
        case Bind(name):
            return itc.BindSizeOp(buffers[0], name, axes.bounds[name])
    properties: dict[str, Attribute] = {
        "callee": SymbolRefAttr(launch.name),
        "tasks": IntegerAttr(launch.tasks, i64),
    }
    if launch.multiply_adds:
        properties["multiply_adds"] = IntegerAttr(axes.typical(launch.multiply_adds), i64)
    if launch.integer:
        properties["integer"] = UnitAttr()
    return LaunchOp.create(operands=buffers, properties=properties, location=launch.location)


def _read(module: ModuleOp) -> Plan:
    main = main_function(module)
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    *ops, terminator = main.body.ops
    made = (result for op in ops if not isinstance(op, itc.ExtentOp) for result in op.results)
    values: list[SSAValue] = [*main.args, *made]
    buffers = {value: _buffer(value) for value in values}

    def step(op: STEPS) -> Launch:
        used = [buffers[value] for value in op.operands]
        if isinstance(op, JumpOp):
            return Launch.of(Jump(op.distance.value.data), used)
        if isinstance(op, itc.BindSizeOp):
            return Launch.of(Bind(op.symbol), used)
        name = op.callee.string_value()
        work = 0 if op.multiply_adds is None else op.multiply_adds.value.data
        is_integer = op.integer is not None
        return Launch(name, kernels[name], op.tasks.value.data, used, work, is_integer, op.location)

    launches = [step(op) for op in ops if isinstance(op, STEPS)]
    return Plan(
        {buffers[x]: type_ for x, type_ in zip(main.args, input_types(module), strict=True)},
        {buffers[x]: t for x, t in zip(terminator.operands, output_types(module), strict=True)},
        launches,
        axes_of(module),
    )


def _buffer(value: SSAValue) -> Buffer:
    if isinstance(value.owner, itc.ParameterOp):
        return View.constant(value.owner.array).buffer
    return Buffer(prod(shape_of(value)), dtype_of(value))
