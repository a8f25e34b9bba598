"""Draw the JSON of a benchmark run as bars of latency."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from itc_mlir.support.files import replacing

_ENGINES = {
    "itc": ("ITC", "#0b6e4f"),
    "openvino": ("OpenVINO", "#8d99ae"),
    "onnxruntime": ("ONNX Runtime", "#c9ced6"),
}


def draw(results: dict[str, Any]) -> Figure:
    """One panel for each workload and precision, each with its own scale."""
    workloads = list(dict.fromkeys(race["workload"] for race in results["races"]))
    precisions = list(dict.fromkeys(race["precision"] for race in results["races"]))
    figure = Figure((3.1 * len(workloads), 1.35 * len(precisions) + 0.4), layout="constrained")
    panels = figure.subplots(len(precisions), len(workloads), sharey=True, squeeze=False)
    for race in results["races"]:
        panel = panels[precisions.index(race["precision"])][workloads.index(race["workload"])]
        for engine, (label, colour) in reversed(_ENGINES.items()):
            bars = panel.barh(label, race["engines"][engine]["latency_ms"], color=colour)
            panel.bar_label(bars, fmt="%.3g", padding=3, fontsize=9)
        panel.set_title(f"{race['workload']} {race['precision']}", loc="left", fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.18)
        panel.tick_params(length=0, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    machine = f"{results['cpu']}, {results['threads']} threads"
    figure.suptitle(f"Milliseconds per inference, lower is better ({machine})", fontsize=11)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="what --json wrote")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    options = parser.parse_args()
    figure = draw(json.loads(options.results.read_text("utf-8")))
    with replacing(options.picture) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


if __name__ == "__main__":
    main()
