"""What `itc.compile` gives for a model that writes to its own tensors or to its inputs."""

from dataclasses import replace
from typing import Any

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.compiler.quantization import Quantization
from itc_mlir.importers.torch.dynamic import wishes_of
from itc_mlir.importers.torch.examples import example_call, example_inputs
from itc_mlir.pytorch.pure import Pure, with_states, writes_of
from itc_mlir.pytorch.torch_model import CompiledTorchModel
from itc_mlir.pytorch.variant_building import eager_module, frozen
from itc_mlir.runtime.state import KEYWORD, State
from itc_mlir.support.arrays import as_array


class StatefulModel(CompiledModel):
    """It has a state of its own, which starts as the model's."""

    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        driver: Driver,
        dynamic: Any,
        recipe: Any,
        calibration: Any,
    ) -> None:
        args, kwargs = example_inputs(*example_call(model, args, kwargs))
        wishes, module = wishes_of(dynamic, model, args, kwargs), eager_module(frozen(model))
        pure = Pure(module, writes := writes_of(module, args, kwargs))
        kwargs[KEYWORD] = pure.initial
        if recipe is not None:
            samples = with_states(calibration, pure, args, kwargs)
            driver = replace(driver, quantization=Quantization(recipe, samples))
        self._pure = CompiledTorchModel(pure, args, kwargs, driver, dynamic, wishes)
        super().__init__(self._pure.executable, self._pure.quantization)
        initial = list(map(as_array, pure.initial))
        self._state = State(writes.parameters, writes.inputs, initial, initial)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self._state
        return self._state.advance(self._pure, args, kwargs)

    def _saved_variants(self) -> list[Any]:
        return self._pure._saved_variants()
