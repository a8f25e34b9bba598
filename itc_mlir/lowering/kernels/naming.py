"""Readable names for the values of the loop stage. Only text that people read needs them."""

import re

from xdsl.dialects import arith, func, memref, scf, vector
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc, kernel
from itc_mlir.dialects.module import input_names, main_function

_WRITES = memref.StoreOp | vector.StoreOp | kernel.ScatterOp


def name_values(module: ModuleOp) -> None:
    main = main_function(module)
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    for argument, name in zip(main.args, input_names(module), strict=False):
        _name(argument, name)
    for op in main.body.ops:
        if isinstance(op, itc.ParameterOp):
            _name(op.result, op.weight.data.name)
        elif isinstance(op, kernel.LaunchOp):
            _name_kernel(kernels[op.callee.string_value()], op)


def _name_kernel(function: func.FuncOp, launch: kernel.LaunchOp) -> None:
    task, *arguments = function.args
    _name(task, "task")
    for argument, buffer in zip(arguments, launch.buffers, strict=True):
        if any(isinstance(use.operation, _WRITES) for use in argument.uses):
            _name(argument, "output")
            _name(buffer, buffer.name_hint or f"{function.sym_name.data}_out")
        else:
            is_constant = isinstance(buffer.owner, itc.ParameterOp)
            _name(argument, (buffer.name_hint or "constant") if is_constant else "input")
    for op in function.walk():
        if isinstance(op, arith.ConstantOp) and isinstance(op.value, IntegerAttr):
            _name(op.result, f"c{op.value.value.data}".replace("-", "minus"))
        elif isinstance(op, memref.AllocaOp):
            _name(op.memref, "scratch")
        elif isinstance(op, scf.ForOp):
            counter, *carried = op.body.block.args
            _name(counter, "i")
            for value in (*carried, *op.results):
                _name(value, "acc")


def _name(value: SSAValue, wish: str) -> None:
    name = re.sub(r"[^a-zA-Z0-9]+", "_", wish).strip("_")
    if name:
        value.name_hint = f"p{name}" if name[0].isdigit() else name
