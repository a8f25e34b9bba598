"""`itc.override_ranges`."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import F32, dtype_of
from itc_mlir.exporters.encodings.applying import listed
from itc_mlir.exporters.encodings.ranges import Range, read_ranges
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.handover.encoding import Encoding, Port
from itc_mlir.transforms.handover.graph import WITHOUT_EQUALIZATION, Graph
from itc_mlir.transforms.handover.names import equalized_name
from itc_mlir.transforms.handover.stripping import Reading, Site, operands_reading, value_at
from itc_mlir.transforms.quantization.ranges import UNSIGNED
from itc_mlir.transforms.values import readers

_Sources = dict[Site, set[Port]]
"""The entries that say something of each tensor's range."""


@dataclass(frozen=True)
class Overrides:
    """What `itc.override_ranges` did. Tensors have the names of the ONNX export."""

    applied: dict[str, Range]
    """The tensors whose range now comes from the file."""
    unmatched: list[str]
    """The entries that name no tensor of the module."""
    unused: list[str]
    """The entries whose tensor is not quantized."""
    calibrated: list[str]
    """The quantized tensors that no entry reached."""
    without_range: list[str]
    """The activations that stay in float."""

    def __str__(self) -> str:
        lists = {
            "entries that match nothing": self.unmatched,
            "entries for tensors that are not quantized": self.unused,
            "tensors that keep their calibrated range": self.calibrated,
            "tensors without a range": self.without_range,
        }
        lines = [f"{title}: {listed(names)}" for title, names in lists.items() if names]
        return "\n".join([f"ranges overridden: {len(self.applied)}", *lines])


def override_ranges(
    module: ModuleOp,
    ranges: PathLike | Mapping[str, Any],
    names: Mapping[str, str] | None = None,
    *,
    bits: int | None = None,
) -> Overrides:
    """Replace the ranges of quantized activations, in place, by those of a file or a dict.

    `names` maps parts of the file's module paths to the model's. With `bits`, a float tensor that
    has a range is quantized too, at that width.
    """
    if bits is not None and (type(bits) is not int or bits not in UNSIGNED):
        raise InputError(f"bits must be 4, 8 or 16, not {bits!r}")
    graph, given = Graph(module), read_ranges(ranges)
    sites = {port: _sites(graph, port, _renamed(port.module, names)) for port in given}
    sources = _followed(graph, sites)
    applied, used = dict[str, Range](), set[Port]()
    for site, name in graph.names.tensors.items():
        if not (ports := sources.get(site) or sources.get(value_at(site))):
            continue
        _require_unequalized(value_at(site), ports)
        low, high = min(given[one][0] for one in ports), max(given[one][1] for one in ports)
        if encoding := _new_encoding(graph, site, (low, high), bits):
            graph.encodings[site], applied[name] = encoding, (low, high)
            used |= ports
    report = Overrides(
        applied,
        [str(port) for port in given if not sites[port]],
        [str(port) for port in given if sites[port] and port not in used],
        *_others(graph, applied),
    )
    graph.store_in(module)
    if report.unmatched:
        warnings.warn(f"ranges that match no tensor: {listed(report.unmatched)}", stacklevel=2)
    return report


def _renamed(path: str, names: Mapping[str, str] | None) -> str:
    """Whole parts of the path are replaced, the longest first."""
    if names is None:
        return path
    texts = [*names, *names.values()] if isinstance(names, Mapping) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"names must map parts of module paths to others, not {names!r:.60}")
    parts = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = rf"(?<![^.])(?:{parts})(?![^.])"
    return re.sub(pattern, lambda old: names.get(old[0], ""), path).replace("..", ".").strip(".")


def _sites(graph: Graph, port: Port, module: str) -> list[Site]:
    """Find a port's tensors. A layer's output has none if another op was folded into the layer."""
    sites = graph.ports.get(port._replace(module=module), [])
    if sites and port.side == "output" and module:
        value = value_at(sites[0])
        layer = value.owner.input.owner if isinstance(value.owner, itc.ReshapeOp) else value.owner
        if isinstance(layer, itc.WeightedOp) and not all(
            f"{origin.module}.".startswith(f"{module}.") for origin in origins(layer)
        ):
            return []
    return sites


def _followed(graph: Graph, sites: dict[Port, list[Site]]) -> _Sources:
    """Propagate ranges forward through data movement, and backward if no element is dropped."""
    sources = defaultdict[Site, set[Port]](set)
    for port, matched in sites.items():
        for site in {*matched, *map(value_at, matched)}:
            sources[site].add(port)
    moves = [op for op in graph.nodes if isinstance(op, ViewOp | itc.ConcatOp)]

    def forward() -> None:
        for op in moves:
            if op.result not in sources and all(value in sources for value in op.operands):
                sources[op.result] = set().union(*(sources[value] for value in op.operands))

    forward()
    for op in reversed(moves):
        if not isinstance(op, itc.SliceOp | itc.ConcatOp) and op.result in sources:
            sources.setdefault(op.input, sources[op.result])
    forward()
    return {site: ports for site, ports in sources.items() if not graph.is_parameter(site)}


def _require_unequalized(value: SSAValue, ports: Iterable[Port]) -> None:
    if name := next(filter(None, map(equalized_name, (value.owner, *readers(value)))), None):
        raise UnsupportedError(
            f"the range for {min(ports)} cannot apply: its channels were rescaled for "
            f"quantization, as {name}\n{WITHOUT_EQUALIZATION}"
        )


def _new_encoding(graph: Graph, site: Site, range_: Range, bits: int | None) -> Encoding | None:
    if old := graph.encodings.get(site):
        return replace(Encoding.of_range(*range_, old.bits, old.symmetric), signed=old.signed)
    if bits is None or isinstance(site, Reading):
        return None
    if isinstance(op := site.owner, ViewOp):
        moved = graph.encodings.get(Reading(op, 0)) or graph.encodings.get(op.input)
        if moved and not moved.scale.ndim:
            return moved
    return Encoding.of_range(*range_, bits)


def _others(graph: Graph, applied: Mapping[str, Range]) -> tuple[list[str], list[str]]:
    """The activations that kept their range, and those that have none."""
    calibrated, without_range, covered = list[str](), list[str](), set(graph.encodings)
    for site, name in graph.names.tensors.items():
        if graph.is_parameter(site) or name in applied:
            continue
        if site in graph.encodings:
            calibrated.append(name)
        elif not isinstance(site, Reading) and dtype_of(site) == F32:
            op = site.owner
            is_moved = isinstance(op, ViewOp) and not covered.isdisjoint([op.input, Reading(op, 0)])
            if is_moved or covered.issuperset(operands_reading(site)):
                covered.add(site)
            else:
                without_range.append(name)
    return calibrated, without_range
