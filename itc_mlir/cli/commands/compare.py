"""Run two versions of a model, and find the layer or the pass where they part."""

import argparse
from typing import TYPE_CHECKING, Any

import itc_mlir as itc
from itc_mlir.cli.options import add_machine_arguments, add_model_arguments
from itc_mlir.support.errors import InputError, MismatchError
from itc_mlir.support.user_code import load_user_code, names_user_code

if TYPE_CHECKING:
    from itc_mlir.cli.models import Subject


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_machine_arguments(parser)
    parser.add_argument(
        "--against", metavar="MODEL", help="the other version; by default, MODEL as ITC imports it"
    )
    parser.add_argument(
        "--passes",
        action="append",
        metavar="PIPELINE",
        help="passes to check one by one, or file.py:Class for one of your own; may be repeated",
    )
    parser.add_argument("--native", action="store_true", help="run the other as machine code")
    parser.add_argument(
        "--data",
        metavar="FILE",
        help="a .npy or .npz of inputs joined along the first axis; by default, the calibration's",
    )
    parser.add_argument(
        "--min-sqnr",
        type=float,
        metavar="DB",
        help="fail if an output falls under this; by default 60, or 20 for a quantized model",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the comparison as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a report for a browser")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    subject = load_subject(options)
    other = subject
    if options.against:
        other = load_subject(argparse.Namespace(**vars(options) | {"model": options.against}))
    args = subject.args if subject.is_torch or options.inputs else None
    comparison = itc.compare(
        *(subject.model, args, subject.kwargs, subject.quantize, subject.calibration),
        against=None if other is subject else other.model,
        passes=options.passes and list(map(_pass, options.passes)),
        **{name: getattr(options, name) for name in ("native", "data", "min_sqnr", "dynamic")},
        threads=options.threads,
        target=options.target,
    )
    print(comparison)
    if options.json:
        comparison.save_json(options.json)
    if options.html:
        itc.save_report(options.html, comparison, profile_of(other, options))
    if comparison.faulty_pass:
        raise MismatchError(f"pass {comparison.faulty_pass} changed the numbers")
    if not comparison.passed:
        raise MismatchError(f"the SQNR is {comparison.sqnr:.1f} dB, under {comparison.min_sqnr:g}")


def profile_of(subject: "Subject", options: argparse.Namespace) -> Any:
    """Unverified, since a report is wanted most where the numbers are wrong."""
    calibration = subject.calibration or (subject.quantize and vars(options).get("data"))
    example = subject.args, subject.kwargs
    fast = itc.compile(
        *(subject.model, *example, subject.quantize, calibration or None),
        threads=options.threads,
        target=options.target,
        verify=False,
        dynamic=subject.dynamic,
    )
    return itc.profile(fast, *example)


def _pass(text: str) -> Any:
    if not names_user_code(text):
        return text
    found = load_user_code(text, "pass")
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise InputError(f"cannot make the pass {text}: {error}") from error
