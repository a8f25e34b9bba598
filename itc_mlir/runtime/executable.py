"""Loads a program's machine code and calls it."""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.linking import LinkedCode
from itc_mlir.runtime.mapping import MappedBlobs
from itc_mlir.runtime.memory import PackedWeights, aligned, allocate
from itc_mlir.runtime.program import Program, TensorSpec
from itc_mlir.runtime.threads import available_cpus, thread_count, thread_limit, unbound
from itc_mlir.support.errors import ExecutionError, InputError, OutOfRoom, UnsupportedError
from itc_mlir.support.forking import at_fork
from itc_mlir.support.limits import MOST_GROWN_BYTES, MOST_ROOM
from itc_mlir.support.sizes import ROOM, bind, substitute
from itc_mlir.support.targets import best_runnable, missing_features

_POINTER, _I64 = ctypes.c_void_p, ctypes.c_int64
_FUNCTIONS = {
    "itc_team_create": ctypes.CFUNCTYPE(_POINTER, _I64, _POINTER, _POINTER, _I64),
    "itc_team_run": ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER),
    "itc_team_destroy": ctypes.CFUNCTYPE(None, _POINTER),
}
_FIT = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER)
MOST_KNOWN_SHAPES = 512
"""A table of the shapes that calls have had is emptied at this size."""
_LEAST_SHARED_WORK = 1 << 16
"""In multiply-adds and bytes. Less is done before another thread hears of it."""
_INT4 = np.dtype(ml_dtypes.int4)
_UNPICKLED_WEIGHTS = PackedWeights()

Shape = tuple[int, ...]


class Call(NamedTuple):
    """The dynamic sizes and output shapes that a call's input shapes determine."""

    sizes: list[int]
    outputs: list[Shape]
    """Where a shape depends on the data, the largest that it can be."""
    is_small: bool
    """Whether the call is small enough to run on the calling thread alone."""


class _Library(LinkedCode):
    """A program's code, linked into this process."""

    def __init__(self, program: Program) -> None:
        if missing := missing_features(program.target):
            raise UnsupportedError(
                f"this CPU cannot run code for {program.target.name}: it lacks {', '.join(missing)}"
            )
        super().__init__(program.code, [*_FUNCTIONS, *["itc_team_fit"] * bool(program.axes)])
        self.create, self.run, self.destroy = (
            prototype(self.address_of(name)) for name, prototype in _FUNCTIONS.items()
        )
        self.fit = _FIT(self.address_of("itc_team_fit")) if program.axes else None


