"""How many threads a model uses."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path

from itc_mlir.support.errors import InputError

MOST_THREADS = 1024


def thread_count(requested: int | None) -> int:
    """Validate `requested`, or default to what affinity, the CPU quota and PyTorch allow."""
    if requested is None:
        cores = len(_usable_cpus()) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        return min([cores, *quotas, *_pytorchs_setting()])
    is_whole = isinstance(requested, Integral) and not isinstance(requested, bool)
    if not is_whole or not 1 <= requested <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}: {requested!r}")
    return int(requested)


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


def _pytorchs_setting() -> list[int]:
    """What `torch.set_num_threads` has set. Its default is OpenMP's, or the physical cores."""
    if not hasattr(torch := sys.modules.get("torch"), "get_num_threads"):
        return []
    count = torch.get_num_threads()  # pyright: ignore[reportOptionalMemberAccess]
    return (
        [] if str(count) == os.environ.get("OMP_NUM_THREADS", str(_physical_cores())) else [count]
    )


@cache
def _physical_cores() -> int:
    lists = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({path.read_text() for path in lists})


def fitting_threads(requested: int | None, compiled_for: int) -> int:
    """Validate `requested`, or default to `compiled_for`, capped at the available CPUs."""
    count = thread_count(requested)
    return min(count, compiled_for) if requested is None else count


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
