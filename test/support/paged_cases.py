"""Cases of the ops on a paged key-value cache."""

from functools import partial

import numpy as np
import torch
from support.op_case import FAILING_CASES, OpCase, case, random

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import BF16, F16, F32


def _attention(name, spans, dtype=F32, has_bias=False, softcap=None):
    spans, length = np.array(spans), 150

    def reference(query, key, value, table, spans, bias=None):
        slots = table[spans[:, 0]]
        keys, values = (x[0].float()[:, slots].repeat_interleave(3, 0) for x in (key, value))
        scores = torch.einsum("htd,htkd->htk", query[0], keys) * 0.3
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores = scores + bias if has_bias else scores
        unseen = (torch.arange(length) < spans[:, 1:2]) | (torch.arange(length) >= spans[:, 2:])
        weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
        return torch.einsum("htk,htkd->htd", weights, values)[None]

    table = random(spans[:, 0].max() + 1, length, dtype=np.dtype(np.int64), low=0, high=199)
    caches = random(1, 2, 200, 20, dtype=dtype), random(1, 2, 200, 17, dtype=dtype)
    inputs = random(1, 6, len(spans), 20), *caches, table, spans
    build = partial(itc.PagedAttentionOp, scale=0.3, softcap=softcap)
    case(
        f"paged_attention_{name}",
        build,
        reference,
        *inputs,
        *[random(6, len(spans), length)] * has_bias,
    )


def paged_cases():
    _attention("first_token", [[0, 0, 1]])
    _attention("token_in_a_window", [[0, 90, 150]], F16, softcap=2.0)
    _attention("batch", [[1, 0, 40], [0, 3, 4], [2, 100, 149]], BF16, has_bias=True)
    _attention("prompt", [[0, max(0, n - 37), n] for n in range(110, 145)], F16, has_bias=True)
    _attention("short_prompt", [[0, 0, n] for n in range(1, 4)], softcap=2.0)
    inputs = random(1, 2, 9, 19, dtype=F16), random(1, 2, 3, 19), np.array([8, 0, 4])
    case(
        "update_cache_slots",
        itc.UpdateCacheOp,
        lambda x, rows, at: x.index_copy(2, at, rows.half()),
        *inputs,
    )

    def located(*operands):
        op = itc.PagedAttentionOp(*operands, scale=1)
        op.location = Origin("head.lookup", "model.py", 7).location()
        return op

    ones = np.ones((1, 1, 4, 2), F32)
    for name, (table, span) in {"slot": ([0, 4], [0, 0, 2]), "span": ([0, 1], [0, 1, 1])}.items():
        inputs = ones[:, :, :1], ones, ones, np.array([table]), np.array([span])
        FAILING_CASES[f"paged_attention_{name}"] = (
            OpCase(located, inputs, None),
            "lookup.*out of range",
        )
