"""Runs a model's own code on a batch of single tokens, with our attention in each layer.

Whatever else in a model looks beyond the one token is replaced too: positions that it counts for
itself, T5's position bias, rotary scaling by the length, and the loop over experts.
"""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from itc_mlir.importers.torch.private import BUFFERS
from itc_mlir.pytorch.llm.widening import Widened
from itc_mlir.support.errors import UnsupportedError

_IMPLEMENTATION = "itc"


@dataclass(frozen=True)
class Tokens:
    """One run of the model. Each tensor but `chosen` has an entry for each token."""

    attend: Callable[..., Tensor]
    """Takes a layer's module, query, key, value, mask and keywords, and attends."""
    ids: Tensor
    positions: Tensor
    reach: Tensor
    chosen: Tensor
    source: Tensor | None
    """An encoder's results."""
    embeddings: Tensor | None = None
    """They take the place of the ids."""


@dataclass(frozen=True)
class MaskRule:
    """What the model gets in the place of a mask: the rule that would have filled it."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Of batch, head, query and key indices."""
    size: int | None
    """Of a window or a chunk."""


_running = ContextVar[Tokens]("running")


def intercepted(model: Any) -> Widened:
    widened = Widened(model, _IMPLEMENTATION)
    twin = widened.model
    twin.get_output_embeddings().register_forward_pre_hook(_only_the_chosen)
    for module in twin.modules():
        if hasattr(module, "compute_bias") and hasattr(module, "relative_attention_max_distance"):
            module.compute_bias = MethodType(_bias_by_age, module)
        if is_rescaled(module):
            module.forward = MethodType(_rescaled_rotary, module)
    embedding = getattr(twin.get_decoder(), "embed_positions", None)
    if position_keyword(twin) is None and isinstance(embedding, torch.nn.Module):
        embedding.forward = MethodType(_embed_positions, embedding)
    return widened


def logits_of(model: Any, tokens: Tokens) -> Tensor:
    """Of the chosen tokens."""
    inputs: dict[str, Any] = {ids_keyword(model): tokens.ids[:, None]}
    if tokens.embeddings is not None:
        inputs = {"inputs_embeds": tokens.embeddings[:, None]}
    if keyword := position_keyword(model):
        inputs[keyword] = tokens.positions[:, None]
    if tokens.source is not None:
        inputs["encoder_outputs"] = BaseModelOutput(tokens.source)  # pyright: ignore[reportArgumentType]
    reset = _running.set(tokens)
    try:
        # Not through `__call__`, whose tracing hooks know only the modules under the root.
        return model.forward(**inputs, use_cache=False, return_dict=True).logits[:, 0]
    finally:
        _running.reset(reset)


def ids_keyword(model: Any) -> str:
    return "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"


def position_keyword(model: Any) -> str | None:
    keyword = ids_keyword(model).replace("input", "position")
    return keyword if keyword in inspect.signature(model.forward).parameters else None


def is_rescaled(module: Any) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on the length."""
    kinds = getattr(module, "rope_type", "") if hasattr(module, "original_max_seq_len") else ""
    return any(word in str(kinds) for word in ("dynamic", "longrope"))


def _only_the_chosen(head: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return args[0].index_select(0, _running.get().chosen), *args[1:]


def _bias_by_age(self: Any, *_: Any, **__: Any) -> Tensor:
    """The last query's row, in which the first key stands for all that are as old or older."""
    oldest = self.relative_attention_max_distance
    return type(self).compute_bias(self, 1, oldest + 1, past_seen_tokens=oldest)


def _embed_positions(self: Any, ids: Any, *_: Any, **__: Any) -> Tensor:
    positions = _running.get().positions
    embedded = type(self).forward(self, ids, 0, position_ids=positions)
    return embedded.reshape(positions.shape[0], 1, -1)


def _rescaled_rotary(self: Any, x: Tensor, position_ids: Tensor) -> Any:
    """transformers keeps the frequencies as state, and branches on the length to change them."""
    frequencies, length = ROPE_INIT_FUNCTIONS[self.rope_type], _running.get().reach[0]
    if self.rope_type == "longrope":
        limit = self.config.rope_parameters["original_max_position_embeddings"]
        short, long = (frequencies(self.config, seq_len=n)[0] for n in (limit, limit + 1))
        inverse = torch.where(length > limit, long, short)
    else:
        inverse, _ = frequencies(self.config, seq_len=length)
    scaled = copy.copy(self)
    vars(scaled)[BUFFERS] = {"inv_freq": inverse}
    return inspect.unwrap(type(self).forward)(scaled, x, position_ids)


def _experts(self: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Each expert runs on the tokens that chose it, and so not at all if none did."""
    if self.has_post_expert_norm:
        raise UnsupportedError("its experts have norms of their own")

    def project(x: Tensor, name: str, expert: int) -> Tensor:
        matrix = getattr(self, name)[expert]
        bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
        return torch.nn.functional.linear(x, matrix.T if self.is_transposed else matrix, bias)

    result = torch.zeros_like(hidden)
    for expert in range(self.down_proj.shape[0]):
        is_chosen = choices == expert
        rows, shares = is_chosen.any(-1).nonzero()[:, 0], (weights * is_chosen).sum(-1, True)
        x = project(
            hidden.index_select(0, rows), "gate_up_proj" if self.has_gate else "up_proj", expert
        )
        x = project(self._apply_gate(x) if self.has_gate else self.act_fn(x), "down_proj", expert)
        result = result.index_add(0, rows, x * shares.index_select(0, rows))
    return result


def _attention(*operands: Any, **settings: Any) -> tuple[Tensor, None]:
    return _running.get().attend(*operands, **settings).transpose(1, 2).contiguous(), None


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
ExpertsInterface.register(_IMPLEMENTATION, _experts)
