"""Which tensors of a graph are the inputs and outputs of which PyTorch modules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, dtype_of
from itc_mlir.transforms.handover.encoding import Port
from itc_mlir.transforms.handover.form import module_path
from itc_mlir.transforms.handover.names import equalized_name
from itc_mlir.transforms.handover.stripping import Reading, Site
from itc_mlir.transforms.values import readers

_ATTENTION_PRODUCTS = ("qk_bmm", "pv_bmm")
"""What files call attention's two products, which most models do not make modules of."""


def find_ports(ops: Sequence[Operation]) -> dict[Port, list[Site]]:
    """Map each PyTorch module's inputs and outputs to tensors, inner modules first.

    The graph does not record the order of a module's arguments. A module of several ops therefore
    gets an input or output port only if it has exactly one such tensor.
    """
    members, products = defaultdict[str, list[Operation]](list), defaultdict[str, list](list)
    for op in ops:
        if not equalized_name(op):
            parts = module_path(op).split(".")
            for path in {".".join(parts[:depth]) for depth in range(len(parts) + 1)}:
                members[path].append(op)
        if isinstance(op, itc.MatmulOp):
            products[module_path(op)].append(op)
    for path, pair in products.items():
        for name, op in zip(_ATTENTION_PRODUCTS, pair, strict=True) if len(pair) == 2 else ():
            members.setdefault(f"{path}.{name}".lstrip("."), [op])
    innermost_first = sorted(members, key=lambda path: (-len(path), path))
    return {port: sites for path in innermost_first for port, sites in _ports(path, members[path])}


def _ports(path: str, ops: list[Operation]) -> Iterator[tuple[Port, list[Site]]]:
    inside, inputs = set(ops), defaultdict[SSAValue, list[Site]](list)
    for op in ops:
        for position, value in enumerate(op.operands):
            if value.owner not in inside and _is_activation(value):
                inputs[value].append(Reading(op, position))
                if len(ops) == 1:
                    yield Port(path, "input", position), [Reading(op, position)]
    if len(inputs) == 1 and len(ops) > 1:
        yield Port(path, "input"), next(iter(inputs.values()))
    if [type(op) for op in ops] == [itc.SigmoidOp, itc.MulOp]:
        yield Port(path, "input", 1), [ops[0].results[0]]
    results = [result for op in ops for result in op.results if _is_activation(result)]
    outputs = [result for result in results if not inside.issuperset(readers(result))]
    if len(outputs) == 1:
        yield Port(path, "output"), [outputs[0]]


def _is_activation(value: SSAValue) -> bool:
    return dtype_of(value) == F32 and itc.constant_value(value) is None
