"""A tiling that is set by hand, as in `{itc.tiling = {height = 4, vectors = 2}}`."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr
from xdsl.ir import Operation

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.itc.contraction import MatmulOp, WeightedOp
from itc_mlir.dialects.origin import describe
from itc_mlir.support.errors import FormatError

TILING = "itc.tiling"
_FIELDS = ("height", "width", "vectors", "bands", "parts")


def tiling_of(op: Operation) -> dict[str, int] | None:
    if (stated := op.attributes.get(TILING)) is None:
        return None
    takes_one = isinstance(op, WeightedOp | MatmulOp) or op.dialect_name() == "linalg"
    require(takes_one, f"only a convolution or a matrix product takes {TILING}")
    require(isinstance(stated, DictionaryAttr), f"{TILING} must be a dictionary")
    fields = dict[str, int]()
    for key, value in stated.data.items():  # pyright: ignore[reportAttributeAccessIssue]
        require(key in _FIELDS, f"{TILING} has no field {key}: it has {', '.join(_FIELDS)}")
        fields[key] = value.value.data if isinstance(value, IntegerAttr) else 0
        require(fields[key] > 0, f"the {key} of {TILING} must be a positive integer")
    return fields


def keep_tiling(old: Iterable[Operation], new: Sequence[Operation]) -> None:
    """Pass it on to the layer that a rewrite has built."""
    for op in (op for op in old if TILING in op.attributes):
        layer = next((one for one in new if isinstance(one, WeightedOp | MatmulOp)), None)
        if layer is None:
            raise FormatError(f"{describe(op)}: {TILING} has no use, since it becomes another op")
        layer.attributes[TILING] = op.attributes[TILING]
