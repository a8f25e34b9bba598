"""Builds a language model's programs, which are one traced step at several sizes."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.calibration.collecting import collect
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.compiler.rounding_check import check_against_interpreter
from itc_mlir.dialects.module import main_function, updated_arguments
from itc_mlir.dialects.types import Array, DType
from itc_mlir.dialects.varying import specialized
from itc_mlir.pytorch.llm.architecture import attention_layers
from itc_mlir.pytorch.llm.calibration import calibration_rows, own_rows
from itc_mlir.pytorch.llm.interception import intercepted
from itc_mlir.pytorch.llm.step import Decoder, EagerSteps, Source, one_sequence
from itc_mlir.pytorch.llm.tracing import import_decoder, import_source, store_pools_as
from itc_mlir.pytorch.llm.verification import Reference, embedded, refusing
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.decoding import Column
from itc_mlir.runtime.made_up import made_up_inputs
from itc_mlir.runtime.memory import return_freed_memory
from itc_mlir.runtime.program import TensorSpec
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.progress import progress
from itc_mlir.support.sizes import is_fixed
from itc_mlir.transforms.quantization.annotation import annotate
from itc_mlir.transforms.quantization.example import observe
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import Recipe, RecipeLike, as_recipe, for_part

_TRIAL_TOKENS = 9
_EXAMPLE_TOKENS = 64
_FIXED_SIZES = {
    "token": {"tokens": 1, "chosen": 1, "sequences": 1},
    "prompt": {"chosen": 1, "sequences": 1},
    "batch": {},
    "embedded": {"chosen": 1, "sequences": 1},
}


class StepBuilder:
    def __init__(
        self, model: Any, length: int, recipe: RecipeLike | None, data: Any, takes_embeddings: bool
    ) -> None:
        self._model, self._length, self._data = model, length, data
        self._recipe = None if recipe is None else as_recipe(recipe)
        with refusing(model):
            self._widened = intercepted(model)
            with self._widened:
                layers = attention_layers(self._widened.model)
        self._decoder = Decoder(self._widened.model, layers)
        self._decoder.takes_embeddings = takes_embeddings
        self._source = Source(self._widened.model, layers)

    def check(self, reference: Reference, expected: Any) -> None:
        steps = EagerSteps(self._decoder, self._source)
        with refusing(self._model), self._widened:
            reference.check_architecture(steps, self._decoder.attention_layers, expected)

    def build(self, driver: Driver, names: Collection[str], cache: DType) -> dict[str, Executable]:
        with progress("Tracing"), refusing(self._model):
            modules = {"step": import_decoder(self._decoder, self._widened)}
            if self._decoder.pools(cross=True):
                modules["source"] = import_source(self._source, self._widened)
        for name, module in modules.items():
            _dumping_to(driver, name).dump("imported", module)
            if recipe := self._recipe:
                recipe = recipe if len(modules) == 1 else for_part(recipe, "")
                annotate(module, self._planner(module, recipe, driver).plan(module, recipe))
                _dumping_to(driver, name).dump("quantized", module)
            store_pools_as(module, cache)
        step = modules.pop("step")
        modules |= {name: specialized(step, _FIXED_SIZES[name]) for name in names}
        del step, module  # pyright: ignore[reportPossiblyUnboundVariable]
        return {name: self._generated(driver, name, modules.pop(name)) for name in [*modules]}

    def _generated(self, driver: Driver, name: str, module: ModuleOp) -> Executable:
        """Quantized code cannot be held to eager's logits, so it is held to the interpreter's."""
        is_checked = self._recipe and driver.verify and driver.runs_here
        reference = module.clone() if is_checked else None
        return_freed_memory()
        executable = _dumping_to(driver, name).generate(module)
        return_freed_memory()
        if reference:
            run_pipeline(reference, "lower-quantization")
            _drop_updates(reference)
            vocabulary = self._model.get_output_embeddings().weight.shape[0]
            inputs = _trial_inputs(name, executable, min(_TRIAL_TOKENS, self._length, vocabulary))
            check_against_interpreter(reference, executable, inputs)
        return executable

    def _planner(self, module: ModuleOp, recipe: Recipe, driver: Driver) -> Planner:
        layers, model = find_layers(module), self._model
        recipe.check_against(layers)
        settings = [one for layer in layers if (one := recipe.settings_of(layer)).is_integer]
        is_dynamic = all(one.is_dynamic for one in settings)
        if model.config.is_encoder_decoder:
            if not is_dynamic:
                raise UnsupportedError(
                    "beside an encoder, a decoder needs dynamic ranges, as in w8a8-dynamic"
                )
            return Planner(None)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        compensates = any(s.weight_bits == 4 and s.rounding == "compensated" for s in settings)
        rows = None
        if self._data is not None:
            rows = calibration_rows(self._data, vocabulary, self._length)
        # Static ranges would clip real text that the model's own does not resemble.
        elif compensates and is_dynamic:
            rows = own_rows(model, vocabulary, self._length)
        if rows is None:
            # Which channels are loud hardly depends on the text, so any tokens show it.
            ids = np.random.default_rng(0).integers(
                vocabulary, size=min(_EXAMPLE_TOKENS, self._length)
            )
            is_guide = recipe.has_dynamic_ranges
            return Planner(None, observe(module, self._inputs(ids))[1] if is_guide else None)
        count = rows.shape[1]
        sizes = {"tokens": count, "chosen": count, "length": count, "slots": count, "sequences": 1}
        samples = (tuple(self._inputs(row)) for row in rows)
        return Planner(collect(specialized(module, sizes), samples, driver))

    def _inputs(self, ids: Any) -> list[Array]:
        inputs = one_sequence(ids, self._decoder.pools(cross=False))
        return [*inputs, embedded(self._model, ids)] if self._decoder.takes_embeddings else inputs


def _drop_updates(module: ModuleOp) -> None:
    """Native code writes those results over its arguments."""
    main, count = main_function(module), len(updated_arguments(module))
    terminator = main.get_return_op()
    assert terminator is not None
    terminator.operands, main.res_attrs = terminator.operands[count:], None
    main.update_function_type()


def _trial_inputs(name: str, executable: Executable, count: int) -> list[Array]:
    """The end of a sequence of `count` tokens, after made-up keys and values."""
    short = (
        TensorSpec(tuple(n if is_fixed(n) else count for n in spec.shape), spec.dtype)
        for spec in executable.inputs
    )
    inputs = [*made_up_inputs(short)]
    if name == "source":
        return inputs
    tokens, _, table = one_sequence(np.arange(count), [])
    tokens[:, Column.SOURCE_LENGTH] = count
    tokens = tokens[-1:] if name == "token" else tokens
    chosen = np.array([len(tokens) - 1])
    return [tokens, chosen, *(table if x.dtype == np.int64 else x for x in inputs[2:])]


def _dumping_to(driver: Driver, name: str) -> Driver:
    return (
        driver if driver.dump_dir is None else replace(driver, dump_dir=Path(driver.dump_dir, name))
    )
