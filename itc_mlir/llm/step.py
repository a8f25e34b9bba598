"""A model as a pure function of some tokens, their position and the caches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, i64

from itc_mlir.dialects.module import UPDATES, main_function
from itc_mlir.frontend import import_program
from itc_mlir.llm.architecture import AttentionLayer
from itc_mlir.llm.interception import logits_with
from itc_mlir.llm.operators import cached_attention, update_cache
from itc_mlir.pipeline import run_pipeline
from itc_mlir.transforms.driver import remove_dead_ops

_FIRST_CACHE = 2


class Decoder(torch.nn.Module):
    """Gives the updated caches, a layer's keys and then its values, and last all the logits."""

    def __init__(self, model: Any, layers: Sequence[AttentionLayer]) -> None:
        super().__init__()
        # With the model's children as its own, errors and recipes keep the model's module paths.
        for name, child in model.named_children():
            self.add_module(name, child)
        self._logits_with, self._layers = partial(logits_with, model), tuple(layers)
        self.training = False

    def forward(self, ids: Tensor, position: Tensor, caches: list[Tensor]) -> tuple[Tensor, ...]:
        updated = list[Tensor]()

        def attend(
            _: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **rest: Any
        ) -> Tensor:
            layer = self._layers[len(updated) // 2]
            for rows in (key, value):
                updated.append(update_cache(caches[len(updated)], rows, position))
            settings = layer.scale, layer.window, layer.softcap
            return cached_attention(query, *updated[-2:], position, *settings)

        logits = self._logits_with(attend, ids, position + torch.arange(ids.shape[1]))
        return *updated, logits

    def empty_caches(self, length: int) -> list[Tensor]:
        return [
            torch.empty(1, layer.key_heads, length, features, dtype=torch.float32)
            for layer in self._layers
            for features in (layer.key_features, layer.value_features)
        ]


def import_step(step: Decoder, tokens: int, length: int) -> ModuleOp:
    """A simplified module that takes that many tokens, and caches of that length."""
    ids, caches = torch.zeros(1, tokens, dtype=torch.int64), step.empty_caches(length)
    module = import_program(step, (ids, torch.tensor(0), caches)).module
    marks = [{UPDATES: IntegerAttr(_FIRST_CACHE + n, i64)} for n in range(len(caches))]
    main_function(module).res_attrs = ArrayAttr(map(DictionaryAttr, [*marks, {}]))
    run_pipeline(module, "simplify")
    return module


def drop_logits(module: ModuleOp) -> None:
    """Leave only what fills the caches: no head, and little of the last layer."""
    main = main_function(module)
    terminator = main.get_return_op()
    assert terminator is not None and main.res_attrs is not None
    terminator.operands = terminator.operands[:-1]
    main.res_attrs = ArrayAttr(main.res_attrs.data[:-1])
    main.update_function_type()
    remove_dead_ops(module)
