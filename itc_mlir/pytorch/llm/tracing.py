"""Imports a model's steps as modules in which every count varies."""

from collections.abc import Sequence

import torch
from torch import Tensor
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, i64
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import UPDATES, main_function
from itc_mlir.dialects.types import DType, dtype_of, shape_of, tensor_type
from itc_mlir.dialects.varying import state_axes
from itc_mlir.importers.torch.dynamic import Wish
from itc_mlir.importers.torch.exporting import trace
from itc_mlir.importers.torch.program import Pinned, imported, input_symbols
from itc_mlir.pytorch.llm.step import Decoder, Source
from itc_mlir.pytorch.llm.widening import Widened
from itc_mlir.runtime.llm.decoding import FIRST_POOL, Column
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Axes
from itc_mlir.transforms import half_weights
from itc_mlir.transforms.driver import apply_rules

_TYPICAL = {"tokens": 60, "chosen": 7, "sequences": 5, "length": 200, "slots": 300}
_TYPICAL |= {"source_length": 100, "source_slots": 500}
"""Kernels are tiled for these sizes. No two are equal, so the trace ties none together."""

_Input = tuple[Sequence[int | str], torch.dtype]


def import_decoder(decoder: Decoder, widened: Widened) -> ModuleOp:
    inputs: list[_Input] = [(["tokens", len(Column)], torch.int64), (["chosen"], torch.int64)]
    for prefix, pools in (("", decoder.pools(False)), ("source_", decoder.pools(True))):
        inputs += [(["sequences", f"{prefix}length"], torch.int64)] * bool(pools)
        inputs += [([1, heads, f"{prefix}slots", n], torch.float32) for heads, n, _ in pools]
    if decoder.takes_embeddings:
        inputs.append(
            (["tokens", widened.model.get_input_embeddings().weight.shape[1]], torch.float32)
        )
    module = _imported(decoder, widened, inputs)
    pools = range(FIRST_POOL, FIRST_POOL + len(decoder.pools(False)))
    marks = [{UPDATES: IntegerAttr(number, i64)} for number in pools]
    main_function(module).res_attrs = ArrayAttr(map(DictionaryAttr, [*marks, {}]))
    return module


def import_source(source: Source, widened: Widened) -> ModuleOp:
    width = widened.model.get_encoder().config.hidden_size
    return _imported(source, widened, [(["source_slots", width], torch.float32)])


def store_pools_as(module: ModuleOp, dtype: DType) -> None:
    """Change the element type of the pools that the module takes and gives."""
    main = main_function(module)
    terminator = main.get_return_op()
    assert terminator is not None
    updated = [op.result for op in main.body.ops if isinstance(op, itc.UpdateCacheOp)]
    for pool in (*(x for x in main.args if len(shape_of(x)) == 4), *updated):
        Rewriter.replace_value_with_new_type(pool, tensor_type(shape_of(pool), dtype))
    for number, result in enumerate(terminator.operands):
        if len(shape_of(result)) == 4 and dtype_of(result) != dtype:
            Rewriter.insert_op(cast := itc.CastOp(result, dtype), InsertPoint.before(terminator))
            terminator.operands[number] = cast.result
    main.update_function_type()


def _imported(part: torch.nn.Module, widened: Widened, inputs: list[_Input]) -> ModuleOp:
    example: list[Tensor] = [
        torch.empty([_TYPICAL.get(extent, extent) for extent in shape], dtype=dtype)  # pyright: ignore[reportArgumentType, reportCallIssue]
        for shape, dtype in inputs
    ]
    wishes = {
        (number, axis): Wish(extent)
        for number, (shape, _) in enumerate(inputs)
        for axis, extent in enumerate(shape)
        if isinstance(extent, str)
    }
    program = trace(part, tuple(example), {}, wishes)
    for name, weight in part.named_parameters(remove_duplicate=False):
        program.state_dict[name] = widened.halves.get(id(weight), weight)
    symbols, _, _ = input_symbols(program, wishes)
    if fixed := {str(wish.name) for wish in wishes.values()} - symbols.example.keys():
        raise UnsupportedError(f"its code fixes the number of {min(fixed)}")
    try:
        module = imported(program, symbols, copy_weights=False).module
    except Pinned as pinned:
        raise UnsupportedError(next(iter(pinned.reasons.values()))) from None
    # The trace takes every size for 2 or more. The checks of the steps show that 1 is right too.
    state_axes(main_function(module), Axes(symbols.example).requiring(symbols.conditions()[0]))
    apply_rules(module, half_weights.RULES)
    run_pipeline(module, "simplify")
    return module
