"""Matches the tensors of two versions of a model: the reference and the candidate.

An op's origins are its PyTorch module and source line. Connected ops with the same origins form a
group, however that line was lowered. Each group of the candidate is matched to a reference tensor
that the same origins produce. Values only break ties among tensors whose names and shapes match.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from itc_mlir.analysis.comparing.difference import Difference
from itc_mlir.analysis.comparing.graph import RoundingOp, computing_ops, quantizers_of, results_of
from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.quantization import QUANTIZED
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import FLOATS, Array
from itc_mlir.ir.interpreter import values_read

Values = Mapping[SSAValue, Array]

PLUMBING = ViewOp | itc.ScaledOp | itc.DynamicQuantizeOp

_ALIKE_DB = 10.0
"""Under this, the numbers say nothing about which tensors belong together."""
_EXACT_DB = 60.0
_SAME_OP_DB = 1.0
_MOST_REPEATS_AHEAD = 8
_PROBED_ELEMENTS = 2048


@dataclass(eq=False)
class Pair:
    """One tensor, as a value of each version."""

    reference: OpResult
    candidate: OpResult
    ops: Sequence[Operation]
    """The candidate's ops that compute it."""
    sqnr: float
    """On part of the sample that they were matched on."""
    name: str = ""
    inputs: list["Pair"] = field(default_factory=list)
    """The nearest pairs that it is computed from."""
    quantizer: RoundingOp | None = None
    """What rounded one of those on its way here."""


@dataclass(frozen=True)
class Alignment:
    pairs: list[Pair]
    """In the candidate's order."""
    quantized: dict[RoundingOp, list[Pair]]
    """The nearest pairs that each quantizer's input is computed from."""


def align(reference: ModuleOp, expected: Values, candidate: ModuleOp, got: Values) -> Alignment:
    """`expected` and `got` are each module's `unrounded` values for one sample."""
    waiting, pairs, groups = _Waiting(reference, expected), list[Pair](), _groups(candidate)
    usable = _at_their_own_scale(candidate, got)
    to_come = {key for group in groups for key in _keys(group[0])}
    for group in groups:
        to_come.difference_update(_keys(group[0]))
        options = [
            option
            for value in waiting.counterparts(group)
            if (option := _closest(value, expected[value], group, usable))
        ]
        pair = max(options, key=lambda option: option.sqnr, default=None)
        if pair and pair.sqnr < _ALIKE_DB:
            pair = next((pair for pair in options if _is_plausible(pair, to_come)), None)
        if pair:
            waiting.take(pair.reference)
            pairs.append(pair)
    _linked(candidate, pairs)
    # Two tensors that are far apart are not the same one if what follows from them agrees.
    confirmed = (pair for pair in pairs if pair.sqnr > _EXACT_DB)
    refuted = {source for pair in confirmed for source in pair.inputs if source.sqnr < _ALIKE_DB}
    pairs = [pair for pair in pairs if pair not in refuted]
    _name(pairs)
    return _linked(candidate, pairs)


def _is_plausible(pair: Pair, to_come: set[Hashable]) -> bool:
    """Dissimilar tensors match only if the candidate has already computed the op's inputs."""
    sources = [v.op for v in values_read(pair.reference.op) if isinstance(v, OpResult)]
    computes = not all(isinstance(op, PLUMBING) for op in pair.ops)
    return computes and all(to_come.isdisjoint(_keys(op)) for op in sources)


def _at_their_own_scale(module: ModuleOp, arrays: Values) -> Values:
    """Drop floats that only feed a requantization, since they are in units of its scale."""
    ops = computing_ops(module)
    multiplies = (op for op in ops if not isinstance(op, itc.DequantizeOp | itc.CastOp | ViewOp))
    integers = {value for op in ops for value in op.results if arrays[value].dtype in QUANTIZED}
    if all(integers.isdisjoint(values_read(op)) for op in multiplies):
        return arrays
    needed, rescaled = set(results_of(module)), set[SSAValue]()
    for op in reversed(ops):
        leads_to_integers = all(value in integers or value not in needed for value in op.results)
        (rescaled if leads_to_integers else needed).update(values_read(op))
    return {value: arrays[value] for value in arrays if value in needed or value not in rescaled}


def _keys(op: Operation) -> Sequence[Hashable]:
    """IR that was written by hand has no origins, and is matched by its ops' names."""
    return origins(op) or [op.name]


def _groups(module: ModuleOp) -> list[list[Operation]]:
    """Group connected ops that have the same origins, ordered by each group's last op."""
    keys = {op: set(_keys(op)) for op in computing_ops(module)}
    connected, groups = DisjointSet(keys), defaultdict[Operation, list[Operation]](list)
    for op in keys:
        for value in values_read(op):
            if isinstance(value, OpResult) and keys.get(value.op) == keys[op]:
                connected.merge(value.op, op)
    for op in keys:
        groups[connected[op]].append(op)
    return [group for op in keys if (group := groups[connected[op]])[-1] is op]


