"""`itc-opt`: read a module, run passes and write it, as mlir-opt does. Never imports torch."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.cli.expectations import Diagnostic, expects_remarks, mismatches
from itc_mlir.cli.instruments import Instruments
from itc_mlir.cli.messages import described, shorten_warnings, unexpected
from itc_mlir.cli.opt_arguments import SPLIT_MARKER, parse_arguments
from itc_mlir.cli.reproducers import pipeline_in, write_reproducer
from itc_mlir.compiler.pipeline import resolve_passes
from itc_mlir.dialects.module import choose_entry
from itc_mlir.ir.storage.context import DIALECTS
from itc_mlir.ir.storage.reading import Loaded, SourceError, read_module, read_text
from itc_mlir.ir.storage.writing import Detail, write_file, write_stream
from itc_mlir.support import extensions
from itc_mlir.support.errors import FormatError, ItcError
from itc_mlir.support.files import replacing
from itc_mlir.support.remarking import Remark, remarks
from itc_mlir.transforms.running import run_pass, watching


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    shorten_warnings()
    try:
        options = parse_arguments(sys.argv[1:] if argv is None else argv)
        if options.show_dialects:
            added = (name.partition(".")[0] for name in extensions.OPS)
            print(f"Available Dialects: {','.join(sorted({*DIALECTS, *added}))}")
            return 0
        return _Run(options).run()
    except ItcError as error:
        print(_described(error).shown, file=sys.stderr)
        return 1
    except Exception as error:
        print(f"itc-opt: error: {unexpected(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


class _Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.passes = [(text, resolve_passes(text)) for text in options.passes]
        self.name = "<stdin>" if options.input == "-" else options.input
        self.detail = Detail(options.debug_info, options.most_elements)
        self.instruments = Instruments(options, self.detail)

    def run(self) -> int:
        results, failed = list[Loaded](), False
        for text in self._chunks():
            loaded, diagnostics = self._diagnosed(text)
            results += [loaded] if loaded else []
            if self.options.verify_diagnostics:
                lines = mismatches(text, self.name, diagnostics)
                failed |= bool(lines)
            else:
                lines = [diagnostic.shown for diagnostic in diagnostics]
                failed |= loaded is None
            sys.stderr.writelines(f"{line}\n" for line in lines)
        if not failed or self.options.output == "-":
            with self.instruments.timed("write"):
                self._write(results)
        self.instruments.report()
        return int(failed)

    def _chunks(self) -> Iterator[str]:
        text = _read_stdin() if self.options.input == "-" else read_text(self.options.input)
        if not self.options.split:
            yield text
            return
        lines_before = 0
        for chunk in re.split(rf"^{SPLIT_MARKER}[ \t]*$", text, flags=re.MULTILINE):
            # The blank lines keep the line numbers in messages true.
            yield "\n" * lines_before + chunk
            lines_before += chunk.count("\n")

    def _diagnosed(self, text: str) -> tuple[Loaded | None, list[Diagnostic]]:
        options, loaded, diagnostics = self.options, None, list[Diagnostic]()
        listens = options.remarks or (options.verify_diagnostics and expects_remarks(text))
        with (
            remarks() if listens else nullcontext([]) as remarked,
            warnings.catch_warnings(record=True) as warned,
        ):
            try:
                loaded = self._transformed(text)
            except ItcError as error:
                diagnostics.append(_described(error, self.name))
        for warning in warned:
            message = str(warning.message)
            diagnostics.append(
                Diagnostic("warning", _line_in(message, self.name), message, f"warning: {message}")
            )
        return loaded, [*map(self._remarked, remarked), *diagnostics]

    def _remarked(self, remark: Remark) -> Diagnostic:
        if not remark.column:
            return Diagnostic("remark", None, remark.text, str(remark))
        return Diagnostic("remark", remark.line, remark.text, str(replace(remark, file=self.name)))

    def _transformed(self, text: str) -> Loaded:
        options, passes = self.options, self.passes
        with self.instruments.timed("parse"):
            loaded = read_module(text, self.name, options.allow_unregistered_dialect)
        if options.entry is not None:
            choose_entry(loaded.module, options.entry)
        if options.run_reproducer:
            pipeline = pipeline_in(text, self.name)
            passes = [(pipeline, resolve_passes(pipeline)), *passes]
        with watching(self.instruments.around):
            for pipeline, steps in passes:
                self._run(pipeline, steps, loaded.module)
        return loaded

    def _run(self, pipeline: str, steps: list[ModulePass], module: ModuleOp) -> None:
        before = module.clone() if (path := self.options.reproducer) else None
        try:
            for step in steps:
                run_pass(module, step)
        except ItcError:
            if before is not None:
                print(f"note: {write_reproducer(before, pipeline, path)}", file=sys.stderr)
            raise

    def _write(self, results: list[Loaded]) -> None:
        output, generic = self.options.output, self.options.generic
        if len(results) == 1 and not _is_stream(output) and not self.options.export_linalg:
            write_file(results[0].module, output, generic, self.detail)
            return
        with _opened(output) as stream:
            for index, loaded in enumerate(results):
                stream.write(f"\n{SPLIT_MARKER}\n" if index else "")
                if self.options.export_linalg:
                    from itc_mlir.exporters.mlir_text import write_linalg

                    write_linalg(loaded.module, stream, generic, self.detail)
                else:
                    write_stream(loaded.module, stream, loaded.weights_file, generic, self.detail)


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


def _described(error: ItcError, name: str = "") -> Diagnostic:
    if isinstance(error, SourceError):
        shown = f"{error.place}: error: {error.reason}{error.excerpt}"
        return Diagnostic("error", error.line, error.reason, shown)
    shown = f"itc-opt: error: {described(error)}"
    return Diagnostic("error", _line_in(str(error), name), str(error), shown)


def _line_in(message: str, name: str) -> int | None:
    """The line of the op that a pass's message describes."""
    found = re.search(rf"[ (]{re.escape(Path(name).name)}:(\d+)", message)
    return int(found[1]) if found else None


if __name__ == "__main__":
    sys.exit(main())
