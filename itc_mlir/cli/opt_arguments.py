"""The command line of `itc-opt`, which follows that of mlir-opt."""

import argparse
import inspect
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from xdsl.passes import get_pass_option_infos

from itc_mlir.cli.options import (
    add_entry_argument,
    add_general_arguments,
    add_version_argument,
    load_plugins,
)
from itc_mlir.compiler.pipeline import pass_class, pass_names
from itc_mlir.support.errors import InputError

SPLIT_MARKER = "// -----"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    argv = [_with_two_dashes(word) for word in argv]
    # A plugin's passes are flags, so plugins load before the other flags are read.
    early = argparse.ArgumentParser("itc-opt", add_help=False, allow_abbrev=False)
    add_general_arguments(early)
    load_plugins(early.parse_known_args(argv)[0])
    parser = _argument_parser()
    options, unknown = parser.parse_known_args([_as_pipeline(word) for word in argv])
    for word in unknown:
        if not word.startswith("-"):
            raise InputError(f"expected one input file, but there is also {word!r}")
        flags = parser._option_string_actions
        nearest = get_close_matches(word.partition("=")[0], flags, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see --help"
        raise InputError(f"unknown pass or option {word}; {hint}")
    for name in (*options.print_before, *options.print_after):
        pass_class(name)
    return options


def describe_options(name: str) -> list[str]:
    return [
        f"{option.name.replace('_', '-')}=<{option.expected_type.partition('|')[0]}>"
        + ("" if option.default_value in (None, "None") else f" (default: {option.default_value})")
        for option in get_pass_option_infos(pass_class(name))
    ]


def _describe_pass(name: str) -> str:
    summary = str(inspect.getdoc(pass_class(name))).partition("\n\n")[0]
    options = describe_options(name)
    return f"{summary} Options: {', '.join(options)}." if options else summary


class _Arguments(argparse.ArgumentParser):
    def format_help(self) -> str:
        # Describing the passes imports them all, which only --help should pay for.
        for action in self._actions:
            if action.const in pass_names():
                action.help = _describe_pass(action.const).replace("%", "%%")
        return super().format_help()


def _with_two_dashes(word: str) -> str:
    name = word.partition("=")[0]
    is_long = name.startswith("-") and name[1:].replace("-", "_").isidentifier() and len(name) > 2
    return f"-{word}" if is_long and not name.startswith("--") else word


def _as_pipeline(word: str) -> str:
    """`--pass=options` is mlir-opt's other spelling of a pipeline of one pass."""
    name, _, settings = word.removeprefix("--").partition("=")
    is_pass = word.startswith("--") and name in pass_names()
    return f"--pass-pipeline={name}{{{settings}}}" if is_pass else word


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of elements")
    return int(text)


def _argument_parser() -> argparse.ArgumentParser:
    parser = _Arguments(
        prog="itc-opt",
        usage="%(prog)s [options] [passes] [input]",
        description="Read a module of MLIR, run passes on it in the order given, and write it.",
        allow_abbrev=False,
    )

    def flag(*names: str, **settings: Any) -> None:
        parser.add_argument(*names, action="store_true", **settings)

    parser.add_argument("input", nargs="?", default="-", help="a .mlir file (default: stdin)")
    parser.add_argument(
        "-o",
        dest="output",
        default="-",
        help="the output file, with its weights beside it (default: stdout)",
    )
    parser.add_argument(
        "-p",
        "--pass-pipeline",
        dest="passes",
        action="append",
        default=[],
        metavar="PIPELINE",
        help="passes to run, such as 'builtin.module(cse,fuse-conv-relu)'",
    )
    add_version_argument(parser)
    add_general_arguments(parser)
    flag("--export-linalg", help="write upstream dialects with the weights inside, for mlir-opt")
    flag("--split-input-file", dest="split", help=f"treat each part between '{SPLIT_MARKER}' alone")
    flag("--verify-diagnostics", help="succeed only if diagnostics match the 'expected-' comments")
    flag("--allow-unregistered-dialect", help="accept ops of unknown dialects, in generic syntax")
    flag("--show-dialects", help="list the dialects and exit")
    for when in ("before", "after"):
        names = f"--mlir-print-ir-{when}-all", f"--print-ir-{when}-all"
        flag(*names, dest=f"print_{when}_all", help=f"print the module to stderr {when} each pass")
        parser.add_argument(
            f"--mlir-print-ir-{when}",
            dest=f"print_{when}",
            action="extend",
            type=lambda names: names.split(","),
            default=[],
            metavar="PASSES",
            help=f"print the module to stderr {when} these passes",
        )
    flag("--mlir-print-ir-after-change", dest="after_change", help="print it only if it changed")
    flag("--mlir-print-ir-after-failure", dest="after_failure", help="print it if a pass fails")
    parser.add_argument(
        "--mlir-pass-pipeline-crash-reproducer",
        dest="reproducer",
        metavar="FILE",
        help="if a pass fails, write its name and the module as it was before",
    )
    flag("--run-reproducer", help="run the pass that such a file names")
    add_entry_argument(parser)
    flag("--mlir-print-op-generic", "--print-op-generic", dest="generic", help="use generic syntax")
    flag("--mlir-print-debuginfo", dest="debug_info", help="print a location for every op")
    parser.add_argument(
        "--mlir-elide-elementsattrs-if-larger",
        dest="most_elements",
        type=_count,
        metavar="N",
        help="leave out the values of constants and weights with more elements",
    )
    flag("--mlir-timing", "--timing", dest="timing", help="print each pass's time to stderr")
    flag(
        "--mlir-pass-statistics",
        dest="statistics",
        help="print the ops that each pass added and removed",
    )
    passes = parser.add_argument_group(
        "passes", "Options are given as in --quantize='recipe=w4a8'."
    )
    for name in pass_names():
        passes.add_argument(f"--{name}", dest="passes", action="append_const", const=name)
    return parser
