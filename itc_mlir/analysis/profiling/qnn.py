"""A profile from Qualcomm's QNN, shown like ITC's own."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.analysis.output import cell, table
from itc_mlir.analysis.profiling.profiles import KernelProfile, Profile
from itc_mlir.analysis.profiling.qnn_files import CYCLES, SECONDS, Event, Measurements, read_qnn
from itc_mlir.dialects.origin import origins
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.handover.graph import Graph

_STATISTICS = ("overall", "average", "min", "max")


@dataclass(frozen=True)
class QnnLine:
    """A line of the file. A figure that the file does not have is None."""

    phase: str
    graph: str
    name: str
    op_id: int | None
    unit: str
    """`s`, `cycles`, `count`, `inf/sec` or `bytes`."""
    overall: float | None
    average: float | None
    min: float | None
    max: float | None


@dataclass(frozen=True)
class QnnProfile(Profile):
    """The kernels are QNN's ops, with their averages."""

    ops: tuple[QnnLine, ...] = field(default=())
    totals: tuple[QnnLine, ...] = field(default=())

    def __str__(self) -> str:
        headings = ("phase", "graph", "event", "unit", *_STATISTICS)
        rows = [_row(total) for total in self.totals]
        shown = [n for n in range(len(headings)) if any(row[n] not in ("", "-") for row in rows)]
        totals = table(
            [headings[n] for n in shown], [[row[n] for n in shown] for row in rows], headings[:4]
        )
        ops = super().__str__() if self.kernels else "no ops: they need --profiling_level detailed"
        return f"{ops}\n\n{totals}" if rows else ops


def qnn_profile(path: PathLike, module: ModuleOp | None = None) -> QnnProfile:
    """Given the module that was exported, each op gets the paths of its PyTorch modules."""
    measured, modules = read_qnn(path), _ModuleFinder(module)
    ops = _measurements(measured, (event for event in measured if event.is_op))
    totals = _measurements(measured, (event for event in measured if not event.is_op))
    # A file can give each op in both units, which must never be summed.
    unit = CYCLES if any(op.unit == CYCLES for op in ops) else SECONDS
    kernels = tuple(
        KernelProfile(_label(op), modules.of(op.name), _typical(op, path))
        for op in ops
        if op.unit == unit
    )
    shown = "cycles" if unit == CYCLES else "seconds"
    return QnnProfile(kernels, "a QNN device", unit=shown, ops=ops, totals=totals)


def _measurements(measured: Measurements, events: Iterable[Event]) -> tuple[QnnLine, ...]:
    return tuple(
        QnnLine(
            one.phase,
            one.graph,
            one.name,
            one.op_id,
            one.unit,
            *map(measured[one].get, _STATISTICS),
        )
        for one in events
    )


def _label(op: QnnLine) -> str:
    return op.name if op.op_id is None else f"{op.name}:OpId_{op.op_id}"


def _typical(op: QnnLine, path: PathLike) -> float:
    if (typical := op.overall if op.average is None else op.average) is None:
        raise FormatError(f"{path} has no average for {_label(op)!r}")
    return typical


def _row(total: QnnLine) -> list[str]:
    unit, factor = ("us", 1e6) if total.unit == SECONDS else (total.unit, 1)
    figures = [getattr(total, statistic) for statistic in _STATISTICS]
    cells = [cell(figure and figure * factor, ",.1f") for figure in figures]
    return [total.phase, total.graph, total.name, unit, *cells]


class _ModuleFinder:
    """Converters turn punctuation into underscores, and add suffixes of their own."""

    def __init__(self, module: ModuleOp | None) -> None:
        self._by_words = dict[tuple[str, ...], tuple[str, ...]]()
        for op, node in Graph(module).names.nodes.items() if module else ():
            paths = tuple(dict.fromkeys(one.module for one in origins(op) if one.module))
            self._by_words[_words(node)] = paths
            # PyTorch's own exporter names a node /layer/sublayer/OpType.
            if paths:
                self._by_words.setdefault(_words(paths[0]), paths)
            for path in paths:
                parts = path.split(".")
                for depth in range(1, len(parts) + 1):
                    self._by_words.setdefault(_words(*parts[:depth]), (".".join(parts[:depth]),))

    def of(self, name: str) -> tuple[str, ...]:
        words = _words(*_without_repeated_scopes(name.split("/")))
        prefixes = (words[:length] for length in range(len(words), 0, -1))
        return next((self._by_words[one] for one in prefixes if one in self._by_words), ())


def _words(*names: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", " ".join(names)))


def _without_repeated_scopes(scopes: list[str]) -> list[str]:
    """That exporter spells `layer.0` of a Sequential as `layer/layer.0`."""
    following = [*scopes[1:], ""]
    return [
        one for one, inner in zip(scopes, following, strict=True) if not inner.startswith(f"{one}.")
    ]
