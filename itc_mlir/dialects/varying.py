"""A module's varying axes: what it accepts, and its ops at given sizes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    ShapedType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects import itc
from itc_mlir.dialects.control import blocks_within, is_branch, is_in_control_flow
from itc_mlir.dialects.dims import DimsAttr, dims_attribute, split_shape
from itc_mlir.dialects.itc.syntax import size_attribute
from itc_mlir.dialects.module import input_names, input_types, main_function
from itc_mlir.dialects.types import Array, dims_of, dtype_of, shape_of, tensor_type
from itc_mlir.support.errors import InputError
from itc_mlir.support.sizes import (
    Axes,
    Dim,
    Sizes,
    bind,
    depends_on_data,
    is_fixed,
    is_from_data,
    is_room,
    lowest,
    may_be_empty,
    parse_condition,
    print_condition,
    roots_of,
    substitute,
    symbols_in,
)

EXAMPLE, REQUIRES = "itc.example", "itc.requires"
"""Attributes of a function: `{tokens = 128}`, and `["tokens <= 512"]`."""
UNEQUAL_SIZES = "two sizes that must be equal are not"
_USUAL_ROOM = 256
USUAL_SIZE = 64
"""For a symbol of hand-written IR that has no example."""


def axes_of(module: ModuleOp) -> Axes:
    """What @main states, and what its ops need of the inputs' sizes."""
    main = main_function(module)
    ops = [op for block in blocks_within(main.body.block) for op in block.ops]
    bounds = {op.symbol: op.bound for op in ops if isinstance(op, itc.BindSizeOp)}
    if not (stated := replace(stated_axes(main), bounds=bounds)):
        return stated
    return stated.requiring(_needs_of(main.body.block))


def branch_conditions(block: Block) -> tuple[Dim, ...]:
    """What a branch needs of the inputs' sizes. A call is checked as it enters the branch."""
    parent = block.parent_op()
    return Axes().requiring(_needs_of(block)).conditions if parent and is_branch(parent) else ()


def _needs_of(block: Block) -> list[Dim]:
    ops = [*_outside_branches(block)]
    values = (*block.args, *(value for op in ops for value in op.results))
    extents = {dim for value in values for dim in _varying(value.type)}
    ops = [op for op in ops if isinstance(op, itc.ItcOp) and not _is_guarded(op)]
    needed = (margin for op in ops for margin in op.conditions())
    margins = [*(n - (not may_be_empty(n)) for n in sorted(extents, key=str)), *needed]
    return [margin for margin in margins if not depends_on_data(margin)]


