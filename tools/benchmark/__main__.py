"""Race ITC against OpenVINO, ONNX Runtime and eager PyTorch. Run it on an idle machine."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import transformers
from rich.console import Console

from tools.benchmark import report
from tools.benchmark.race import BF16, DYNAMIC, ENGINES, PRECISIONS, Settings, run_race
from tools.benchmark.startup import DEFAULT_WORKLOADS, PARTS, Startup
from tools.workloads import HELD_OUT, MAIN, MIXED, WORKLOADS

_SELECTIONS = {name: (workload,) for name, workload in WORKLOADS.items()}
_SELECTIONS |= {"main": MAIN + MIXED, "fixed": MAIN, "mixed": MIXED, "held-out": HELD_OUT}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=_SELECTIONS, default=["main"])
    add("-p", "--precisions", nargs="+", choices=(*PRECISIONS, BF16), default=PRECISIONS)
    add("-e", "--engines", nargs="+", choices=(*ENGINES, DYNAMIC), default=ENGINES)
    add("-t", "--threads", type=int, default=2)
    add("--target", help="ITC's target, by default the host")
    add("--seconds", type=float, default=2.0, help="how long to time each engine on each workload")
    add("--quality", action="store_true", help="compare with eager on the evaluation data")
    add("--memory", action="store_true", help="measure each loaded model in a process of its own")
    add("--startup", nargs="*", choices=PARTS, help="only the startup table, by default `compile`")
    add("--rounds", type=int, default=3, help="of the startup table; 0 leaves it out of a race")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def main() -> None:
    options = _options()
    settings = Settings(**{key: getattr(options, key) for key in Settings.__dataclass_fields__})
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    show, console = partial(Console(stderr=True).print, highlight=False), Console(width=110)
    workloads = [workload for name in options.workloads for workload in _SELECTIONS[name]]
    is_whole = options.workloads == ["main"]
    races, rows = [], {}
    if options.startup is None:
        for workload, precision in product(workloads, options.precisions):
            show(f"Measuring {workload.name} {precision}")
            races.append(run_race(workload, precision, settings))
        console.print(report.table(races, settings))
    if options.startup is not None or (is_whole and options.rounds and "itc" in options.engines):
        names = DEFAULT_WORKLOADS if is_whole else [workload.name for workload in workloads]
        with_openvino, rounds = "openvino" in options.engines, max(options.rounds, 1)
        startup = Startup(names, options.precisions, with_openvino, options.threads, rounds)
        rows = startup.measure(options.startup or ["compile"], show)
        console.print(report.startup_table(rows))
    if options.json:
        report.write_json(races, rows, settings, options.json)


if __name__ == "__main__":
    main()
