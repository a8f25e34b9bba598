"""Joins kernels, the table of steps and the scheduler into one LLVM module, and compiles it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import llvmlite.binding as llvm
from xdsl.dialects import func

from itc_mlir.backends.llvm.emitter import emit_kernel
from itc_mlir.backends.llvm.function import Function
from itc_mlir.backends.llvm.intrinsics import relax
from itc_mlir.errors import FormatError
from itc_mlir.targets import Target, missing_features


@dataclass
class LlvmModule:
    """Kernels that come out the same, as repeated layers' do, are compiled once."""

    target: Target
    failures: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    _declarations: set[str] = field(default_factory=set)
    _symbols: dict[str, str] = field(default_factory=dict)
    _emitted: dict[func.FuncOp, str] = field(default_factory=dict)
    _steps: list[tuple[str, Sequence[int], int]] = field(default_factory=list)

    def add_kernel(self, source: func.FuncOp) -> str:
        if source not in self._emitted:
            function = Function(self.target, self.failures, self._declarations)
            text = emit_kernel(function, source)
            self.scratch_bytes = max(self.scratch_bytes, function.scratch_bytes)
            self._emitted[source] = self._symbols.setdefault(text, f"@kernel{len(self._symbols)}")
        return self._emitted[source]

    def add_step(self, source: func.FuncOp, slots: Sequence[int], tasks: int) -> None:
        self._steps.append((self.add_kernel(source), slots, tasks))

    def kernels_text(self, linkage: str = "") -> str:
        kernels = [f"define {linkage} void {name}{text}" for text, name in self._symbols.items()]
        bits = self.target.vector_bytes * 8
        # The schedulers for particular cores hoist loads until a full register tile spills.
        attributes = (
            'attributes #0 = { nounwind "tune-cpu"="generic" '
            f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
        )
        return "\n\n".join([*kernels, "\n".join(sorted(self._declarations)), attributes])

    def text(self) -> str:
        scheduler = (files("itc_mlir.backends.llvm") / "scheduler.ll").read_text("utf-8")
        parts = [scheduler, relax(self.target.architecture), self.kernels_text("internal")]
        return "\n\n".join([*parts, self._step_table()])

    def _step_table(self) -> str:
        lines, entries = list[str](), list[str]()
        for number, (symbol, slots, tasks) in enumerate(self._steps):
            listed = ", ".join(f"i32 {slot}" for slot in slots)
            lines.append(f"@slots{number} = private constant [{len(slots)} x i32] [{listed}]")
            entries.append(f"%Step {{ ptr {symbol}, ptr @slots{number}, i64 {tasks} }}")
        return "\n".join(
            [
                *lines,
                f"@itc_steps = private constant [{len(entries)} x %Step] [{', '.join(entries)}]",
                f"@itc_step_count = private constant i64 {len(entries)}",
                f"@itc_task_count = private constant i64 {sum(step[2] for step in self._steps)}",
            ]
        )


def object_code(text: str, target: Target) -> bytes:
    machine = _target_machine(target)
    return machine.emit_object(_parse(text, machine))


def assembly(text: str, target: Target) -> str:
    machine = _target_machine(target)
    return machine.emit_assembly(_parse(text, machine))


def _target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    crosses = target.architecture in missing_features(target)
    triple = f"{target.architecture}-unknown-linux-gnu" if crosses else llvm.get_process_triple()
    hints = ("fast-dpwssd",) if target.byte_dot == "u8" else ()
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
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
