"""A model as a pure function of a flat batch of tokens and a paged cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.pytorch.llm.architecture import AttentionLayer, made_up_source
from itc_mlir.pytorch.llm.interception import Tokens, logits_of
from itc_mlir.pytorch.llm.operators import paged_attention, update_cache
from itc_mlir.runtime.llm.cache import Ids, Pool
from itc_mlir.runtime.llm.decoding import Column, Logits, Memory, Steps


class _Part(torch.nn.Module):
    def __init__(self, model: Any, layers: Sequence[AttentionLayer]) -> None:
        super().__init__()
        # With the model's children as its own, errors and recipes keep the model's module paths.
        for name, child in model.named_children():
            self.add_module(name, child)
        self._logits_of, self._made_up_source = (
            partial(logits_of, model),
            partial(made_up_source, model),
        )
        self.attention_layers, self.training = tuple(layers), False

    def pools(self, cross: bool) -> list[Pool]:
        """Each layer's keys, and then its values."""
        return [
            (layer.key_heads, features, np.dtype(np.float32))
            for layer in self.attention_layers
            if layer.is_cross == cross
            for features in (layer.key_features, layer.value_features)
        ]


class Decoder(_Part):
    """Gives the updated pools, and last the logits. Each memory is a table and then its pools."""

    takes_embeddings = False
    """If so, they are its last input."""

    def forward(self, tokens: Tensor, chosen: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        memories, embeddings = (given[:-1], given[-1]) if self.takes_embeddings else (given, None)
        count, layers, updated = len(self.pools(False)), iter(self.attention_layers), list[Tensor]()
        table, *pools = memories[: count + 1]
        source_table, *source_pools = memories[count + 1 :] or [table]
        ids, positions, sequences, ranks, slots, reach, source_lengths = tokens.unbind(1)
        own, cross, shared = iter(pools), iter(source_pools), dict[Any, Tensor]()

        def attend(
            _: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **rest: Any
        ) -> Tensor:
            layer, bias = next(layers), None
            if (kind := (layer.is_cross, layer.window, layer.chunk)) not in shared:
                stop = source_lengths if layer.is_cross else ranks + 1
                shared[kind] = torch.stack([sequences, layer.first_key(ranks), stop], 1)
            if layer.is_cross:
                memory = next(cross), next(cross), source_table
            else:
                updated.extend(
                    update_cache(next(own), x.transpose(0, 2), slots) for x in (key, value)
                )
                memory = updated[-2], updated[-1], table
                if (by_age := rest.get("position_bias")) is not None:
                    bias = _spread(by_age, ranks, table.shape[1])
            attended = paged_attention(
                query.transpose(0, 2), *memory, shared[kind], bias, layer.scale, layer.softcap
            )
            return attended.transpose(0, 2)

        source = self._made_up_source(tokens.shape[0])
        logits = self._logits_of(Tokens(attend, ids, positions, reach, chosen, source, embeddings))
        return *updated, logits


def _spread(by_age: Tensor, ranks: Tensor, length: int) -> Tensor:
    """The bias of each head, token and column, from a row that ends at the token itself."""
    newest = by_age.shape[3] - 1
    return by_age[0, :, 0][:, (torch.arange(length) - ranks[:, None] + newest).clamp(0, newest)]


class Source(_Part):
    """Gives the keys and values for cross-attention, from an encoder's results for some tokens."""

    def forward(self, states: Tensor) -> tuple[Tensor, ...]:
        layers, pools, zero = (
            iter(self.attention_layers),
            list[Tensor](),
            torch.zeros(1, dtype=torch.int64),
        )

        def attend(
            _: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **rest: Any
        ) -> Tensor:
            pools.extend([key, value] if next(layers).is_cross else [])
            return query.new_zeros(*query.shape[:3], value.shape[3])

        self._logits_of(Tokens(attend, zero, zero, zero + 1, zero, states[None]))
        return tuple(pools)


class EagerSteps(Steps):
    """The same steps in PyTorch, to check them before anything is compiled."""

    def __init__(self, decoder: Decoder, source: Source) -> None:
        self.programs, self.pools = dict.fromkeys(["batch"]), decoder.pools(False)  # pyright: ignore[reportAttributeAccessIssue]
        self._decoder, self._source = decoder, source

    def run(
        self, name: str, tokens: Ids, chosen: Ids, memories: list[Memory], *more: Any
    ) -> Logits:
        arrays = [array for table, cache in memories for array in (table, *cache.pools)]
        *updated, logits = self._decoder(*map(torch.from_numpy, (tokens, chosen, *arrays, *more)))
        memories[0][1].hold([pool.numpy() for pool in updated])
        return logits.numpy()

    def _project(self, states: Any) -> list[Any]:
        return [pool.contiguous().numpy() for pool in self._source(torch.from_numpy(states))]


def one_sequence(ids: Ids, pools: Sequence[Pool]) -> list[Any]:
    """A decoder's inputs for a whole sequence and an empty cache, with every token chosen."""
    tokens, ranks = np.zeros((len(ids), len(Column)), np.int64), np.arange(len(ids))
    tokens[:, Column.ID], tokens[:, Column.REACH] = ids, len(ids)
    tokens[:, [Column.POSITION, Column.RANK, Column.SLOT]] = ranks[:, None]
    empty = (np.zeros((1, heads, len(ids), features), dtype) for heads, features, dtype in pools)
    return [tokens, ranks, ranks[None], *empty]
