"""One self-contained file of upstream MLIR, for tools such as mlir-opt and IREE."""

import re
from collections import Counter
from functools import cache, partial
from typing import TextIO

import numpy as np
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, DenseResourceAttr, ModuleOp, TensorType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.dialects.dims import BindSizeOp, ExtentOp, dims_attribute
from itc_mlir.dialects.itc import ParameterOp, Weight
from itc_mlir.dialects.itc.constants import dense_array
from itc_mlir.dialects.itc.layout import LAYOUT
from itc_mlir.dialects.module import EXAMPLE_SHAPE, main_function, note_on
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, I8, I64, Array, dims_of, shape_of, tensor_type
from itc_mlir.dialects.varying import EXAMPLE, REQUIRES, axes_of, defined_by
from itc_mlir.ir.storage import new_context, print_module, verify
from itc_mlir.ir.storage.header import ELIDED
from itc_mlir.ir.storage.resources import write_resources
from itc_mlir.ir.storage.writing import USUAL, Detail
from itc_mlir.lowering.linalg import ConvertItcToLinalg
from itc_mlir.lowering.linalg.bodies import Code, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.files import PathLike, replacing
from itc_mlir.support.limits import MOST_ROOM
from itc_mlir.support.sizes import Dim, depends_on_data, describe_condition, fold, roots_of

_MOST_INLINE_ELEMENTS = 64
_FUNCTIONS = {
    "add": arith.AddiOp,
    "mul": arith.MuliOp,
    "floordiv": arith.FloorDivSIOp,
    "min": arith.MinSIOp,
    "max": arith.MaxSIOp,
}


def export_linalg(module: ModuleOp, path: PathLike) -> None:
    """Write `module` as linalg on tensors, with its weights inside. The module stays as it is."""
    verify(module)
    main_function(module)
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as stream:
        write_linalg(module, stream)


def write_linalg(
    module: ModuleOp, stream: TextIO, generic: bool = False, detail: Detail = USUAL
) -> None:
    lowered = module.clone()
    ConvertItcToLinalg().apply(new_context(), lowered)
    if any(dims_of(value.type) for op in lowered.walk() for value in defined_by(op)):
        _spell_out_sizes(lowered)
    resources = _Resources()
    for op in list(lowered.walk()):
        op.attributes.pop(LAYOUT, None)
        if (weight := _weight_of(op)) is not None:
            _load_from_resource(op, weight, resources)
        elif op.dialect_name() == "itc":
            raise UnsupportedError(f"{describe(op)} cannot be exported from inside another op")
    print_module(lowered, stream, generic, detail, aliases_first=True)
    if arrays := detail.shown(resources.arrays):
        write_resources(stream, arrays, "dialect", "builtin")


def _spell_out_sizes(module: ModuleOp) -> None:
    """Sizes become arithmetic on the inputs' extents, and types keep only their `?`."""
    main, axes, code = main_function(module), axes_of(module), Code(Block())
    symbols = dict[str, SSAValue]()
    for name, (number, axis, step, offset) in roots_of([*map(shape_of, main.args)]).items():
        size = code.add(tensor.DimOp(main.args[number], code.as_index(axis)))
        if (step, offset) != (1, 0):
            size = code.add(arith.SubiOp(size, code.as_index(offset)))
            size = code.add(arith.DivSIOp(size, code.as_index(step)))
        symbols[name] = size

    symbols |= {name: code.as_index(MOST_ROOM) for name in axes.rooms}

    def compute(code: Code, dim: Dim) -> SSAValue:
        return fold(
            dim,
            lambda leaf: symbols[leaf] if isinstance(leaf, str) else code.as_index(leaf),
            lambda function, a, b: code.add(_FUNCTIONS[function](a, b)),
        )

    computed = cache(partial(compute, code))
    for margin in axes.conditions:
        holds = code.add(arith.CmpiOp(computed(margin), code.as_index(0), "sge"))
        code.block.add_op(cf.AssertOp(holds, describe_condition(margin)))
    for op in list(main.walk()):
        here, results = Code(Block()), list[SSAValue]()
        if isinstance(op, ExtentOp):
            results = [compute(here, op.dim) if depends_on_data(op.dim) else computed(op.dim)]
        elif isinstance(op, BindSizeOp):
            size = symbols[op.symbol] = here.as_index(here.extract(Tensor(op.count, I64), []))
            holds = here.add(arith.CmpiOp(size, compute(here, op.bound), "ule"))
            here.block.add_op(cf.AssertOp(holds, f"the size {op.symbol} is out of range"))
        else:
            continue
        Rewriter.replace_op(op, [here.block.detach_op(x) for x in list(here.block.ops)], results)
    prologue = [code.block.detach_op(op) for op in list(code.block.ops)]
    Rewriter.insert_op(prologue, InsertPoint.at_start(main.body.block))
    examples = [
        dims_of(x.type) and dims_attribute(axes.typical_shape(shape_of(x))) for x in main.args
    ]
    main.arg_attrs = note_on(main.arg_attrs, EXAMPLE_SHAPE, examples)
    for name in (EXAMPLE, REQUIRES):
        main.attributes.pop(name, None)
    for value in (value for op in main.walk() for value in defined_by(op)):
        if isinstance(type_ := value.type, TensorType):
            value._type = TensorType(type_.element_type, type_.get_shape())  # pyright: ignore[reportAttributeAccessIssue]
    main.update_function_type()


class _Resources:
    """Gives each distinct array a key that is an MLIR identifier, and close to its name."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._keys: dict[tuple[str, int], str] = {}
        self._copies = Counter[str]()

    def key_for(self, weight: Weight) -> str:
        identity = weight.name, id(weight.array)
        if identity not in self._keys:
            key = stem = re.sub(r"[^\w.]|^(?![a-zA-Z_])", "_", weight.name, flags=re.ASCII)
            while key in self.arrays:
                self._copies[stem] += 1
                key = f"{stem}${self._copies[stem]}"
            self._keys[identity], self.arrays[key] = key, np.asarray(weight.array)
        return self._keys[identity]


def _weight_of(op: Operation) -> Weight | None:
    if isinstance(op, ParameterOp):
        return op.weight.data if op.weight.data.array is not None else Weight(ELIDED)
    if isinstance(op, arith.ConstantOp) and isinstance(op.value, DenseIntOrFPElementsAttr):
        array = dense_array(op.value)
        return Weight("constant", array) if array.size > _MOST_INLINE_ELEMENTS else None
    return None


def _load_from_resource(op: Operation, weight: Weight, resources: _Resources) -> None:
    array, b = np.asarray(weight.array), TensorBuilder()
    if op.results[0].first_use is None:
        Rewriter.erase_op(op)
        return
    if weight.array is None:
        value = DenseResourceAttr.from_params(ELIDED, op.results[0].type)  # pyright: ignore[reportArgumentType]
        Rewriter.replace_op(op, arith.ConstantOp(value))
        return
    # Tools disagree on how `i1` elements are packed, so a mask is stored as bytes.
    stored = I8 if array.dtype == BOOL else array.dtype
    value = DenseResourceAttr.from_params(
        resources.key_for(weight), tensor_type(array.shape, stored)
    )
    loaded = Tensor(b.code.add(arith.ConstantOp(value)), stored)
    result = loaded
    if stored != array.dtype:
        result = b.map(array.shape, lambda body: body.read(loaded).to(BOOL))
    Rewriter.replace_op(op, b.take_ops(op.location), [result.ssa])
