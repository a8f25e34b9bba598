"""Compile a model and run it once."""

import argparse

import itc_mlir as itc
from itc_mlir.cli.options import add_compile_arguments, add_model_arguments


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
    parser.add_argument("--interpret", action="store_true", help="use the NumPy interpreter")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from itc_mlir.cli.arrays import write_outputs
    from itc_mlir.cli.models import load_subject

    subject = load_subject(options)
    if options.interpret:
        result = itc.interpret(subject.module(), *subject.input_arrays())
    else:
        result = subject.call_of(subject.compile(options))()
    outputs = {f"output_{i}": array for i, array in enumerate(subject.arrays_in(result))}
    if options.output:
        write_outputs(outputs, options.output)
        return
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}\n{np.array2string(array, threshold=100)}")


def _array_file(path: str) -> str:
    if not path.endswith((".npy", ".npz")):
        raise argparse.ArgumentTypeError(f"{path} must end in .npy or .npz")
    return path
