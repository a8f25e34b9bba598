"""What `itc-opt` prints about each pass, those inside other passes too."""

import argparse
import io
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.ir.storage import print_module
from itc_mlir.ir.storage.writing import Detail
from itc_mlir.support.errors import ItcError


class Instruments:
    def __init__(self, options: argparse.Namespace, detail: Detail) -> None:
        self._options, self._detail = options, detail
        self._open = tuple[str, ...]()
        """The steps that are running, from the outermost."""
        self._seconds = dict[tuple[str, ...], float]()
        self._statistics = defaultdict[str, Counter[str]](Counter)
        self._failure: ItcError | None = None

    @contextmanager
    def around(self, name: str, module: ModuleOp) -> Iterator[None]:
        options = self._options
        if options.print_before_all or name in options.print_before:
            _show(f"Before {name}", self._text(module))
        is_chosen = options.print_after_all or name in options.print_after
        if options.after_change:
            is_chosen, old = is_chosen or not options.print_after, module.clone()
        counts = _op_counts(module) if options.statistics else Counter[str]()
        try:
            with self.timed(name):
                yield
        except ItcError as error:
            if options.after_failure and error is not self._failure:
                # Custom syntax takes a valid op for granted.
                _show(f"After {name} Failed", self._text(module, generic=True))
            self._failure = error
            raise
        if options.statistics:
            self._statistics[name].update(_op_counts(module))
            self._statistics[name].subtract(counts)
        if is_chosen and not (options.after_change and old.is_structurally_equivalent(module)):  # pyright: ignore[reportPossiblyUnboundVariable]
            _show(f"After {name}", self._text(module))

    @contextmanager
    def timed(self, step: str) -> Iterator[None]:
        outer, start = self._open, time.perf_counter()
        path = self._open = (*outer, step)
        self._seconds.setdefault(path, 0)
        try:
            yield
        finally:
            self._open = outer
            self._seconds[path] += time.perf_counter() - start

    def report(self) -> None:
        if self._options.statistics:
            print("Pass statistics report", file=sys.stderr)
        for step, changes in self._statistics.items():
            print(step, file=sys.stderr)
            for name, count in sorted(changes.items()):
                if count:
                    change = "added" if count > 0 else "removed"
                    print(f"  (S) {abs(count):5} {name} {change}", file=sys.stderr)
        if self._options.timing:
            total = sum(seconds for path, seconds in self._seconds.items() if len(path) == 1)
            print("Execution time report", file=sys.stderr)
            for path, seconds in [*self._seconds.items(), (("Total",), total)]:
                name = "  " * len(path) + path[-1]
                print(f"{seconds:10.4f} s {seconds / (total or 1):7.1%}{name}", file=sys.stderr)

    def _text(self, module: ModuleOp, generic: bool = False) -> str:
        print_module(module, text := io.StringIO(), generic or self._options.generic, self._detail)
        return text.getvalue()


def _show(title: str, text: str) -> None:
    sys.stderr.write(f"// -----// IR Dump {title} //----- //\n{text}")


def _op_counts(module: ModuleOp) -> Counter[str]:
    return Counter(op.name for op in module.walk())
