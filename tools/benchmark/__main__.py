"""Race ITC against OpenVINO, ONNX Runtime and eager PyTorch. Run it on an idle machine."""

import argparse
from pathlib import Path

import transformers
from rich.console import Console

from tools.benchmark import report
from tools.benchmark.race import ENGINES, PRECISIONS, Settings, run_race
from tools.workloads import HELD_OUT, MAIN, WORKLOADS

_SELECTIONS = {name: (workload,) for name, workload in WORKLOADS.items()}
_SELECTIONS |= {"main": MAIN, "held-out": HELD_OUT}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=_SELECTIONS, default=["main"])
    add("-p", "--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("-e", "--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("-t", "--threads", type=int, default=2)
    add("--target", help="ITC's target, by default the host")
    add("--seconds", type=float, default=2.0, help="how long to time each engine on each workload")
    add("--quality", action="store_true", help="compare with eager on the evaluation data")
    add("--memory", action="store_true", help="measure each loaded model in a process of its own")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def main() -> None:
    options = _options()
    settings = Settings(**{key: getattr(options, key) for key in Settings.__dataclass_fields__})
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    progress, races = Console(stderr=True), []
    for workload in (workload for name in options.workloads for workload in _SELECTIONS[name]):
        for precision in options.precisions:
            progress.print(f"Measuring {workload.name} {precision}", highlight=False)
            races.append(run_race(workload, precision, settings))
    Console(width=100).print(report.table(races, settings))
    if options.json:
        report.write_json(races, settings, options.json)


if __name__ == "__main__":
    main()
