"""How many threads a model uses."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from pathlib import Path

from itc_mlir.support.errors import InputError

MOST_THREADS = 1024
_held_limit = ContextVar("held_limit", default=0)


def thread_count(requested: int | None) -> int:
    """Validate `requested`, or default to what both the machine and the user's limit allow."""
    if requested is None:
        return min(available_cpus(), thread_limit())
    is_whole = isinstance(requested, Integral) and not isinstance(requested, bool)
    if not is_whole or not 1 <= requested <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}: {requested!r}")
    return int(requested)


def available_cpus() -> int:
    """By this process's affinity and its CPU quota."""
    cores = len(_usable_cpus()) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def thread_limit() -> int:
    """PyTorch's setting at this moment, which starts from OMP_NUM_THREADS, or else that alone."""
    pytorchs = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return _held_limit.get() or (pytorchs() if pytorchs else _openmps_limit())


@contextmanager
def holding_thread_limit() -> Iterator[None]:
    """The limit stays as it is now, though the block lowers PyTorch's own."""
    reset = _held_limit.set(thread_limit())
    try:
        yield
    finally:
        _held_limit.reset(reset)


@cache
def _openmps_limit() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (outermost.isdecimal() and int(outermost)) or MOST_THREADS


@contextmanager
def unbound() -> Iterator[None]:
    """Let new threads use every usable CPU, even if OpenMP has pinned the current thread."""
    own, usable = os.sched_getaffinity(0), _usable_cpus()
    if usable != own:
        os.sched_setaffinity(0, usable)
    try:
        yield
    finally:
        if usable != own:
            os.sched_setaffinity(0, own)


def _usable_cpus() -> set[int]:
    """The process's CPUs. OMP_PROC_BIND pins the main thread, so ask OpenMP for the others."""
    cpus, process = set(os.sched_getaffinity(0)), ctypes.pythonapi
    for place in range(getattr(process, "omp_get_num_places", int)()):
        numbers = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU limit, in whole cores, of each control group above this process."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / part for part in (group, *group.parents)):
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))
