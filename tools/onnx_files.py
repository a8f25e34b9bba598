"""ONNX files as people download or export them, each with inputs of three sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

Feed = dict[str, Any]
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_DECODER = "HuggingFaceTB/SmolLM2-135M"
_PHONEMES = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 16, 81, 102, 61, 16, 102, 68]
"""Kokoro's ids for a greeting."""


@dataclass(frozen=True)
class File:
    make: Callable[[Path], Path]
    """It downloads the file, or writes it to the given path."""
    feeds: Callable[[], list[Feed]]
    steps: int = 0
    """For a decoder, how many tokens follow each feed."""


def _downloaded(name: tuple[str, str], _: Path | None = None) -> Path:
    return Path(hf_hub_download(*name))


def _phoneme_feeds() -> list[Feed]:
    """With the noise turned off."""
    ids = np.random.default_rng(0).integers(14, 40, (1, 300))
    ids[:, 1::2] = 0
    scales = np.float32([0, 1, 0])
    return [
        {"input": ids[:, :n], "input_lengths": np.int64([n]), "scales": scales}
        for n in (21, 101, 251)
    ]


def _kokoro_feeds() -> list[Feed]:
    """The hub has no voice files, so the style is seeded."""
    style = np.random.default_rng(0).normal(0, 0.01, (1, 256)).astype(np.float32)
    texts = (np.int64([[0, *(_PHONEMES * 3)[:n], 0]]) for n in (12, 30, 60))
    return [{"input_ids": ids, "style": style, "speed": np.float32([1])} for ids in texts]


def _optimized(path: Path) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(_downloaded(_MINILM)), "bert", 12, 384, opt_level=0).save_model_to_file(
        str(path)
    )
    return path


def _in_4_bits(path: Path) -> Path:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(_downloaded(_MINILM)), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return path


def _token_feeds() -> list[Feed]:
    shapes = (1, 16), (1, 128), (8, 64)
    batches = (np.random.default_rng(0).integers(1000, 9000, shape) for shape in shapes)
    return [{"input_ids": x, "attention_mask": x * 0 + 1, "token_type_ids": x * 0} for x in batches]


def _decoder(path: Path) -> Path:
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = transformers.AutoModelForCausalLM.from_pretrained(
                _DECODER, dtype=torch.float32, attn_implementation="eager"
            )

        def forward(self, ids: Any, *pasts: Any) -> tuple[Any, ...]:
            cache = transformers.DynamicCache([*zip(pasts[::2], pasts[1::2], strict=True)])
            places = torch.arange(pasts[0].shape[2] + ids.shape[1])
            own = places[pasts[0].shape[2] :]
            mask = torch.where(places <= own[:, None], 0.0, -1e30)[None, None]
            logits = self.net(ids, mask, own[None], cache, use_cache=True).logits
            return logits[:, -1], *(x for layer in cache.layers for x in (layer.keys, layer.values))

    names = [f"past_{n}" for n in range(60)]
    torch.onnx.export(
        Step().eval(),
        (torch.ones(1, 3, dtype=torch.int64), *(torch.zeros(1, 3, 5, 64) for _ in names)),
        path,
        input_names=["ids", *names],
        dynamic_axes={"ids": {1: "tokens"}} | {name: {2: "past"} for name in names},
        dynamo=False,
    )
    return path


def _prompt_feeds() -> list[Feed]:
    empty = {f"past_{n}": np.zeros((1, 3, 0, 64), np.float32) for n in range(60)}
    return [{"ids": np.arange(500, 500 + n)[None]} | empty for n in (1, 16, 128)]


def _detector(path: Path) -> Path:
    """DETR with seeded weights, whose boxes then pass through `NonMaxSuppression`."""
    import torch

    from tools.breadth.models import MODELS

    class Detect(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net, _ = MODELS["detr-resnet-50"].seeded()

        def forward(self, pixels: Any) -> tuple[Any, Any]:
            found = self.net(pixels)
            return found.pred_boxes, found.logits.softmax(-1)[..., :-1].transpose(1, 2)

    names = {"input_names": ["pixels"], "output_names": ["boxes", "scores"]}
    axes = {"pixels": {2: "height", 3: "width"}}
    torch.onnx.export(
        Detect().eval(),
        (torch.zeros(1, 3, 320, 480),),
        path,
        dynamic_axes=axes,
        dynamo=False,
        **names,
    )
    model = onnx.load(path)
    limits = {"most": np.int64([20]), "overlap": np.float32([0.5]), "least": np.float32([0.3])}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in limits.items())
    model.graph.node.append(
        helper.make_node(
            "NonMaxSuppression", ["boxes", "scores", *limits], ["kept"], center_point_box=1
        )
    )
    model.graph.output.append(
        helper.make_tensor_value_info("kept", onnx.TensorProto.INT64, ["k", 3])
    )
    onnx.save(model, path)
    return path


def _photo_feeds() -> list[Feed]:
    from tools.samples import crops

    photo = crops(1, 1, 640).numpy()
    return [{"pixels": photo[..., :h, :w].copy()} for h, w in ((320, 320), (416, 544), (480, 640))]


FILES = {
    "piper": File(partial(_downloaded, PIPER), _phoneme_feeds),
    "kokoro": File(partial(_downloaded, _KOKORO), _kokoro_feeds),
    "minilm-optimized": File(_optimized, _token_feeds),
    "minilm-4-bit": File(_in_4_bits, _token_feeds),
    "decoder": File(_decoder, _prompt_feeds, steps=64),
    "detector": File(_detector, _photo_feeds),
}