class _Waiting:
    """The reference's float tensors that leave their groups, and have no pair yet."""

    def __init__(self, module: ModuleOp, arrays: Values) -> None:
        self._queues = defaultdict[Hashable, deque[OpResult]](deque)
        self._reader_keys = defaultdict[SSAValue, set[Hashable]](set)
        groups = _groups(module)
        group_of = {op: group for group in groups for op in group}
        ops = computing_ops(module)
        read_inside, read_outside = set[SSAValue](), set[SSAValue]()
        for op in ops:
            for value in values_read(op):
                is_inside = isinstance(value, OpResult) and group_of.get(value.op) is group_of[op]
                (read_inside if is_inside else read_outside).add(value)
                self._reader_keys[value].update(_keys(op))
        for group in groups:
            if all(isinstance(op, ViewOp) for op in group):
                continue
            for value in (result for op in group for result in op.results):
                leaves = value in read_outside or value not in read_inside
                if leaves and arrays[value].dtype in FLOATS and arrays[value].size:
                    for key in _keys(value.op):
                        self._queues[key].append(value)

    def counterparts(self, group: Sequence[Operation]) -> list[OpResult]:
        """The reference tensors that may match the group, except those that it folded away."""
        keys = _keys(group[0])
        ahead = (value for key in keys for value in islice(self._queues[key], _MOST_REPEATS_AHEAD))
        return [value for value in dict.fromkeys(ahead) if not self._is_absorbed(value, keys)]

    def take(self, value: OpResult) -> None:
        """Mark `value` as matched, and drop earlier tensors of the same origin."""
        for queue in (self._queues[key] for key in _keys(value.op)):
            for _ in range(queue.index(value) + 1 if value in queue else 0):
                queue.popleft()

    def _is_absorbed(self, value: OpResult, keys: Iterable[Hashable]) -> bool:
        readers = self._reader_keys[value]
        return bool(readers) and readers <= set(keys) - set(_keys(value.op))


def _closest(
    reference: OpResult, expected: Array, group: Sequence[Operation], got: Values
) -> Pair | None:
    fitting = [
        value
        for op in group
        if not isinstance(op, itc.ScaledOp)
        for value in op.results
        if value in got and (got[value].shape, got[value].dtype) == (expected.shape, expected.dtype)
    ]
    if not fitting:
        return None
    probe = slice(None, None, expected.size // _PROBED_ELEMENTS | 1)
    signal = expected.flat[probe]
    sqnr = {value: Difference().add(signal, got[value].flat[probe]).sqnr for value in fitting}
    alike = [value for value in fitting if value.op.name == reference.op.name]
    chosen = max(fitting, key=lambda value: sqnr[value] + _SAME_OP_DB * (value in alike))
    if sqnr[chosen] < _ALIKE_DB:
        chosen = alike[0] if alike else fitting[-1]
    return Pair(reference, chosen, group, sqnr[chosen])


def _name(pairs: Iterable[Pair]) -> None:
    """Name each pair by its module, or by its line in the top-level `forward`. Number repeats."""
    namesakes = Counter[str]()
    for pair in pairs:
        places = origins(pair.ops[0])
        lines = (f"{Path(place.file).name}:{place.line}" for place in places if place.file)
        modules = (place.module for place in places if place.module)
        name = next(modules, None) or next(lines, pair.ops[0].name)
        namesakes[name] += 1
        pair.name = name if namesakes[name] == 1 else f"{name}#{namesakes[name]}"


def _linked(candidate: ModuleOp, pairs: Iterable[Pair]) -> Alignment:
    pair_at = {pair.candidate: pair for pair in pairs}
    quantizers = {quantizer.op: quantizer for quantizer in quantizers_of(candidate)}
    nearest, rounded_by = dict[SSAValue, list[Pair]](), dict[SSAValue, RoundingOp | None]()
    alignment = Alignment([], {})
    for op in computing_ops(candidate):
        read = values_read(op)
        inputs = list(dict.fromkeys(pair for value in read for pair in nearest.get(value, ())))
        quantizer = next(filter(None, map(rounded_by.get, read)), None)
        if isinstance(op, itc.QuantizeOp | itc.DynamicQuantizeOp):
            quantizer = quantizers[op]
            alignment.quantized[quantizer] = inputs
        for result in op.results:
            nearest[result], rounded_by[result] = inputs, quantizer
            if pair := pair_at.get(result):
                pair.inputs, pair.quantizer = inputs, quantizer
                nearest[result], rounded_by[result] = [pair], None
                alignment.pairs.append(pair)
    return alignment
