"""Builds a language model's two programs: one reads a prompt's chunk, and one gives a token."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.driver import Driver
from itc_mlir.llm.architecture import attention_layers
from itc_mlir.llm.calibration import calibrate_step, calibration_rows, own_rows
from itc_mlir.llm.step import Decoder, drop_logits, import_step
from itc_mlir.llm.verification import Reference, refusing
from itc_mlir.progress import progress
from itc_mlir.runtime import Executable
from itc_mlir.transforms.quantization.annotation import annotate
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import Recipe, RecipeLike, as_recipe

_CHUNK = 64
"""Enough tokens of a prompt that arithmetic, not reading the weights, sets the pace."""


class StepBuilder:
    def __init__(self, model: Any, length: int, recipe: RecipeLike | None, data: Any) -> None:
        self._model, self._length, self._data = model, length, data
        self._recipe = None if recipe is None else as_recipe(recipe)
        self._planner: Planner | None = None
        with refusing(model):
            self._step = Decoder(model, attention_layers(model, length))

    def check(self, reference: Reference, logits: Tensor) -> None:
        with refusing(self._model):
            reference.check_step(self._step, logits)

    def build(self, driver: Driver) -> dict[str, Executable]:
        return {
            "token": self._program(driver, "token", 1),
            "prompt": self._program(driver, "prompt", min(_CHUNK, self._length)),
        }

    def _program(self, driver: Driver, name: str, tokens: int) -> Executable:
        if driver.dump_dir is not None:
            driver = replace(driver, dump_dir=Path(driver.dump_dir, name))
        with progress("Tracing"):
            module = import_step(self._step, tokens, self._length)
        driver.dump("imported", module)
        if recipe := self._recipe:
            self._planner = self._planner or self._new_planner(module, recipe)
            annotate(module, self._planner.plan(module, recipe))
            driver.dump("quantized", module)
        if name == "prompt":
            drop_logits(module)
        return driver.generate(module)

    def _new_planner(self, module: ModuleOp, recipe: Recipe) -> Planner:
        layers, length = find_layers(module), self._length
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        recipe.check_against(layers)
        if self._data is not None:
            rows = calibration_rows(self._data, vocabulary, length)
            return Planner(calibrate_step(self._step, rows))
        settings = [one for layer in layers if not (one := recipe.settings_of(layer)).float]
        compensates = any(s.weight_bits == 4 and s.rounding == "compensated" for s in settings)
        # Static ranges would clip real text that the model's own does not resemble.
        if compensates and all(one.is_dynamic for one in settings):
            return Planner(calibrate_step(self._step, own_rows(self._model, vocabulary, length)))
        return Planner(None)
