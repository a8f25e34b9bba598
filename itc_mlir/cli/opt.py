"""`itc-opt`: read a module, run passes and write it, as mlir-opt does. Never imports torch."""

import argparse
import inspect
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TextIO

from xdsl.passes import ModulePass

from itc_mlir.cli.expectations import check_expectations
from itc_mlir.cli.messages import shorten_warnings
from itc_mlir.errors import FormatError, InputError, ItcError
from itc_mlir.files import replacing
from itc_mlir.pipeline import PASSES, pass_class, resolve_passes, run_pass
from itc_mlir.storage import print_module, save
from itc_mlir.storage.reading import Loaded, SourceError, read_module, read_text
from itc_mlir.storage.writing import write_stream

_SPLIT_MARKER = "// -----"


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    shorten_warnings()
    try:
        return _Run(_parse_arguments(sys.argv[1:] if argv is None else argv)).run()
    except ItcError as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        return 130


class _Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.passes = resolve_passes(options.passes)
        self.name = "<stdin>" if options.input == "-" else options.input
        self.seconds: dict[str, float] = {}

    def run(self) -> int:
        results, failed = list[Loaded](), False
        for text in self._chunks():
            try:
                results += self._checked(text)
            except ItcError as error:
                _report(error)
                failed = True
        if not failed or self.options.output == "-":
            with self._timed("write"):
                self._write(results)
        if self.options.timing:
            self._report_times()
        return int(failed)

    def _chunks(self) -> Iterator[str]:
        text = _read_stdin() if self.options.input == "-" else read_text(self.options.input)
        if not self.options.split:
            yield text
            return
        lines_before = 0
        for chunk in re.split(rf"^{_SPLIT_MARKER}[ \t]*$", text, flags=re.MULTILINE):
            # The blank lines keep the line numbers in messages true.
            yield "\n" * lines_before + chunk
            lines_before += chunk.count("\n")

    def _checked(self, text: str) -> list[Loaded]:
        if not self.options.verify_diagnostics:
            return [self._transformed(text)]
        try:
            loaded = self._transformed(text)
        except ItcError as error:
            check_expectations(text, self.name, error)
            return []
        check_expectations(text, self.name, None)
        return [loaded]

    def _transformed(self, text: str) -> Loaded:
        with self._timed("parse"):
            loaded = read_module(text, self.name)
        for step in self.passes:
            if self.options.print_before:
                self._dump("Before", step, loaded)
            with self._timed(step.name):
                run_pass(loaded.module, step)
            if self.options.print_after:
                self._dump("After", step, loaded)
        return loaded

    def _dump(self, when: str, step: ModulePass, loaded: Loaded) -> None:
        print(f"// -----// IR Dump {when} {step.name} //----- //", file=sys.stderr)
        print_module(loaded.module, sys.stderr, self.options.generic)

    def _write(self, results: list[Loaded]) -> None:
        output, generic = self.options.output, self.options.generic
        if len(results) == 1 and not _is_stream(output):
            save(results[0].module, output, generic=generic)
            return
        with _opened(output) as stream:
            for index, loaded in enumerate(results):
                stream.write(f"\n{_SPLIT_MARKER}\n" if index else "")
                write_stream(loaded.module, stream, loaded.weights_file, generic)

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] = self.seconds.get(step, 0) + time.perf_counter() - start

    def _report_times(self) -> None:
        total = sum(self.seconds.values())
        print("Execution time report", file=sys.stderr)
        for step, seconds in [*self.seconds.items(), ("Total", total)]:
            print(f"{seconds:10.4f} s {seconds / (total or 1):7.1%}  {step}", file=sys.stderr)


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stream:
            return stream.read()
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read <stdin> as MLIR text: {error}") from error


def _is_stream(output: str) -> bool:
    """Whether the output is written in place, as /dev/null and a named pipe must be."""
    path = Path(output)
    return output in ("-", "/dev/stdout") or path.is_char_device() or path.is_fifo()


@contextmanager
def _opened(output: str) -> Iterator[TextIO]:
    try:
        if output == "-":
            yield sys.stdout
            sys.stdout.flush()
        elif _is_stream(output):
            with open(output, "w", encoding="utf-8") as stream:
                yield stream
        else:
            with replacing(output) as temporary, temporary.open("w", encoding="utf-8") as stream:
                yield stream
    except OSError as error:
        raise FormatError(f"cannot write {output}: {error.strerror}") from error


def _report(error: ItcError) -> None:
    if isinstance(error, SourceError):
        print(f"{error.place}: error: {error.reason}{error.excerpt}", file=sys.stderr)
    else:
        print(f"itc-opt: error: {error}", file=sys.stderr)


class _Arguments(argparse.ArgumentParser):
    def format_help(self) -> str:
        # Describing the passes imports them all, which only --help should pay for.
        for action in self._actions:
            if action.const in PASSES:
                summary = str(inspect.getdoc(pass_class(action.const))).partition("\n\n")[0]
                action.help = summary.replace("%", "%%")
        return super().format_help()


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _argument_parser()
    options, unknown = parser.parse_known_args([_as_pipeline(word) for word in argv])
    for word in unknown:
        if not word.startswith("-"):
            raise InputError(f"expected one input file, but there is also {word!r}")
        flags = parser._option_string_actions
        nearest = get_close_matches(word.partition("=")[0], flags, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see --help"
        raise InputError(f"unknown pass or option {word}; {hint}")
    return options


def _as_pipeline(word: str) -> str:
    """`--pass=options` and `-pass` are mlir-opt's other spellings of a pipeline of one pass."""
    name, _, settings = word.lstrip("-").partition("=")
    is_pass = word.startswith("-") and name in PASSES
    return f"--pass-pipeline={name}{{{settings}}}" if is_pass else word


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
    flag(
        "--split-input-file", dest="split", help=f"treat each part between '{_SPLIT_MARKER}' alone"
    )
    flag("--verify-diagnostics", help="succeed only if errors match the 'expected-error' comments")
    for when in ("before", "after"):
        names = f"--mlir-print-ir-{when}-all", f"--print-ir-{when}-all"
        flag(*names, dest=f"print_{when}", help=f"print the module to stderr {when} each pass")
    flag("--mlir-print-op-generic", "--print-op-generic", dest="generic", help="use generic syntax")
    flag("--mlir-timing", "--timing", dest="timing", help="print each pass's time to stderr")
    passes = parser.add_argument_group("passes")
    for name in PASSES:
        passes.add_argument(f"--{name}", dest="passes", action="append_const", const=name)
    return parser


if __name__ == "__main__":
    sys.exit(main())
