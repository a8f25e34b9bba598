"""Compile a model, or load a saved .itc, and run it once."""

import argparse
from collections.abc import Sequence
from typing import Any

import itc_mlir as itc
from itc_mlir.cli.options import add_compile_arguments, add_model_arguments
from itc_mlir.support.files import has_suffix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=_array_file,
        metavar="FILE",
        help="write the outputs to a .npz, or a single one to a .npy, instead of printing them",
    )
    parser.set_defaults(varies_inputs=True)
    parser.add_argument("--interpret", action="store_true", help="use the NumPy interpreter")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from itc_mlir.cli.arrays import write_outputs

    outputs = {f"output_{i}": array for i, array in enumerate(_results(options))}
    if options.output:
        write_outputs(outputs, options.output)
        return
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}\n{np.array2string(array, threshold=100)}")


def _results(options: argparse.Namespace) -> Sequence[Any]:
    from itc_mlir.cli.artifacts import is_artifact, load_artifact

    if is_artifact(options) and not options.interpret:
        _, call = load_artifact(options)
        return call()
    from itc_mlir.cli.models import load_subject

    subject = load_subject(options)
    if options.interpret:
        return subject.arrays_in(itc.interpret(subject.module(options), *subject.input_arrays()))
    return subject.arrays_in(subject.call_of(subject.compile(options))())


def _array_file(path: str) -> str:
    if not has_suffix(path, ".npy", ".npz"):
        raise argparse.ArgumentTypeError(f"{path} must end in .npy or .npz")
    return path
