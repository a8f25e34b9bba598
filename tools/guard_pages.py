"""Run a module's kernels with each buffer against a page that may not be touched."""

import ctypes
import faulthandler
import mmap
import os
import signal
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.backends.native import PackedWeights, build_program
from itc_mlir.errors import ExecutionError
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.runtime import Executable
from itc_mlir.targets import resolve_target

_GUARD = 1 << 20
"""Wide enough that a stride does not step over it."""
_LIBC = ctypes.CDLL(None)


class GuardError(Exception):
    pass


def run_guarded(
    module: ModuleOp, inputs: Sequence[np.ndarray], target: str | None = None, threads: int = 2
) -> tuple[np.ndarray, ...]:
    """Consumes the module. It runs twice, since only one end of a buffer can touch a page's edge.

    Inputs and constants are read-only, and all else starts as NaN.
    """
    resolved = resolve_target(target)
    plan = plan_kernels(module, resolved, threads)
    executable = Executable(build_program(plan, resolved, threads, PackedWeights()), threads)
    temporaries = [buffer.bytes for buffer in plan.temporaries]
    first, second = (_run(executable, inputs, temporaries, at_end) for at_end in (True, False))
    if [result.tobytes() for result in first] != [result.tobytes() for result in second]:
        raise GuardError("the results depend on where the buffers lie")
    return first


def _run(
    executable: Executable, inputs: Sequence[np.ndarray], temporaries: list[int], at_end: bool
) -> tuple[np.ndarray, ...]:
    program, library = executable.program, executable.link()
    buffers = executable.buffers_for(inputs)
    given, results = buffers[: len(inputs)], buffers[len(inputs) :]
    contents = [*given, *(r.nbytes for r in results), *program.constants, *temporaries]
    guarded = [_guarded(item, at_end) for item in contents]
    scratch, failure = _guarded(program.scratch_bytes, at_end), _guarded(4, at_end).view(np.int32)
    slots = (ctypes.c_size_t * len(guarded))(*(buffer.ctypes.data for buffer in guarded))
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            team = library.create(1, slots, scratch.ctypes.data, program.scratch_bytes)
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
