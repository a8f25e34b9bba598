"""The LLVM modules of a program: its kernels, its table of steps and the scheduler."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import llvmlite.binding as llvm
import xxhash
from xdsl.dialects import func

from itc_mlir.lowering.llvm.emitter import emit_kernel
from itc_mlir.lowering.llvm.function import Function
from itc_mlir.lowering.llvm.intrinsics import thread_functions
from itc_mlir.lowering.llvm.sizes import Layout
from itc_mlir.support.errors import FormatError
from itc_mlir.support.targets import Target, missing_features

_TABLE_DECLARATIONS = """
@itc_steps = external constant ptr
@itc_step_count = external constant i64
@itc_task_count = external constant i64
"""
_MOST_OPTIMIZED_LINES = 10_000
_STEP = "{ ptr, ptr, i64 }"


@dataclass(frozen=True)
class LlvmKernel:
    symbol: str
    """A digest of the code, so that kernels that come out the same are linked once."""
    compressed_body: bytes
    declarations: tuple[str, ...]
    scratch_bytes: str
    """A size, as text."""
    failures: tuple[str, ...]
    """The messages of its run-time checks."""
    symbols: tuple[str, ...]

    def definition(self, linkage: str = "") -> str:
        body = zlib.decompress(self.compressed_body).decode()
        return f"define {linkage} void {self.symbol}{body}"

    def module(self, target: Target) -> str:
        return "\n\n".join([self.definition(), *self.declarations, _attributes(target)])


@dataclass(frozen=True)
class TableRow:
    kernel: LlvmKernel | None
    """None for a jump, which has no tasks, and for the binding of a size."""
    arguments: Sequence[int]
    """The slot of each buffer, the number of earlier run-time checks, and each symbol's slot."""
    tasks: int


def llvm_kernel(source: func.FuncOp, target: Target) -> LlvmKernel:
    function = Function(target)
    body = emit_kernel(function, source).encode()
    return LlvmKernel(
        f"@kernel.{xxhash.xxh3_128_hexdigest(body)}",
        zlib.compress(body, level=1),
        tuple(sorted(function.declarations)),
        str(function.scratch_bytes),
        tuple(function.failures),
        tuple(function.symbols),
    )


@cache
def scheduler_object(target: Target) -> bytes:
    return object_code(_scheduler(target) + _TABLE_DECLARATIONS, target)


def table_object(rows: Sequence[TableRow], layout: Layout | None, target: Target) -> bytes:
    parts = [*(f"declare void {kernel.symbol}()" for kernel in _kernels(rows)), _table(rows)]
    parts.append("declare void @itc_team_bind()")
    if layout:
        fit, declarations = layout.function(target)
        parts += [fit, *sorted(declarations), "declare ptr @itc_team_reserve(ptr, i64, i64)"]
    text = "\n".join(parts)
    # Optimizing a long function that runs once for each call would take longer than all kernels.
    return object_code(text, target, optimize=text.count("\n") < _MOST_OPTIMIZED_LINES)


def whole_module(rows: Sequence[TableRow], layout: Layout | None, target: Target) -> str:
    """The same code as one module, from which a library for C is compiled."""
    kernels, (fit, declared) = _kernels(rows), layout.function(target) if layout else ("", ())
    declarations = sorted(
        {*declared, *(line for kernel in kernels for line in kernel.declarations)}
    )
    definitions = (kernel.definition("internal") for kernel in kernels)
    parts = [*definitions, fit, *declarations, _attributes(target), _table(rows, "private")]
    return "\n\n".join([_scheduler(target), *parts])


def _kernels(rows: Sequence[TableRow]) -> Collection[LlvmKernel]:
    return {row.kernel.symbol: row.kernel for row in rows if row.kernel}.values()


def _scheduler(target: Target) -> str:
    text = (files("itc_mlir.lowering.llvm") / "scheduler.ll").read_text("utf-8")
    return f"{text}\n{thread_functions(target.architecture)}"


def _attributes(target: Target) -> str:
    bits = target.vector_bytes * 8
    # The schedulers for particular cores hoist loads until a full register tile spills.
    return (
        'attributes #0 = { nounwind "tune-cpu"="generic" '
        f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
    )


def _table(rows: Sequence[TableRow], linkage: str = "") -> str:
    lines, entries = list[str](), list[str]()
    for number, row in enumerate(rows):
        name, listed = f"@arguments{number}", ", ".join(f"i32 {n}" for n in row.arguments)
        lines.append(f"{name} = private constant [{len(row.arguments)} x i32] [{listed}]")
        function = row.kernel.symbol if row.kernel else "@itc_team_bind" if row.tasks else "null"
        entries.append(f"{_STEP} {{ ptr {function}, ptr {name}, i64 {row.tasks} }}")
    return "\n".join(
        [
            *lines,
            f"@itc_steps = {linkage} constant [{len(rows)} x {_STEP}] [{', '.join(entries)}]",
            f"@itc_step_count = {linkage} constant i64 {len(rows)}",
            f"@itc_task_count = {linkage} constant i64 {sum(row.tasks for row in rows)}",
        ]
    )


def object_code(text: str, target: Target, optimize: bool = True) -> bytes:
    machine = _target_machine(target, optimize)
    return machine.emit_object(_parse(text, machine))


def vectorized_object_code(text: str, target: Target) -> bytes:
    """For scalar loops, of which LLVM's passes make the vectors. Kernels come with theirs."""
    machine = _target_machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def assembly(text: str, target: Target) -> str:
    machine = _target_machine(target)
    return machine.emit_assembly(_parse(text, machine))


def _target_machine(target: Target, optimize: bool = True) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    crosses = target.architecture in missing_features(target)
    triple = f"{target.architecture}-unknown-linux-gnu" if crosses else llvm.get_process_triple()
    hints = ("fast-dpwssd",) if target.byte_dot == "u8" else ()
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2 * optimize, reloc="pic", codemodel="small"
    )


def _parse(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The generators have done the loop optimizations, so LLVM only selects and schedules."""
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise FormatError(f"LLVM rejects a kernel: {error}") from error
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module
