"""Write a model in a format that other tools read."""

import argparse

import itc_mlir as itc
from itc_mlir.cli.options import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--format",
        default="linalg",
        help="linalg, the default, is one self-contained file of upstream MLIR dialects",
    )


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    itc.export(load_subject(options).module(), options.output, options.format)
