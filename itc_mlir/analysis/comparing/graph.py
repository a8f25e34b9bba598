"""Treats a module as a flat list of ops, and reruns only the ops that an error affects."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import Array, integer_range
from itc_mlir.dialects.varying import at_sizes, sizes_of_call
from itc_mlir.ir.interpreter import evaluate, values_read
from itc_mlir.transforms.quantization.annotation import TENSOR_NAME
from itc_mlir.transforms.values import readers


def unfuse(module: ModuleOp) -> None:
    """Put the ops of each `itc.fused` in its place, so that each can be compared."""
    block = main_function(module).body.block
    for fused in [op for op in block.ops if isinstance(op, itc.FusedOp)]:
        members = fused.members
        for member in members:
            member.detach()
        block.insert_ops_before(members, fused)
        fused.result.replace_all_uses_with(members[-1].results[0])
        block.erase_op(fused)


def computing_ops(module: ModuleOp) -> list[Operation]:
    """The ops of @main that depend on its inputs."""
    main = main_function(module)
    *ops, _ = main.body.ops
    computed, found = set[SSAValue](main.args), list[Operation]()
    for op in ops:
        if not computed.isdisjoint(values_read(op)):
            computed.update(op.results)
            found.append(op)
    return found


def results_of(module: ModuleOp) -> list[SSAValue]:
    *_, terminator = main_function(module).body.ops
    return list(terminator.operands)


@dataclass(frozen=True)
class RoundingOp:
    """An op that rounds an activation to integers or to bfloat16."""

    op: itc.QuantizeOp | itc.DynamicQuantizeOp | itc.CastOp

    @property
    def layer(self) -> str:
        """The first of the layers that it quantizes for, as a recipe names it."""
        return getattr(self.op.attributes.get(TENSOR_NAME), "data", "").removesuffix(".input")

    @property
    def restored(self) -> list[SSAValue]:
        """The dequantized values of this op's result."""
        if isinstance(self.op, itc.CastOp):
            return [self.op.result]
        return [op.result for op in readers(self.op.results[0]) if isinstance(op, itc.DequantizeOp)]

    @property
    def range(self) -> tuple[float, float] | None:
        """The values that it does not clip, if one fixed range serves the whole tensor."""
        if not isinstance(self.op, itc.QuantizeOp):
            return None
        scale, zero_point = map(itc.constant_value, (self.op.scale, self.op.zero_point))
        if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
            return None
        low, high = (end - int(zero_point.item()) for end in integer_range(zero_point.dtype))
        return (low - 0.5) * scale.item(), (high + 0.5) * scale.item()


def quantizers_of(module: ModuleOp) -> list[RoundingOp]:
    return [
        RoundingOp(op)
        for op in computing_ops(module)
        if isinstance(op, itc.QuantizeOp | itc.DynamicQuantizeOp)
        or (isinstance(op, itc.CastOp) and TENSOR_NAME in op.attributes)
    ]


class Replay:
    """One run of an unfused module, which can be run again with errors added to some values."""

    def __init__(self, module: ModuleOp, values: Mapping[SSAValue, Array]) -> None:
        self._values, self._results = values, results_of(module)
        self._ops = [(op, values_read(op)) for op in computing_ops(module)]
        sizes = sizes_of_call(module, [values[argument] for argument in main_function(module).args])
        self._sized = {op: at_sizes(op, read, sizes) for op, read in self._ops if sizes}
        self._last_reader = {value: op for op, read in self._ops for value in read}
        for result in self._results:
            self._last_reader.pop(result, None)

    def outputs(self, errors: Mapping[SSAValue, Array]) -> list[Array]:
        changed = dict[SSAValue, Array]()
        for op, read in self._ops:
            if any(value in changed for value in read):
                results = evaluate(
                    self._sized.get(op, op),
                    [changed.get(value, self._values[value]) for value in read],
                )
                changed.update(zip(op.results, results, strict=True))
            for value in filter(errors.__contains__, op.results):
                clean = changed.get(value, self._values[value])
                changed[value] = clean + errors[value].reshape(clean.shape).astype(clean.dtype)
            for value in read:
                if self._last_reader.get(value) is op:
                    changed.pop(value, None)
        return [changed.get(value, self._values[value]) for value in self._results]
