"""Write a model as MLIR in the itc dialect, with its weights beside it."""

import argparse

import itc_mlir as itc
from itc_mlir.cli.options import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .mlir to write")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    itc.save(load_subject(options).module(), options.output)
