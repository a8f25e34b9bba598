"""Race `itc.accelerate` on many architectures, each in its own process, on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tools.breadth.measure import PEERS, add_arguments
from tools.breadth.models import MODELS

Figures = dict[str, dict[str, Any]]
_WAITERS = "itc", "openvino"
_COLUMNS = ("Model", "", "ITC", "OpenVINO", "ONNX Runtime", "Eager", "Speedup", "Untuned")
_COLUMNS += ("ITC's wait", "OpenVINO's wait", "Left to PyTorch")
_SETS = {
    "all": [*MODELS],
    "open": [name for name, entry in MODELS.items() if not entry.is_set_aside],
    "set-aside": [name for name, entry in MODELS.items() if entry.is_set_aside],
}


def _measured(name: str, options: argparse.Namespace) -> dict[str, Figures]:
    """For each precision, with an empty disk cache."""
    command = [sys.executable, "-m", "tools.breadth.measure", name, "--peers", *options.peers]
    command += ["--precisions", *options.precisions, f"--threads={options.threads}"]
    with tempfile.TemporaryDirectory() as cache:
        try:
            done = subprocess.run(
                [*command, f"--seconds={options.seconds}"],
                env=os.environ | {"ITC_CACHE_DIR": cache},
                capture_output=True,
                text=True,
                timeout=options.limit,
            )
            if not done.returncode:
                # A peer's C++ code may print too.
                return json.loads(next(x for x in done.stdout.splitlines() if x.startswith('{"')))
            failure = done.stderr.strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            failure = f"no result in {options.limit} s"
    return {precision: {"itc": {"failure": failure}} for precision in options.precisions}


def _speedup(figures: Figures) -> float | None:
    times = {engine: one["latency_ms"] for engine, one in figures.items() if "latency_ms" in one}
    ours = times.pop("itc", None)
    return min(times.values()) / ours if ours and times else None


def _wait_ratio(figures: Figures) -> float | None:
    ours, theirs = (figures.get(engine, {}).get("wait_s") for engine in _WAITERS)
    return ours and theirs and ours / theirs


def _row(name: str, precision: str, figures: Figures) -> str:
    def cell(engine: str, figure: str, form: str) -> str:
        value = figures.get(engine, {}).get(figure)
        return "" if value is None else format(value, form)

    ours, speedup = figures["itc"], _speedup(figures)
    cells = [name + " *" * MODELS[name].is_set_aside, precision]
    cells += [cell(engine, "latency_ms", ".1f") for engine in ("itc", *PEERS)]
    cells += [f"**{speedup:.2f}**" if speedup else "", cell("itc", "untuned", ".0%")]
    # An int8 compile comes second in its process, so its wait is not that of a first call.
    cells += [cell(engine, "wait_s", ".1f") * (precision == "fp32") for engine in _WAITERS]
    return f"| {' | '.join([*cells, ours.get('failure') or '; '.join(ours['fallbacks'])])} |"


def _mean_line(subject: str, ratios: dict[str, float | None]) -> str:
    known = {name: ratio for name, ratio in ratios.items() if ratio}
    if not known:
        return f"{subject}: none was measured"
    low, high = (
        f"{known[name]:.2f} ({name})"
        for name in (min(known, key=known.get), max(known, key=known.get))
    )
    mean = geometric_mean(known.values())
    return (
        f"{subject}, {len(known)} of {len(ratios)}: geometric mean {mean:.2f}, from {low} to {high}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.breadth", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=[*_SETS, *MODELS], default=["all"])
    add_arguments(parser)
    parser.add_argument("--limit", type=int, default=900, help="seconds for each model's process")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options, results = parser.parse_args(), dict[str, dict[str, Figures]]()
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for name in (name for given in options.models for name in _SETS.get(given, [given])):
        results[name] = _measured(name, options)
        print(*(_row(name, *item) for item in results[name].items()), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1), "utf-8")
    for precision in options.precisions:
        speedups = {name: _speedup(figures[precision]) for name, figures in results.items()}
        aside = {name: ratio for name, ratio in speedups.items() if MODELS[name].is_set_aside}
        print(f"\n{_mean_line(f'{precision} speedup', speedups)}")
        print(_mean_line("Of those set aside (*)", aside))
    waits = {name: _wait_ratio(figures.get("fp32", {})) for name, figures in results.items()}
    print(f"\n{_mean_line('Wait over that of OpenVINO', waits)}")


if __name__ == "__main__":
    main()
