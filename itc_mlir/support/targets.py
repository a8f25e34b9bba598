"""What the kernel generators and LLVM need to know about a CPU, as data."""

import ctypes
import difflib
import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from itc_mlir.support.errors import InputError, UnsupportedError

KIB = 1024
CACHE_LINE = 64
ARM_FEATURES = {"neon": (16, 1), "dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
"""The entry of Linux's auxiliary vector that reports each, and the bit. LLVM does not know them."""
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    """The LLVM features that the code may use, and so that a CPU must have to run it."""
    vector_bytes: int
    registers: int
    byte_dot: str | None = None
    """The four-way dot product in hardware: `u8` times `i8`, `i8` times `i8`, or none."""
    pair_dot: bool = False
    """Whether it instead has two-way dots: of 16-bit halves, and of bytes with saturation."""
    bf16_dot: bool = False
    """Whether it has a two-way dot of bfloat16 with float32 sums."""
    matrix_dot: bool = False
    """Whether it multiplies a 2 x 8 by an 8 x 2 matrix of `i8` in one instruction."""
    multiply_adds_per_cycle: float = 2
    """This and the next are in whole vectors."""
    loads_per_cycle: float = 2
    l1_bytes: int = 32 * KIB
    l1_ways: int = 8
    l2_bytes: int = 512 * KIB
    l2_bytes_per_cycle: float = 24
    shared_bytes_per_cycle: float = 8
    """How fast one core reads what is not in its own caches."""

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector."""
        return self.vector_bytes // 4


_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 64, 32, "u8", l2_bytes=1024 * KIB)

# From most to least capable within each architecture.
TARGETS = {
    target.name: target
    for target in (
        replace(_VNNI, name="avx512-bf16", features=(*_VNNI.features, "avx512bf16"), bf16_dot=True),
        _VNNI,
        Target("avx512", "x86_64", _AVX512, 64, 32, pair_dot=True, l2_bytes=1024 * KIB),
        Target("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), 32, 16, "u8"),
        Target("avx2", "x86_64", _AVX2, 32, 16, pair_dot=True),
        Target(
            "neon-i8mm", "aarch64", (*ARM_FEATURES,), 16, 32, "i8", bf16_dot=True, matrix_dot=True
        ),
        Target("neon-dot", "aarch64", ("neon", "dotprod"), 16, 32, "i8"),
        Target("neon", "aarch64", ("neon",), 16, 32),
    )
}

# Where a core differs from the defaults when it runs 512-bit code.
_AVX512_CORES: dict[str, dict[str, float]] = {
    "znver4": {"multiply_adds_per_cycle": 1, "loads_per_cycle": 1},
    "znver5": {"l2_bytes_per_cycle": 48, "shared_bytes_per_cycle": 12},
}


def resolve_target(name: str | None, for_bf16: bool = False) -> Target:
    """The target of that name, or for None or "host" the best that this machine runs."""
    if name is None or name == "host":
        return host_target(for_bf16)
    if name not in TARGETS:
        nearest = difflib.get_close_matches(str(name), TARGETS, 1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(TARGETS)}"
        raise InputError(f"unknown target {name!r}; {hint}")
    return TARGETS[name]


def resolve_targets(names: str | Sequence[str] | None) -> list[Target]:
    """Several are a list, or joined by commas. The best that this machine runs comes first."""
    listed = names.split(",") if isinstance(names, str) else names
    if listed is not None and not (isinstance(listed, Sequence) and listed):
        raise InputError(f"the target must be a name or a list of names, not {names!r}")
    resolved = (resolve_target(name and str(name).strip()) for name in listed or [None])
    targets = {target.name: target for target in resolved}.values()
    best = best_runnable(targets)
    return sorted(targets, key=lambda target: target is not best)


@cache
def host_target(for_bf16: bool = False) -> Target:
    """Code without bfloat16 products does not ask for their instruction, so more CPUs run it."""
    best = best_runnable(t for t in TARGETS.values() if for_bf16 or t.matrix_dot or not t.bf16_dot)
    if best is None:
        raise UnsupportedError(
            "native code runs on Linux, on an x86-64 CPU with AVX2 and FMA or on an AArch64 CPU\n"
            "hint: name a target to compile for another machine, or use itc.interpret"
        )
    rates = _AVX512_CORES.get(llvm.get_host_cpu_name(), {}) if best.vector_bytes == 64 else {}
    return replace(best, **rates, **_host_caches())  # pyright: ignore[reportArgumentType]


def best_runnable(targets: Iterable[Target]) -> Target | None:
    runnable = (target for target in targets if not missing_features(target))
    return max(runnable, key=lambda t: (t.vector_bytes, bool(t.byte_dot), t.bf16_dot), default=None)


def missing_features(target: Target) -> list[str]:
    """What this machine lacks to run code for `target`."""
    if sys.platform != "linux":
        return ["Linux"]
    if platform.machine().lower().replace("arm64", "aarch64") != target.architecture:
        return [target.architecture]
    present = dict(llvm.get_host_cpu_features())
    if target.architecture == "aarch64":
        read = ctypes.CDLL(None).getauxval
        present |= {
            name: bool(read(entry) >> bit & 1) for name, (entry, bit) in ARM_FEATURES.items()
        }
    return [feature for feature in target.features if not present.get(feature)]


def _host_caches() -> dict[str, int]:
    """A virtual machine may leave a figure out, or give 0."""
    found: dict[str, int] = {}
    for folder in _CACHES.glob("index*"):
        files = (folder / name for name in ("level", "type", "size", "ways_of_associativity"))
        level, kind, size, ways = (f.read_text().strip() if f.exists() else "0" for f in files)
        if (level, kind) == ("1", "Data"):
            found |= {"l1_bytes": int(size.removesuffix("K")) * KIB, "l1_ways": int(ways)}
        elif level == "2":
            found["l2_bytes"] = int(size.removesuffix("K")) * KIB
    return {name: figure for name, figure in found.items() if figure}
