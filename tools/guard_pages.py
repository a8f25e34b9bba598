"""Run a module's kernels with each buffer against a page that may not be touched."""

import ctypes
import faulthandler
import mmap
import os
import signal
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.backend.native import build_program
from itc_mlir.compiler.backend.objects import building
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.runtime import Executable
from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.support.errors import ExecutionError
from itc_mlir.support.sizes import parse_dim, substitute
from itc_mlir.support.targets import resolve_target

_GUARD = 1 << 20
"""Wide enough that a stride does not step over it."""
_LIBC = ctypes.CDLL(None)


class GuardError(Exception):
    pass


def run_guarded(
    module: ModuleOp, inputs: Sequence[np.ndarray], target: str | None = None, threads: int = 2
) -> tuple[np.ndarray, ...]:
    return Guarded(module, target, threads)(*inputs)


class Guarded:
    """Consumes the module. A call runs twice, since only one end of a buffer can end a page.

    Inputs and constants are read-only, and all else starts as NaN.
    """

    def __init__(self, module: ModuleOp, target: str | None = None, threads: int = 2) -> None:
        resolved = resolve_target(target)
        plan = plan_kernels(module, resolved, threads)
        program = build_program(plan, resolved, threads, PackedWeights(), cache=bool(plan.axes))
        self._executable, self._scratch = Executable(program, threads), [program.scratch_bytes]
        self._temporaries = [buffer.bytes for buffer in plan.temporaries]
        with building(plan.kernels if plan.axes else [], resolved, cache=True) as finish:
            self._scratch += (parse_dim(kernel.llvm.scratch_bytes) for kernel in finish().values())

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        names = self._executable.program.axes.example
        sizes = dict(zip(names, self._executable.prepare(inputs)[1].sizes, strict=True))
        temporaries = [substitute(size, sizes) for size in self._temporaries]
        scratch = max(substitute(size, sizes) for size in self._scratch)
        first, second = (
            _run(self._executable, inputs, temporaries, scratch, at_end) for at_end in (True, False)
        )
        if [result.tobytes() for result in first] != [result.tobytes() for result in second]:
            raise GuardError("the results depend on where the buffers lie")
        return first


def _run(
    executable: Executable,
    inputs: Sequence[np.ndarray],
    temporaries: list[int],
    scratch_bytes: int,
    at_end: bool,
) -> tuple[np.ndarray, ...]:
    program, library = executable.program, executable.link()
    buffers, (sizes, *_) = executable.prepare(inputs)
    given, results = buffers[: len(inputs)], buffers[len(inputs) :]
    contents = [*given, *(r.nbytes for r in results), *program.constants, *temporaries]
    guarded = [_guarded(item, at_end) for item in contents]
    scratch, failure = _guarded(scratch_bytes, at_end), _guarded(4, at_end).view(np.int32)
    values = [buffer.ctypes.data for buffer in guarded]
    values[len(buffers) : len(buffers)] = sizes
    slots = (ctypes.c_size_t * len(values))(*values)
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            team = library.create(1, slots, scratch.ctypes.data, scratch_bytes)
            failure[0] = library.run(team, None)
        finally:
            os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        edge = "end" if at_end else "start"
        raise GuardError(f"{signal.Signals(-code).name} with a guard at each buffer's {edge}")
    if failure[0]:
        raise ExecutionError(program.failures[failure[0] - 1])
    written = zip(results, guarded[len(given) :], strict=False)
    return tuple(data.view(like.dtype).reshape(like.shape).copy() for like, data in written)


def _guarded(contents: np.ndarray | int, at_end: bool) -> np.ndarray:
    """A read-only copy of an array, or that many bytes to write. A forked child shares them."""
    size = contents if isinstance(contents, int) else contents.nbytes
    span = size + -size % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, span + 2 * _GUARD), np.uint8)
    start = _GUARD + (span - size if at_end else 0)
    whole[_GUARD : _GUARD + span] = 0xFF
    if not isinstance(contents, int):
        whole[start : start + size] = np.frombuffer(contents.tobytes(), np.uint8)
        _protect(whole[_GUARD : _GUARD + span], mmap.PROT_READ)
    _protect(whole[:_GUARD], 0)
    _protect(whole[-_GUARD:], 0)
    return whole[start : start + size]


def _protect(pages: np.ndarray, access: int) -> None:
    if _LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access):
        raise OSError("mprotect failed")
