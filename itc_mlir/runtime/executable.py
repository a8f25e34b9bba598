"""Loads a program's machine code and calls it."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from itc_mlir.errors import ExecutionError, InputError, UnsupportedError
from itc_mlir.runtime.mapping import MappedBlobs
from itc_mlir.runtime.memory import aligned, allocate
from itc_mlir.runtime.program import Program
from itc_mlir.runtime.threads import thread_count
from itc_mlir.targets import missing_features

_POINTER, _I64 = ctypes.c_void_p, ctypes.c_int64
_FUNCTIONS = {
    "itc_team_create": ctypes.CFUNCTYPE(_POINTER, _I64, _POINTER, _POINTER, _I64),
    "itc_team_run": ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER),
    "itc_team_destroy": ctypes.CFUNCTYPE(None, _POINTER),
}


class _Library:
    """A program's code, linked into this process."""

    def __init__(self, program: Program) -> None:
        if missing := missing_features(program.target):
            raise UnsupportedError(
                f"this CPU cannot run code for {program.target.name}: it lacks {', '.join(missing)}"
            )
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in program.code:
            builder.add_object_img(image)
        for name in _FUNCTIONS:
            builder.export_symbol(name)
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            self._linked = builder.link(self._jit, "model")
        except RuntimeError as error:
            raise ExecutionError(f"cannot link the model's machine code: {error}") from error
        self.create, self.run, self.destroy = (
            prototype(self._linked[name]) for name, prototype in _FUNCTIONS.items()
        )

    def __del__(self) -> None:
        # The linked code must go before the JIT that holds it.
        if hasattr(self, "_linked"):
            self._linked.close()


class _Team:
    """What one call needs to itself: an arena, scratch memory and worker threads."""

    def __init__(self, program: Program, library: _Library, threads: int) -> None:
        arena, scratch = aligned(program.arena_bytes), aligned(program.scratch_bytes)
        memory = allocate(arena + threads * scratch)
        start = memory.ctypes.data
        addresses = [0] * (len(program.inputs) + len(program.outputs))
        addresses += [constant.ctypes.data for constant in program.constants]
        addresses += [start + offset for offset in program.arena_offsets]
        self.slots = (ctypes.c_size_t * len(addresses))(*addresses)
        self.handle = library.create(threads, self.slots, start + arena, scratch)
        if not self.handle:
            raise ExecutionError("cannot allocate the model's threads")
        held = (memory, self.slots, program)
        # At exit a daemon thread may still be inside a call, so the team is left to the system.
        weakref.finalize(self, _destroy, library, self.handle, os.getpid(), held).atexit = False


def _destroy(library: _Library, handle: int, owner: int, held: object) -> None:
    # After a fork, the workers exist only in the parent.
    if os.getpid() == owner:
        library.destroy(handle)


class Executable:
    """A model as machine code. Calls release the GIL, and several may run at once."""

    def __init__(
        self,
        program: Program,
        threads: int | None = None,
        others: Sequence[Program] = (),
        mapping: MappedBlobs | None = None,
    ) -> None:
        self.program = program
        self.programs = (program, *others)
        """The same model for each of its targets. Only the first runs, and all are saved."""
        self.inputs, self.outputs = program.inputs, program.outputs
        self.threads = thread_count(threads)
        self._mapping = mapping
        self._library: _Library | None = None
        self._idle: list[_Team] = []
        self._count = len(self.inputs) + len(self.outputs)
        _LIVE.add(self)

    def __call__(self, *arrays: Any) -> tuple[NDArray[Any], ...]:
        buffers = self.buffers_for(arrays)
        self.run([buffer.ctypes.data for buffer in buffers])
        return tuple(buffers[len(arrays) :])

    def buffers_for(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """The checked, contiguous inputs, then new outputs."""
        if len(arrays) != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, not {len(arrays)}")
        try:
            buffers = [np.require(array, requirements=("C", "A", "E")) for array in arrays]
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the inputs must be arrays: {error}") from error
        for position, (array, spec) in enumerate(zip(buffers, self.inputs, strict=True)):
            if array.shape != spec.shape or array.dtype != spec.dtype:
                got = f"{array.dtype}{list(array.shape)}"
                raise InputError(f"input {position} must be {spec}, not {got}")
            if array.dtype.name == "int4":
                # Kernels read a 4-bit value as a whole byte, and NumPy does not extend its sign.
                buffers[position] = array.astype(np.int8)
        return buffers + [np.empty(spec.shape, spec.dtype) for spec in self.outputs]

    def link(self) -> _Library:
        """Load the machine code, unless that is done. It raises if this CPU cannot run it."""
        if self._library is None:
            self._library = _Library(self.program)
        return self._library

    def require_intact_weights(self) -> None:
        if self._mapping:
            self._mapping.require_unchanged()

    def run(self, addresses: Sequence[int], times: int | None = None) -> None:
        """Run on the unchecked addresses of contiguous inputs and outputs.

        `times` is the address of a `timespec` for the start of each step, and one for the end.
        """
        self.require_intact_weights()
        library = self._library or self.link()
        try:
            team = self._idle.pop()
        except IndexError:
            team = _Team(self.program, library, min(self.threads, self.program.most_tasks))
        team.slots[: self._count] = addresses
        failure = library.run(team.handle, times)
        self._idle.append(team)
        if failure:
            raise ExecutionError(self.program.failures[failure - 1])


_LIVE = weakref.WeakSet[Executable]()


def _forget_teams() -> None:
    for executable in _LIVE:
        executable._idle.clear()


os.register_at_fork(after_in_child=_forget_teams)
