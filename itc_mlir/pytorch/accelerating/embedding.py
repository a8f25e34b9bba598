"""Finds the embeddings that a multimodal model gives its decoder for a prompt and its images."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from itc_mlir.pytorch.accelerating.caches import Deferred
from itc_mlir.pytorch.accelerating.parts import Part
from itc_mlir.support.errors import UnsupportedError

_HANDED_ON = {"inputs_embeds", "cache", "use_cache", "return_dict", "logits_to_keep"}


class _Reached(Exception):
    """Ends the model's `forward` at its decoder, with the decoder's inputs."""


class _Probe(Deferred):
    """It stands for an empty cache. The modules that take no cache compile as they always do."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def native_step(self, part: Part, by_parts: Callable[..., Any], call: Mapping[str, Any]) -> Any:
        if part.module is self._decoder:
            raise _Reached(call)
        return by_parts(**call)

    def _real(self) -> Any:
        raise UnsupportedError("its cache is read before its decoder runs")


def decoder_embeddings(
    part: Part, by_parts: Callable[..., Any], call: Mapping[str, Any]
) -> torch.Tensor:
    """It raises if the images reach the decoder in any other way, as through its mask."""
    model: Any = part.module

    def reaching_decoder(inputs: Mapping[str, Any]) -> torch.Tensor:
        try:
            by_parts(**{**inputs, "cache": _Probe(model.get_decoder())})
        except _Reached as reached:
            given = {name: x for name, x in reached.args[0].items() if x is not None}
        else:
            raise UnsupportedError("its decoder is not a module of its own")
        for name, value in given.items():
            is_same = name in ("attention_mask", "position_ids") and value is inputs.get(name)
            if not (is_same or name in _HANDED_ON or value is False):
                raise UnsupportedError(f"its decoder takes {name}")
        return given["inputs_embeds"]

    embeddings = reaching_decoder(call)
    # Steps are traced from the whole model, so it must hand embeddings on as they are.
    if not torch.equal(reaching_decoder({"inputs_embeds": embeddings}), embeddings):
        raise UnsupportedError("it changes embeddings before its decoder takes them")
    return embeddings
