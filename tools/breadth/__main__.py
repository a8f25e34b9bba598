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

from tools.breadth.measure import add_arguments
from tools.breadth.models import MODELS

Figures = dict[str, dict[str, Any]]
_SETS = {
    "all": [*MODELS],
    "open": [name for name, entry in MODELS.items() if not entry.is_set_aside],
    "set-aside": [name for name, entry in MODELS.items() if entry.is_set_aside],
}


def _measured(name: str, options: argparse.Namespace) -> Figures:
    """With an empty disk cache."""
    command = [sys.executable, "-m", "tools.breadth.measure", name, "--peers", *options.peers]
    command += [f"--threads={options.threads}", f"--seconds={options.seconds}"]
    command += [f"--quantize={options.quantize}"] * bool(options.quantize)
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"ITC_CACHE_DIR": cache}
        try:
            done = subprocess.run(
                command, env=variables, capture_output=True, text=True, timeout=options.limit
            )
        except subprocess.TimeoutExpired:
            return {"itc": {"failure": f"no result in {options.limit} s"}}
    if done.returncode:
        return {"itc": {"failure": done.stderr.strip().rpartition("\n")[2]}}
    return json.loads(done.stdout)


def _speedup(figures: Figures) -> float | None:
    times = {engine: one["latency_ms"] for engine, one in figures.items() if "latency_ms" in one}
    ours = times.pop("itc", None)
    return min(times.values()) / ours if ours and times else None


def _wait_ratio(figures: Figures) -> float | None:
    ours, theirs = (figures.get(engine, {}).get("wait_s") for engine in ("itc", "openvino"))
    return ours and theirs and ours / theirs


def _row(name: str, figures: Figures, peers: list[str]) -> str:
    def cell(engine: str, figure: str, form: str) -> str:
        value = figures.get(engine, {}).get(figure)
        return "" if value is None else format(value, form)

    ours, speedup = figures["itc"], _speedup(figures)
    cells = [name + " *" * MODELS[name].is_set_aside]
    cells += [cell(engine, "latency_ms", ".1f") for engine in ("itc", *peers)]
    cells += [f"**{speedup:.2f}**" if speedup else "", cell("itc", "untuned", ".0%")]
    cells += [cell(engine, "wait_s", ".1f") for engine in ("itc", "openvino")]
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
    parser.add_argument("--limit", type=int, default=400, help="seconds for each model's process")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options, results = parser.parse_args(), dict[str, Figures]()
    columns = [
        "Model",
        "ITC, ms",
        *options.peers,
        "Speedup",
        "Untuned",
        "Wait, s",
        "OpenVINO's",
        "Left to PyTorch",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in (name for given in options.models for name in _SETS.get(given, [given])):
        results[name] = _measured(name, options)
        print(_row(name, results[name], options.peers), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1), "utf-8")
    speedups = {name: _speedup(figures) for name, figures in results.items()}
    aside = {name: ratio for name, ratio in speedups.items() if MODELS[name].is_set_aside}
    print(f"\n{_mean_line('Speedup', speedups)}\n{_mean_line('Set aside (*)', aside)}")
    print(_mean_line("Wait over OpenVINO's", {n: _wait_ratio(x) for n, x in results.items()}))


if __name__ == "__main__":
    main()
