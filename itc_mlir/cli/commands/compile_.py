"""Compile a model to an artifact, or to a library for C."""

import argparse
from typing import Any

import itc_mlir as itc
from itc_mlir.cli.language_models import read_text, repository_of
from itc_mlir.cli.options import add_compile_arguments, add_model_arguments
from itc_mlir.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument(
        "--task",
        choices=["embed", "rerank", "generate"],
        help="make a pipeline that takes text, from hf:org/name or hf:FOLDER",
    )
    parser.add_argument("--max-length", type=int, metavar="N", help="a pipeline's most tokens")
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
    if options.task is None and options.max_length is not None:
        raise InputError("--max-length is for a pipeline: add --task")
    fast = _pipeline(options) if options.task else load_subject(options).compile(options)
    if options.output is not None:
        fast.save(options.output)


def _pipeline(options: argparse.Namespace) -> Any:
    """Calibration is a text file, with a text on each line, or a query, a tab and a passage."""
    if options.inputs or options.entry or not options.verify:
        raise InputError("--input, --entry and --no-verify do not go with --task")
    texts: Any = options.calibration and read_text(options.calibration).splitlines()
    if texts and options.task == "rerank":
        texts = [line.partition("\t")[::2] for line in texts]
    names = "max_length", "threads", "target", "cache", "dump_dir"
    settings = {name: getattr(options, name) for name in names}
    name = repository_of(options.model)
    return itc.compile_pipeline(name, options.task, options.quantize, calibration=texts, **settings)
