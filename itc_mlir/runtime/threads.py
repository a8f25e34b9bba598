"""How many threads a model uses."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from itc_mlir.errors import InputError

MOST_THREADS = 1024


def thread_count(requested: int | None) -> int:
    """The checked request, or else the cores that affinity and a container's quota allow."""
    if requested is None:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        return min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])
    if type(requested) is not int or not 1 <= requested <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}: {requested!r}")
    return requested


def fitting_threads(requested: int | None, compiled_for: int) -> int:
    """The checked request, or else as many as the work was divided for and this machine has."""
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
