"""Measure a compiled language model's perplexity on a text file."""

import argparse

from itc_mlir.cli.language_models import Checkpoint, add_language_model_arguments, read_text
from itc_mlir.support.errors import InputError
from itc_mlir.support.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model_arguments(parser)
    add = parser.add_argument
    add("text", metavar="FILE", help="UTF-8 text")
    add("--row-length", type=int, default=256, metavar="N", help="the tokens of a context (256)")


def run(options: argparse.Namespace) -> None:
    if options.row_length < 2:
        raise InputError(f"--row-length must be 2 or more, not {options.row_length}")
    text = read_text(options.text)
    llm = Checkpoint.load(options).compile(options, options.row_length)
    ids = llm.text_ids(text)
    with progress("Predicting the text"):
        perplexity = llm.perplexity(ids, options.row_length)
    print(f"perplexity {perplexity:.4f} on {len(ids)} tokens, in rows of {options.row_length}")
