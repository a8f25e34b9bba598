"""Serial loops for what is not vectorized, and `scf.while` for a loop over whole tensors."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Block, Operation, Region, SSAValue

from itc_mlir.dialects.control import is_control_flow
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import StructuredOp, loop_extents
from itc_mlir.dialects.types import Shape, element_of, shape_of
from itc_mlir.importers.linalg.legalizing.editing import before, copied, replace
from itc_mlir.importers.linalg.legalizing.expansion import as_element
from itc_mlir.importers.linalg.legalizing.indexing import is_view, place_in_whole, subscripts
from itc_mlir.lowering.kernels.general.coverage import is_scalar_loop, why_not_vectorized
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.transforms.driver import remark_on

_Values = Sequence[SSAValue]
_Step = Callable[[Code, _Values, _Values], _Values]
"""From the position in each loop, and the carried tensors, to the next ones."""


def serialize_loops(function: FuncOp) -> None:
    _serialize(function.body.block)


def _serialize(block: Block) -> None:
    for op in [*block.ops]:
        if isinstance(op, StructuredOp) and (reason := why_not_vectorized(op)):
            remark_on(op, f"runs as a serial loop: {reason}")
            op = _nest_by_elements(op)
        if isinstance(op, scf.ForOp) and not is_scalar_loop(op):
            op = _as_while(op)
        if is_control_flow(op):
            for inner in (inner for region in op.regions for inner in region.blocks):
                _serialize(inner)
        elif isinstance(op, tensor.InsertSliceOp) and not is_view(op):
            _insert_by_elements(op)


def _loops(
    code: Code, extents: Shape, carried: _Values, step: _Step, outer: _Values = ()
) -> _Values:
    if not extents:
        return step(code, outer, carried)

    def inner(code: Code, index: SSAValue, *carried: SSAValue) -> _Values:
        return _loops(code, extents[1:], carried, step, [*outer, index])

    return code.loop(extents[0], carried, inner)


def _nest_by_elements(op: StructuredOp) -> Operation:
    maps, count = [map_.data for map_ in op.get_indexing_maps()], len(op.inputs)

    def step(code: Code, index: _Values, outputs: _Values) -> _Values:
        places = [subscripts(code, map_, index) for map_ in maps]
        elements = [
            x if x.type == element_of(x) else code.add(tensor.ExtractOp(x, place, element_of(x)))
            for x, place in zip([*op.inputs, *outputs], places, strict=True)
        ]
        yielded = copied(code, op.body.block, elements)
        triples = zip(yielded, outputs, places[count:], strict=True)
        results = [code.add(tensor.InsertOp(*triple)) for triple in triples]
        for position in [x for x in code.block.walk() if isinstance(x, IndexOp)]:
            replace(position, index[position.dim.value.data])
        return results

    with before(op) as code:
        # A nest without loops still needs one around its body.
        extents = loop_extents(op)
        results = _loops(
            code,
            extents or (1,),
            op.outputs,
            lambda at, index, x: step(at, index[: len(extents)], x),
        )
    loop = op.prev_op
    assert loop is not None
    replace(op, *results)
    return loop


def _insert_by_elements(op: tensor.InsertSliceOp) -> None:
    def step(code: Code, index: _Values, whole: _Values) -> _Values:
        element = code.add(tensor.ExtractOp(op.source, index, element_of(op.source)))
        return [code.add(tensor.InsertOp(element, whole[0], place_in_whole(code, op, index)))]

    with before(op) as code:
        results = _loops(code, shape_of(op.source), [op.dest], step)
    replace(op, *results)


def _as_while(op: scf.ForOp) -> scf.WhileOp:
    types = op.body.block.arg_types
    test, body = (Code(Block(arg_types=types)) for _ in range(2))
    goes_on = test.add(arith.CmpiOp(test.block.args[0], op.ub, "slt"))
    test.block.add_op(scf.ConditionOp(goes_on, *test.block.args))
    carried = copied(body, op.body.block, body.block.args)
    body.block.add_op(scf.YieldOp(body.add(arith.AddiOp(body.block.args[0], op.step)), *carried))
    loop = scf.WhileOp([op.lb, *op.iter_args], types, Region(test.block), Region(body.block))
    with before(op) as code:
        code.require(as_element(code, op.step) > 0, f"{describe(op)}: the step must be positive")
        code.block.add_op(loop)
    replace(op, *loop.results[1:])
    return loop
