"""Whatever the loop stage allows, LLVM must compile: it aborts the process on what it cannot."""

from contextlib import suppress
from itertools import product

import pytest

import itc_mlir as itc
from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.dialects.loop_stage import KERNEL_OPS
from itc_mlir.ir.storage import parse
from itc_mlir.lowering.llvm.emitter import _EMITTERS
from itc_mlir.support.targets import missing_features

STORED = ("i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64")
ELEMENTS = ("i1", *STORED)
CASTS = ("extsi", "extui", "trunci", "extf", "truncf", "index_cast", "bitcast")
CASTS += ("sitofp", "uitofp", "fptosi", "fptoui")
ARITIES = {"negf": 1, "copysign": 2, "powf": 2, "atan2": 2, "fma": 3}


def test_every_legal_op_has_native_code():
    assert KERNEL_OPS - {"func.return", "scf.yield"} == _EMITTERS.keys()


def kernel(name, op, element, result, arity, lanes):
    """Loads the operands and stores the result, so that LLVM cannot drop the op."""

    def type_(element):
        return f"vector<{lanes}x{element}>" if lanes else element

    def memory(element):
        return f"memref<99x{'i8' if element == 'i1' else element}>"

    def access(element):
        return f"{memory(element)}, {type_(element)}" if lanes else memory(element)

    def generic(op, operands, types, result, predicate=False):
        properties = ["predicate = 2 : i64"] * predicate
        if lanes and op.startswith("arith.") and (predicate or op[6:] in CASTS):
            op, properties = "kernel.lanewise", [*properties, f'function = "{op}"']
        signature = f"({', '.join(map(type_, types))}) -> {type_(result)}"
        return f'"{op}"({", ".join(operands)}) <{{{", ".join(properties)}}}> : {signature}'

    dialect, lines = "vector" if lanes else "memref", []
    for n in range(arity):
        lines.append(f"%at{n} = arith.constant {n} : index")
        lines.append(
            f"%x{n} = {dialect}.load %in[%at{n}] : {access('i8' if element == 'i1' else element)}"
        )
        if element == "i1":
            lines.append(f"%b{n} = {generic('arith.trunci', [f'%x{n}'], ['i8'], 'i1')}")
    operands = [f"%{'b' if element == 'i1' else 'x'}{n}" for n in range(arity)]
    lines.append(f"%y = {generic(op, operands, [element] * arity, result, 'cmp' in op)}")
    if result == "i1":
        lines.append(f"%z = {generic('arith.extui', ['%y'], ['i1'], 'i8')}")
    value, stored = ("%z", "i8") if result == "i1" else ("%y", result)
    lines.append(f"{dialect}.store {value}, %out[%task] : {access(stored)}")
    buffers = f"{memory(element)}, {memory(result)}"
    launch = f"""
        %in{name} = memref.alloc() : {memory(element)}
        %out{name} = memref.alloc() : {memory(result)}
        kernel.launch @k{name} tasks 1(%in{name}, %out{name}) : ({buffers})"""
    signature = f"(%task: index, %in: {memory(element)}, %out: {memory(result)})"
    body = "\n".join(lines)
    return launch, f"func.func private @k{name}{signature} {{\n{body}\nfunc.return\n}}"


def module_of(kernels):
    launches, functions = map("\n".join, zip(*kernels, strict=True))
    main = f"func.func @main(%x: memref<1xi8>) {{ {launches}\nfunc.return }}"
    return parse(f"{main}\n{functions}")


def candidates():
    for op in sorted(KERNEL_OPS):
        dialect, name = op.split(".")
        if dialect == "arith" and name in CASTS:
            yield from ((op, *pair, 1) for pair in product(ELEMENTS, ELEMENTS))
        elif (dialect in ("arith", "math") and name not in ("constant", "select")) or name == "fma":
            arity = ARITIES.get(name, 2 if dialect == "arith" else 1)
            for element in ELEMENTS:
                yield op, element, "i1" if "cmp" in name else element, arity


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [0, 1, 19])
def test_every_legal_op_and_type_compiles(lanes):
    legal = []
    for number, candidate in enumerate(candidates()):
        with suppress(itc.FormatError):
            module_of([parts := kernel(number, *candidate, lanes)])
            legal.append(parts)
    assert len(legal) > 200
    module = module_of(legal)
    for target in ("avx2", "avx512-vnni", "neon"):
        executable = compile_native(module, target=target)
        if not missing_features(executable.program.target):
            executable.link()
