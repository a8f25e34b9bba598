"""The results of a benchmark run, as a table and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from llvmlite import binding
from rich import box
from rich.table import Table

from itc_mlir.support.files import replacing
from tools.benchmark.race import Race, Settings
from tools.benchmark.startup import Figures

_FORMAT_VERSION = 1
_PACKAGES = ("itc-mlir", "torch", "openvino", "nncf", "onnxruntime")
_COLUMNS = {
    "latency_ms": ("ms", ".2f"),
    "share_of_limit": ("of limit", ".0%"),
    "sqnr_db": ("SQNR dB", ".1f"),
    "cosine": ("cosine", ".4f"),
    "compile_s": ("compile s", ".1f"),
    "memory_mb": ("MB", ".0f"),
}


def mean_speedup(races: Sequence[Race]) -> float | None:
    speedups = [race.speedup for race in races if race.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def table(races: Sequence[Race], settings: Settings) -> Table:
    measured = {key for race in races for figures in race.figures.values() for key in figures}
    keys = [key for key in _COLUMNS if key in measured]
    title = f"{binding.get_host_cpu_name()}, {settings.threads} threads"
    result = Table("workload", "engine", title=title, box=box.HORIZONTALS)
    for heading in [_COLUMNS[key][0] for key in keys] + ["speedup"]:
        result.add_column(heading, justify="right")
    for race in races:
        for engine, figures in race.figures.items():
            cells = [format(figures[k], _COLUMNS[k][1]) if k in figures else "" for k in keys]
            speedup = f"{race.speedup:.2f}" if engine == "itc" and race.speedup else ""
            result.add_row(f"{race.workload} {race.precision}", engine, *cells, speedup)
        result.add_section()
    if mean := mean_speedup(races):
        result.caption = f"Geometric mean of ITC's speedups over the fastest peer: {mean:.2f}"
    return result


def startup_table(rows: dict[str, Figures]) -> Table:
    title = "Seconds from a PyTorch model to its first result, in a new process"
    caption = "Each ratio is ITC's time over OpenVINO's."
    result = Table("", title=title, caption=caption, box=box.HORIZONTALS)
    for heading in ("OpenVINO", "ITC, empty cache", "ratio", "ITC, warm cache", "ratio"):
        result.add_column(heading, justify="right")
    for name, figures in rows.items():
        peer = figures.get("openvino")
        cells = [peer]
        for ours in (figures["empty"], figures["warm"]):
            cells += [ours, peer and ours / peer]
        result.add_row(name, *("" if cell is None else f"{cell:.2f}" for cell in cells))
    return result


def write_json(
    races: Sequence[Race], startup: dict[str, Figures], settings: Settings, path: Path
) -> None:
    document = {
        "version": _FORMAT_VERSION,
        "cpu": binding.get_host_cpu_name(),
        "threads": settings.threads,
        "target": settings.target,
        "packages": {d.name: d.version for d in distributions() if d.name in _PACKAGES},
        "mean_speedup": mean_speedup(races),
        "races": [
            {
                "workload": race.workload,
                "precision": race.precision,
                "speedup": race.speedup,
                "engines": {engine: _finite(figures) for engine, figures in race.figures.items()},
            }
            for race in races
        ],
        "startup": startup,
    }
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    """JSON has no infinity, which is the SQNR of an exact result."""
    return {key: value if math.isfinite(value) else None for key, value in figures.items()}
