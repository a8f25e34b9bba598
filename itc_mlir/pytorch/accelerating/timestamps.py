"""Whisper's word timestamps, which come from its cross-attention.

transformers has every layer of every step return its weights. Here the steps run natively without
them, and one pass of the decoder over the finished tokens gives the same weights.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.utils import GenerateEncoderDecoderOutput

from itc_mlir.pytorch.accelerating import token_loop


def encode(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (run := token_loop.running.get()) is None:
        return original(*args, **kwargs)
    audio, inputs, _, config = inspect.signature(original).bind(*args, **kwargs).args
    is_for_alignment = (
        run.options.get("return_token_timestamps")
        and not run.options.get("output_attentions")
        # In a batch of beams, transformers fills a short row with another row's weights.
        and (config.num_beams == 1 or len(audio) == 1)
    )
    if is_for_alignment:
        config.output_attentions = False
        inputs.pop("output_attentions", None)
    encoded = original(*args, **kwargs)
    run.encoded = None
    if is_for_alignment:
        states, mask = encoded["encoder_outputs"][0], encoded.get("decoder_attention_mask")
        run.encoded = {"encoder_hidden_states": states, "attention_mask": mask}
    return encoded


@torch.no_grad()
def align(model: Any, original: Callable[..., Any], outputs: Any, *rest: Any, **more: Any) -> Any:
    if (run := token_loop.running.get()) and run.encoded:
        token_loop.hand_over_to_pytorch()
        ids, inputs = outputs.sequences[:, :-1], dict(run.encoded)
        if (mask := inputs["attention_mask"]) is not None:
            mask = torch.nn.functional.pad(mask.long(), (0, ids.shape[1] - mask.shape[1]), value=1)
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        decoder = model.itc_original.get_decoder()
        weights = decoder(ids, **inputs, use_cache=False, output_attentions=True).cross_attentions
        outputs = GenerateEncoderDecoderOutput(outputs.sequences, cross_attentions=(weights,))
    return original(outputs, *rest, **more)
