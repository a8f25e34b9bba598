"""Compile a model to an artifact, or to a library for C."""

import argparse

from itc_mlir.cli.options import add_compile_arguments, add_model_arguments
from itc_mlir.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a .itc for itc_mlir.runtime.load, or a .o or .so with a C header beside it",
    )


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    if options.output is None and options.dump_dir is None:
        raise InputError("there is nothing to write: add -o FILE or --dump-dir FOLDER")
    fast = load_subject(options).compile(options)
    if options.output is not None:
        fast.save(options.output)
