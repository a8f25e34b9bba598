"""Search for the fastest recipe that meets a target of accuracy."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import itc_mlir as itc
from itc_mlir.cli.commands.compare import profile_of
from itc_mlir.cli.options import add_machine_arguments, add_model_arguments, seconds
from itc_mlir.support.errors import MissedTargetError
from itc_mlir.support.user_code import load_user_code

if TYPE_CHECKING:
    from itc_mlir.cli.models import Subject

_PASSED_ON = (
    *("min_sqnr", "max_error", "min_metric", "validation", "time_budget", "max_iterations"),
    *("candidate_timeout", "output", "scheduler", "threads", "target", "dynamic"),
)
_REPORTED_SAMPLES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_machine_arguments(parser)
    parser.set_defaults(quantize="w8a8")
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="the recipe to write")
    goal = parser.add_mutually_exclusive_group(required=True).add_argument
    goal("--min-sqnr", type=float, metavar="DB", help="the least SQNR of the worst output")
    goal("--max-error", type=float, metavar="X", help="the largest absolute error")
    goal("--min-metric", type=float, metavar="X", help="the least value of --metric")
    add("--metric", metavar="FILE.py:NAME", help="a function of (expected, got)")
    add("--validation", metavar="FILE", help="inputs to confirm on; by default, a held-out quarter")
    add("--time-budget", type=seconds, metavar="SECONDS", help="by default, 240")
    add("--max-iterations", type=int, metavar="N", help="the most candidates; by default, 60")
    add("--candidate-timeout", type=seconds, metavar="SECONDS", help="when to give one up as hung")
    add("--history", metavar="FILE", help="where to resume from; by default, OUTPUT.history.json")
    add("--scheduler", metavar="ADDRESS", help="measure on this Dask scheduler's workers")
    add("--html", metavar="FILE", help="also write a report for a browser")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    subject, missed = load_subject(options), None
    given = {name: value for name in _PASSED_ON if (value := getattr(options, name)) is not None}
    try:
        recipe: Any = itc.tune(
            *(subject.model, subject.args, subject.kwargs, options.quantize, subject.calibration),
            metric=options.metric and load_user_code(options.metric, "function"),
            history=options.history or f"{Path(options.output).with_suffix('')}.history.json",
            **given,
        )
    except MissedTargetError as error:
        recipe, missed = error.recipe, error
    print(f"wrote {options.output}")
    if options.html and not recipe.tuning.interrupted:
        _report(subject, recipe, options)
    if missed:
        raise missed
    if recipe.tuning.interrupted:
        raise KeyboardInterrupt


def _report(subject: "Subject", recipe: Any, options: argparse.Namespace) -> None:
    """The errors are the baseline's, which the search set out to mend. The times are the best's."""
    from itertools import islice

    from itc_mlir.analysis.subject import read_samples

    module = replace(subject, quantize=None).module()
    calibration: Any = itc.calibrate(module, subject.calibration, threads=options.threads)
    data = list(islice(read_samples(module, subject.calibration), _REPORTED_SAMPLES))
    baseline = recipe.tuning.candidates[0].recipe
    example = subject.model, subject.args, subject.kwargs
    comparison = itc.compare(*example, baseline, calibration, data=data, dynamic=subject.dynamic)
    profile = profile_of(replace(subject, quantize=recipe, calibration=calibration), options)
    itc.save_report(options.html, comparison, profile, recipe)
