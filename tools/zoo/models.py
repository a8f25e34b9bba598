"""The zoo's models, each at full size and in a small configuration that needs no download."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import nn

from tools.architectures import LstmClassifier, ResNet18, UNet, as_if_trained
from tools.workloads import efficientnet_b0_config

Keywords = dict[str, Any]
_VOCABULARY = 100
_STEPS = {"unet": 16, "mobilenetv2": 0, "vit-b16": 0, "whisper-tiny-encoder": 0}
"""ViT and Whisper take one size. MobileNetV2 calls `int` on its sides, which fixes them."""
_CLASSIFIER = hf.AutoModelForImageClassification


@dataclass(frozen=True)
class Entry:
    name: str
    draw_inputs: Callable[[bool], Keywords]
    """Gives new random inputs, for the small configuration or for the full one."""
    small: Callable[[], nn.Module]
    seeded: Callable[[], nn.Module]
    pretrained: Callable[[], nn.Module] | None = None

    @property
    def step(self) -> int:
        """By how much its lengths or sides can change."""
        return _STEPS.get(self.name, 3)

    def model(self, small: bool) -> tuple[nn.Module, str]:
        """The model, and where its weights came from."""
        if self.pretrained and not small:
            try:
                return self.pretrained().float().eval(), "pretrained"
            except OSError:
                pass  # It cannot be downloaded, which the caller sees from "seeded".
        torch.manual_seed(0)
        net = self.small() if small else self.seeded()
        if any(isinstance(layer, nn.BatchNorm2d) for layer in net.modules()):
            as_if_trained(net, torch.cat([_image(small)["pixel_values"] for _ in range(8)]))
        return net.eval(), "seeded"


def _image(small: bool) -> Keywords:
    size = 64 if small else 224
    return {"pixel_values": torch.randn(1, 3, size, size)}


def _ids(small: bool) -> Keywords:
    return {
        "input_ids": torch.randint(3, _VOCABULARY if small else 10_000, (1, 7 if small else 32))
    }


def _padded_text(small: bool) -> Keywords:
    ids = _ids(small)["input_ids"]
    length = torch.randint(2, ids.shape[1], ())
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < length).long()[None]}


def _prompt(small: bool) -> Keywords:
    return _padded_text(small) | {"use_cache": False}


def _translation(small: bool) -> Keywords:
    return _prompt(small) | {"decoder_input_ids": _ids(small)["input_ids"][:, :5].clone()}


def _spectrogram(small: bool) -> Keywords:
    return {"input_features": torch.randn(1, 80, 40 if small else 3000)}


def _from_transformers(
    name: str,
    draw_inputs: Callable[[bool], Keywords],
    auto_class: Any,
    config: Callable[..., hf.PretrainedConfig],
    repository: str | None,
    part: Callable[[Any], nn.Module] = lambda whole: whole,
    **small: Any,
) -> Entry:
    def seeded(**changes: Any) -> nn.Module:
        return part(auto_class.from_config(config(**changes)))

    pretrained = (lambda: part(auto_class.from_pretrained(repository))) if repository else None
    return Entry(name, draw_inputs, partial(seeded, **small), seeded, pretrained)


_LAYERS = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
_TEXT = _LAYERS | {"vocab_size": _VOCABULARY}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518}
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}

# fmt: off
_ENTRIES = (
    Entry(
        "resnet18", _image, partial(ResNet18, 8, 10), ResNet18,
        partial(ResNet18.from_pretrained, "timm/resnet18.a1_in1k"),
    ),
    _from_transformers(
        "resnet50", _image, _CLASSIFIER, partial(hf.ResNetConfig, num_labels=1000),
        "microsoft/resnet-50",
        embedding_size=8, hidden_sizes=[16, 40], depths=[2, 1],
    ),
    _from_transformers(
        "mobilenetv2", _image, _CLASSIFIER, partial(hf.MobileNetV2Config, num_labels=1001),
        "google/mobilenet_v2_1.0_224",
        depth_multiplier=0.25, expand_ratio=2, finegrained_output=False,
    ),
    _from_transformers(
        "efficientnet-b0", _image, _CLASSIFIER, efficientnet_b0_config,
        "google/efficientnet-b0",
        width_coefficient=0.25, depth_coefficient=0.3, hidden_dim=320,
    ),
    _from_transformers(
        "convnext-t", _image, _CLASSIFIER,
        partial(hf.ConvNextConfig, num_labels=1000, layer_scale_init_value=0.5),
        "facebook/convnext-tiny-224",
        num_stages=2, hidden_sizes=[12, 24], depths=[1, 2],
    ),
    Entry("unet", _image, partial(UNet, (4, 6, 12)), UNet),
    _from_transformers(
        "vit-b16", _image, _CLASSIFIER, partial(hf.ViTConfig, num_labels=1000),
        "google/vit-base-patch16-224",
        **_LAYERS, intermediate_size=40, image_size=64,
    ),
    _from_transformers(
        "dinov2-small", _image, hf.AutoModel, partial(hf.Dinov2Config, **_DINOV2_SMALL),
        "facebook/dinov2-small",
        **_LAYERS, image_size=98,
    ),
    _from_transformers(
        "minilm-l6", _padded_text, hf.AutoModel, partial(hf.BertConfig, **_MINILM),
        "sentence-transformers/all-MiniLM-L6-v2",
        **_TEXT, intermediate_size=40,
    ),
    _from_transformers(
        "distilbert", _padded_text, hf.AutoModel, hf.DistilBertConfig,
        "distilbert/distilbert-base-uncased",
        **_TEXT, hidden_dim=40,
    ),
    _from_transformers(
        "gpt2", _prompt, hf.AutoModelForCausalLM, hf.GPT2Config,
        "openai-community/gpt2",
        **_TEXT, bos_token_id=1, eos_token_id=2,
    ),
    _from_transformers(
        "smollm2-135m", _prompt, hf.AutoModelForCausalLM, partial(hf.LlamaConfig, **_SMOLLM2),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        **_TEXT, intermediate_size=40, num_key_value_heads=1,
    ),
    _from_transformers(
        "t5-small", _translation, hf.AutoModelForSeq2SeqLM, hf.T5Config,
        "google-t5/t5-small",
        vocab_size=_VOCABULARY, d_model=24, d_kv=8, d_ff=40, num_layers=1, num_heads=3,
    ),
    _from_transformers(
        "whisper-tiny-encoder", _spectrogram, hf.AutoModel, hf.WhisperConfig,
        "openai/whisper-tiny", part=lambda whisper: whisper.encoder,
        d_model=24, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=40, max_source_positions=20,
    ),
    Entry("lstm", _ids, partial(LstmClassifier, _VOCABULARY, 12), LstmClassifier),
)
# fmt: on

ZOO = {entry.name: entry for entry in _ENTRIES}