def _outside_branches(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        for region in () if is_branch(op) else op.regions:
            for inner in region.blocks:
                yield from _outside_branches(inner)


def data_conditions(op: Operation) -> list[Dim]:
    """What must not be negative for the op to run, and is known only just before it does."""
    members = [inner for inner in op.walk() if isinstance(inner, itc.ItcOp)]
    margins = (m for one in members for m in (*one.conditions(), *shape_of(one.results[0])))
    late = (m for m in dict.fromkeys(margins) if depends_on_data(m) or _is_guarded(op))
    return [margin for margin in late if lowest(margin) < 0]


def _is_guarded(op: Operation) -> bool:
    """A branch may be there to keep a slice within its tensor."""
    return isinstance(op, itc.SliceOp) and is_in_control_flow(op)


def sizes_of_call(module: ModuleOp, inputs: Sequence[Array]) -> Sizes:
    """It raises InputError unless the module accepts their shapes, given that their ranks fit."""
    shapes, given = list(map(shape_of, input_types(module))), [array.shape for array in inputs]
    return bind(axes_of(module), shapes, given, input_names(module))


def accepts(module: ModuleOp, inputs: Sequence[Array]) -> bool:
    if [array.ndim for array in inputs] != [len(shape_of(type_)) for type_ in input_types(module)]:
        return False
    with suppress(InputError):
        return sizes_of_call(module, inputs) is not None
    return False


def stated_axes(function: FuncOp) -> Axes:
    example = function.attributes.get(EXAMPLE, DictionaryAttr({}))
    requires = function.attributes.get(REQUIRES, ArrayAttr([]))
    try:
        given = {name: int(size.value.data) for name, size in example.data.items()}  # pyright: ignore[reportAttributeAccessIssue]
        conditions = tuple(parse_condition(text.data) for text in requires.data)  # pyright: ignore[reportAttributeAccessIssue]
    except (AttributeError, TypeError, ValueError) as error:
        raise VerifyException(f"{EXAMPLE} or {REQUIRES} is malformed: {error}") from None
    names = roots_of([_varying(type_) for type_ in function.function_type.inputs])
    sizes = {name: max(1, given.get(name, USUAL_SIZE)) for name in names}
    bounds = (str(op.bound) for op in function.walk() if isinstance(op, itc.BindSizeOp))
    rooms = {name: max(1, given.get(name, _USUAL_ROOM)) for name in filter(is_room, bounds)}
    return Axes(sizes | rooms, conditions)


def state_axes(function: FuncOp, axes: Axes) -> None:
    function.attributes.pop(REQUIRES, None)
    if axes:
        sizes = {name: IntegerAttr(size, i64) for name, size in axes.example.items()}
        function.attributes[EXAMPLE] = DictionaryAttr(sizes)
    if axes.conditions:
        texts = map(print_condition, axes.conditions)
        function.attributes[REQUIRES] = ArrayAttr(map(StringAttr, texts))


def faults(function: FuncOp) -> Iterator[tuple[Operation, str]]:
    """The ops whose sizes do not fit their types, or do not follow from the function's inputs."""
    try:
        axes = stated_axes(function)
    except VerifyException as error:
        yield function, str(error)
        return
    if reserved := [name for name in axes.example if is_from_data(name)]:
        yield function, f"an input's size cannot be named {reserved[0]}"
    bound = dict[str, Operation]()
    for op in function.walk():
        for type_ in (value.type for value in defined_by(op)):
            if not _fits_its_sizes(type_):
                yield op, f"the extents of {type_} disagree with its sizes"
        dims = [*sizes_in(op), *(axes.conditions if op is function else ())]
        dims = [op.bound] if isinstance(op, itc.BindSizeOp) else dims
        for name in sorted(symbols_in(*dims) - axes.example.keys()):
            if not is_from_data(name):
                yield op, f"no axis of an input gives the size {name}"
            elif name not in bound or not _reaches(bound[name], op):
                yield op, f"no earlier itc.bind_size gives the size {name}"
        if isinstance(op, itc.BindSizeOp) and bound.setdefault(op.symbol, op) is not op:
            yield op, f"the size {op.symbol} is bound twice"


def _reaches(earlier: Operation, op: Operation) -> bool:
    return earlier.parent is not None and earlier.parent.is_ancestor(op)


def _fits_its_sizes(type_: Attribute) -> bool:
    if (dims := dims_of(type_)) is None or not isinstance(type_, ShapedType):
        return True
    return not is_fixed(*dims.data) and split_shape(dims.data)[0] == [*type_.get_shape()]


def sizes_in(op: Operation) -> list[Dim]:
    """Those of the values that it defines, and of its properties."""
    lists = [*(dims_of(value.type) for value in defined_by(op)), *op.properties.values()]
    return [dim for dims in lists if isinstance(dims, DimsAttr) for dim in dims.data]


def at_sizes(op: Operation, read: Sequence[SSAValue], sizes: Sizes) -> Operation:
    """A detached copy of an op, with numbers in the place of its symbols."""
    outside = Block(arg_types=[_type_at(value.type, sizes) for value in dict.fromkeys(read)])
    copy = op.clone(dict(zip(dict.fromkeys(read), outside.args, strict=True)))
    for inner in copy.walk():
        for value in defined_by(inner):
            value._type = _type_at(value.type, sizes)  # pyright: ignore[reportAttributeAccessIssue]
        for name, held in inner.properties.items():
            if isinstance(held, DimsAttr):
                dims = tuple(substitute(dim, sizes) for dim in held.data)
                inner.properties[name] = _property(inner, dims)
    return copy


def specialized(module: ModuleOp, sizes: Sizes) -> ModuleOp:
    """A copy in which those symbols are numbers. The others still vary."""
    main, axes = main_function(module), axes_of(module)
    copy = at_sizes(main, [], sizes)
    assert isinstance(copy, FuncOp)
    copy.update_function_type()
    example = {name: size for name, size in axes.example.items() if name not in sizes}
    state_axes(copy, Axes(example).requiring(substitute(m, sizes) for m in axes.conditions))
    return ModuleOp([copy])


def _property(op: Operation, dims: tuple[Dim, ...]) -> Attribute:
    if isinstance(op, itc.ArangeOp | itc.CheckIndexOp):
        return size_attribute(dims[0])
    return DimsAttr(dims) if isinstance(op, itc.ExtentOp) else dims_attribute(dims)


def defined_by(op: Operation) -> list[SSAValue]:
    return [*op.results, *(x for region in op.regions for b in region.blocks for x in b.args)]


def _varying(type_: Attribute) -> list[Dim]:
    dims = dims_of(type_)
    return [] if dims is None else [dim for dim in dims.data if not is_fixed(dim)]


def _type_at(type_: Attribute, sizes: Sizes) -> Attribute:
    if not isinstance(type_, TensorType) or dims_of(type_) is None:
        return type_
    return tensor_type([substitute(dim, sizes) for dim in shape_of(type_)], dtype_of(type_))
