"""Cases of attention within sequences that lie end to end."""

from functools import partial

import numpy as np
import torch
from support.op_case import FAILING_CASES, OpCase, case, random

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import BOOL, F32


def _attention(name, lengths, mask, **flags):
    def reference(query, key, value, mask, ends):
        masks, results = mask.expand(len(lengths), -1, *mask.shape[3:] * 2), []
        for own, q, k, v in zip(
            masks, *(x.split(lengths, 2) for x in (query, key, value)), strict=True
        ):
            terms = own[:, : q.shape[2], : q.shape[2]]
            terms = terms.float().log() if terms.dtype == torch.bool else terms
            if "causal" in flags:
                terms = terms + torch.ones_like(terms).tril().log()
            scores = q @ k.repeat_interleave(2, 1).mT * 0.3 + terms
            weights = scores.softmax(-1)
            weights = weights if "nan_if_blind" in flags else weights.nan_to_num()
            results.append(weights @ v.repeat_interleave(2, 1))
        return torch.cat(results, 2)

    tokens, build = sum(lengths), partial(itc.PackedAttentionOp, scale=0.3, **flags)
    inputs = random(1, 4, tokens, 20), random(1, 2, tokens, 20), random(1, 2, tokens, 17)
    case(f"packed_attention_{name}", build, reference, *inputs, mask, np.cumsum(lengths))


def packed_cases():
    _attention("keys", [3, 1, 40, 17], random(4, 1, 1, 40, dtype=BOOL))
    _attention("bias", [150, 33], random(1, 4, 151, 151), causal=True)
    _attention("blind", [2, 1], np.array([[[[True, True]]], [[[False, True]]]]), nan_if_blind=True)
    _attention("loud_padding", [2], np.array([[[[0, 1, 1e4]]]], F32))

    def located(*operands):
        op = itc.PackedAttentionOp(*operands, scale=1)
        op.location = Origin("head.lookup", "model.py", 7).location()
        return op

    ones, mask = np.ones((1, 1, 4, 2), F32), np.ones((1, 1, 1, 3), BOOL)
    for name, ends in {"empty": [2, 2, 4], "long": [4], "short": [3], "past": [3, 5]}.items():
        FAILING_CASES[f"packed_attention_{name}"] = (
            OpCase(located, (ones, ones, ones, mask, np.array(ends)), None),
            "lookup.*out of range",
        )
