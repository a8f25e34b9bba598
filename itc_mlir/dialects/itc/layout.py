"""The order of a result's axes in memory. It guides native code and never changes a value."""

from xdsl.dialects.builtin import DenseArrayBase, i64
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.types import Shape, shape_of

LAYOUT = "itc.layout"


def layout_of(value: SSAValue) -> Shape:
    """The value's axes from outermost to innermost: `(0, 2, 3, 1)` is channels-last."""
    row_major = tuple(range(len(shape_of(value))))
    layout = value.owner.attributes.get(LAYOUT) if isinstance(value.owner, Operation) else None
    if layout is None:
        return row_major
    if not isinstance(layout, DenseArrayBase) or tuple(sorted(layout.get_values())) != row_major:
        raise VerifyException(f"{LAYOUT} = {layout} does not permute the axes of {value.type}")
    return tuple(int(axis) for axis in layout.get_values())


def set_layout(op: Operation, layout: Shape) -> None:
    op.attributes.pop(LAYOUT, None)
    if layout != tuple(range(len(layout))):
        op.attributes[LAYOUT] = DenseArrayBase.from_list(i64, layout)