class _Team:
    """The resources of one running call: an arena, scratch memory and worker threads."""

    def __init__(self, program: Program, library: _Library, threads: int) -> None:
        arena, scratch = aligned(program.arena_bytes), aligned(program.scratch_bytes)
        memory = allocate(arena + threads * scratch)
        start = memory.ctypes.data
        addresses = [0] * (len(program.inputs) + len(program.outputs) + len(program.axes.example))
        addresses += [0] * len(program.axes.bounds)
        addresses += [constant.ctypes.data for constant in program.constants]
        addresses += [start + offset for offset in program.arena_offsets]
        self.slots = (ctypes.c_size_t * len(addresses))(*addresses)
        with unbound():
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
        self._requested = threads
        self._most_threads = (
            min(program.threads, available_cpus()) if threads is None else thread_count(threads)
        )
        self._mapping = mapping
        self._library: _Library | None = None
        self._idle = defaultdict[int, list[_Team]](list)
        """By the number of their threads."""
        self._count = len(self.inputs) + len(self.outputs) + len(program.axes.example)
        self._calls: dict[tuple[Shape, ...], Call] = {}
        self._rooms = dict.fromkeys(program.axes.rooms, 1)
        self._has_old_rooms = False
        """Whether they may be larger than the running call needs, for an earlier one."""
        self.found_sizes: dict[str, int] | None = None
        """All the sizes of the latest run, if any depends on the data."""
        _LIVE.add(self)

    @property
    def threads(self) -> int:
        """The number that was asked for. With none, each call follows the user's limit."""
        return self._most_threads if self._requested else min(self._most_threads, thread_limit())

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_intact_weights()
        return _unpickled, (self.programs, self._requested)

    def __deepcopy__(self, memo: Any) -> "Executable":
        """Nothing in it can change, and calls do not disturb each other."""
        return self

    def __call__(self, *arrays: Any, names: Sequence[str] = ()) -> tuple[NDArray[Any], ...]:
        """Run on the arrays. `names` are the input names to use in error messages."""
        return self.run_on(*self.prepare(arrays, names))

    def run_on(self, buffers: list[NDArray[Any]], call: Call) -> tuple[NDArray[Any], ...]:
        """Run on what `prepare` gives."""
        addresses = [buffer.ctypes.data for buffer in buffers] + call.sizes
        try:
            shapes, outputs = self.run(addresses, None, call.is_small), buffers[len(self.inputs) :]
        except OutOfRoom:
            return self(*buffers[: len(self.inputs)])
        if shapes is None:
            return tuple(outputs)
        pairs = zip(outputs, shapes, strict=True)
        return tuple(
            x if x.shape == s else x.ravel()[: prod(s)].reshape(s).copy() for x, s in pairs
        )

    def buffers_for(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """The checked, contiguous inputs, then new outputs."""
        return self.prepare(arrays)[0]

    def prepare(
        self, arrays: Sequence[Any], names: Sequence[str] = ()
    ) -> tuple[list[NDArray[Any]], Call]:
        if len(arrays) != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, not {len(arrays)}")
        try:
            buffers = [np.require(array, requirements=("C", "A", "E")) for array in arrays]
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the inputs must be arrays: {error}") from error
        shapes = tuple([array.shape for array in buffers])
        call = self._calls.get(shapes)
        for position, (array, spec) in enumerate(zip(buffers, self.inputs, strict=True)):
            if array.dtype != spec.dtype or not (call or self._may_take(array.shape, spec)):
                got = f"{array.dtype}{list(array.shape)}"
                raise InputError(f"input {position} must be {spec}, not {got}")
            if array.dtype == _INT4:
                # Kernels read a 4-bit value as a whole byte, and NumPy does not extend its sign.
                buffers[position] = array.astype(np.int8)
        call = call or self.call_for(shapes, names)
        try:
            pairs = zip(call.outputs, self.outputs, strict=True)
            return buffers + [np.empty(shape, spec.dtype) for shape, spec in pairs], call
        except (MemoryError, ValueError) as error:
            raise ExecutionError(f"cannot allocate the results: {error}") from error

    def call_for(self, shapes: tuple[Shape, ...], names: Sequence[str] = ()) -> Call:
        """Resolve input shapes of the right ranks. Raise InputError if they are unsupported."""
        calls = self._calls
        if (call := calls.get(shapes)) is None:
            sizes = bind(self.program.axes, [spec.shape for spec in self.inputs], shapes, names)
            sizes |= self._rooms
            largest = (map(self.program.axes.largest, spec.shape) for spec in self.outputs)
            outputs = [tuple([substitute(n, sizes) for n in shape]) for shape in largest]
            if len(calls) >= MOST_KNOWN_SHAPES:
                calls.clear()
            is_small = bool(sizes) and self.program.is_within(_LEAST_SHARED_WORK, sizes)
            call = calls[shapes] = Call(list(sizes.values()), outputs, is_small)
        return call

    def _may_take(self, shape: Shape, spec: TensorSpec) -> bool:
        return len(shape) == len(spec.shape) if self.program.axes else shape == spec.shape

    def link(self) -> _Library:
        """Load the machine code, unless that is done. It raises if this CPU cannot run it."""
        if self._library is None:
            self._library = _Library(self.program)
        return self._library

    def require_intact_weights(self) -> None:
        if self._mapping:
            self._mapping.require_unchanged()

    def run(
        self, addresses: Sequence[int], times: int | None = None, alone: bool = False
    ) -> list[Shape] | None:
        """Run on the unchecked addresses of contiguous inputs and outputs, and then the sizes.

        `times` is the address of a `timespec` for the start of each step, and one for the end.
        If sizes depend on the data, it gives the outputs' shapes. Each lies densely in its buffer.
        """
        self.require_intact_weights()
        library = self._library or self.link()
        idle = self._idle[threads := 1 if alone else self.threads]
        try:
            team = idle.pop()
        except IndexError:
            team = _Team(self.program, library, min(threads, self.program.most_tasks))
        team.slots[: self._count] = addresses
        failure = (library.fit and library.fit(team.handle, team.slots)) or library.run(
            team.handle, times
        )
        found = self.found_sizes = self._sizes_in(team) if self.program.axes.bounds else None
        if found and failure:
            team.slots[self._count : self._count + len(self.program.axes.bounds)] = [0] * len(
                self.program.axes.bounds
            )
        idle.append(team)
        if found and failure > 0:
            self._make_room(found)
        if self._rooms:
            if failure < 0:
                self._forget_old_rooms()
            self._has_old_rooms = True
        if failure < 0:
            raise ExecutionError("cannot allocate the memory for inputs of these sizes")
        if failure:
            raise ExecutionError(self.program.failures[failure - 1])
        if not found:
            return None
        return [tuple([substitute(n, found) for n in spec.shape]) for spec in self.outputs]

    def _make_room(self, found: dict[str, int]) -> None:
        """Raise OutOfRoom, if that is why the run failed."""
        for room in self._rooms:
            if found[room] < (needed := found[room.removesuffix(ROOM)]) < 1 << 63:
                steps = self.program.largest_steps(found | {room: needed})
                if needed > MOST_ROOM or max(step.bytes for step in steps) > MOST_GROWN_BYTES:
                    if needed <= MOST_ROOM:
                        self._forget_old_rooms()
                    self._has_old_rooms = True
                    raise ExecutionError(
                        f"the data asks for a size of {needed:,}, which is past the limit of "
                        f"{MOST_ROOM:,} entries, or of {MOST_GROWN_BYTES:,} bytes in one step"
                    )
                self._rooms[room] = max(self._rooms[room], needed + needed // 4)
                self._calls = {}
                raise OutOfRoom(f"a size from the data has grown to {needed:,}")

    def _forget_old_rooms(self) -> None:
        """Rooms multiply, so those of earlier calls can make one too large. It then starts anew."""
        if self._has_old_rooms:
            self._rooms, self._has_old_rooms = dict.fromkeys(self._rooms, 1), False
            self._calls = {}
            raise OutOfRoom("the rooms of earlier calls leave none for this one")

    def _sizes_in(self, team: _Team) -> dict[str, int]:
        names = [*self.program.axes.example, *self.program.axes.bounds]
        first = len(self.inputs) + len(self.outputs)
        return dict(zip(names, team.slots[first : first + len(names)], strict=True))


def _unpickled(programs: Sequence[Program], threads: int | None) -> Executable:
    """With its best target for this CPU first, and weights shared within the process."""

    def placed(program: Program) -> Program:
        given = dict(zip(program.digests, program.constants, strict=True))
        sizes = {digest: constant.nbytes for digest, constant in given.items()}
        held = _UNPICKLED_WEIGHTS.fill(sizes, lambda digest, room: np.copyto(room, given[digest]))
        return replace(program, constants=tuple(held[digest] for digest in program.digests))

    best = best_runnable([program.target for program in programs])
    first, *others = sorted(map(placed, programs), key=lambda program: program.target != best)
    return Executable(first, threads and min(threads, available_cpus()), others)


_LIVE = weakref.WeakSet[Executable]()


def _forget_teams() -> None:
    for executable in _LIVE:
        executable._idle.clear()


at_fork(after_in_child=_forget_teams)
