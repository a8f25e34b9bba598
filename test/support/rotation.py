"""Chooses which cases of a test marked `sampled(n)` are quick."""

import math
import subprocess
import zlib
from contextlib import suppress


def sample_of(root):
    """A number that changes with the commit, or without git with the source."""
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "rev-parse", "HEAD"]
            return int(subprocess.check_output(command, cwd=root, stderr=subprocess.PIPE)[:6], 16)
    sources = sorted(root.glob("itc_mlir/**/*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def quick_cases(names, every, sample):
    """One name in `every`. That many samples in a row choose each name at least once."""
    # Not by position, which would keep one value of the fastest-changing parameter.
    ring = sorted(names, key=lambda name: zlib.crc32(name.encode()))
    count = math.ceil(len(ring) / every)
    return {ring[(sample * count + step) % len(ring)] for step in range(count)}
