"""Full-size architectures with seeded weights, and an input of a usual size for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from tools.architectures import DiffusionUNet, Recurrent, UNet

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Entry:
    name: str
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    is_set_aside: bool = False
    """Such a model is raced but not profiled, to show whether a gain carries over."""

    def seeded(self) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        model, inputs = self.build(), self.inputs()
        if norms := [x for x in model.modules() if isinstance(x, nn.BatchNorm2d)]:
            for norm in norms:  # With their first statistics, the signal dies out.
                norm.reset_parameters()
                norm.momentum = 1.0
            with torch.no_grad():
                model.train()(**{name: torch.cat([x, -x]) for name, x in inputs.items()})
        return model.eval(), inputs


def _of(kind: str, head: str = "Model", **settings: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(hf, kind + head)(getattr(hf, f"{kind}Config")(**settings))


def _text(rows: int, tokens: int) -> Callable[[], Inputs]:
    return lambda: {
        "input_ids": torch.randint(1000, 20_000, (rows, tokens)),
        "attention_mask": torch.ones(rows, tokens, dtype=torch.int64),
    }


def _floats(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: torch.randn(shape)}


def _image(side: int) -> Callable[[], Inputs]:
    return _floats("pixel_values", 1, 3, side, side)


def _latents() -> Inputs:
    return {"x": torch.randn(1, 4, 32, 32), "time": torch.rand(1), "text": torch.randn(1, 77, 512)}


def _whisper_encoder() -> nn.Module:
    return _of("Whisper")().encoder


def _encodec_decoder() -> nn.Module:
    return _of("Encodec")().decoder


def _dac_encoder() -> nn.Module:
    return _of("Dac")().encoder


def _detr() -> nn.Module:
    backbone = hf.ResNetConfig(out_features=["stage4"])
    return _of("Detr", "ForObjectDetection", backbone_config=backbone)()


_CLASSIFIER, _SEGMENTER = "ForImageClassification", "ForSemanticSegmentation"
_DEBERTA = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12}
_DEBERTA |= {"intermediate_size": 3072, "relative_attention": True, "position_buckets": 256}
_DEBERTA |= {"pos_att_type": ["p2c", "c2p"], "share_att_key": True, "position_biased_input": False}
_SMALL = {"hidden_size": 384, "num_attention_heads": 6}
_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_SWIN2SR = {
    "embed_dim": 60,
    "depths": [6] * 4,
    "num_heads": [6] * 4,
    "upsampler": "pixelshuffledirect",
}
_ESM = {"vocab_size": 33, "hidden_size": 480, "num_attention_heads": 20, "intermediate_size": 1920}
_ESM |= {"position_embedding_type": "rotary", "pad_token_id": 1, "mask_token_id": 32}
_CONFORMER = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
_CONFORMER |= {"num_hidden_layers": 6}
_HIFI_GAN = _of("SpeechT5HifiGan", "", initializer_range=0.03)
_WAVE = _floats("input_values", 1, 48_000)
_ASIDE = partial(Entry, is_set_aside=True)

# fmt: off
_ENTRIES = (
    # Text encoders: learned, disentangled, bucketed and rotary positions, and windows.
    Entry("roberta-base", _of("Roberta"), _text(1, 128)),
    Entry("deberta-v3-small", _of("DebertaV2", **_DEBERTA), _text(2, 192)),
    _ASIDE("mpnet-base", _of("MPNet"), _text(2, 96)),
    Entry("t5-small-encoder", _of("T5", "EncoderModel"), _text(1, 256)),
    Entry("modernbert-base", _of("ModernBert"), _text(1, 1024)),
    _ASIDE("esm2-35m", _of("Esm", **_ESM), lambda: {"input_ids": torch.randint(4, 24, (1, 300))}),
    Entry("albert-base", _of("Albert", **_BASE), _text(1, 128)),
    Entry("clip-text", _of("CLIPText"), _text(4, 77)),
    _ASIDE("mobilebert", _of("MobileBert"), _text(1, 128)),
    # Vision backbones.
    Entry("swin-t", _of("Swin", _CLASSIFIER), _image(224)),
    Entry("dinov2-small", _of("Dinov2", **_SMALL, image_size=518), _image(224)),
    _ASIDE("swinv2-t", _of("Swinv2", _CLASSIFIER, image_size=256, window_size=8), _image(256)),
    Entry("convnext-t", _of("ConvNext", _CLASSIFIER, layer_scale_init_value=0.5), _image(224)),
    Entry("mobilevit-s", _of("MobileViT", _CLASSIFIER), _image(256)),
    _ASIDE("regnet-y-4g", _of("RegNet", _CLASSIFIER), _image(224)),
    Entry("hiera-t", _of("Hiera", _CLASSIFIER, depths=[1, 2, 7, 2]), _image(224)),
    _ASIDE("poolformer-s12", _of("PoolFormer", _CLASSIFIER), _image(224)),
    # Detection, segmentation and super-resolution.
    Entry("detr-resnet-50", _detr, _image(384)),
    _ASIDE("yolos-tiny", _of("Yolos", "ForObjectDetection", **_TINY), _image(416)),
    Entry("segformer-b0", _of("Segformer", _SEGMENTER, num_labels=150), _image(512)),
    _ASIDE("unet", UNet, _image(256)),
    Entry("swin2sr-light", _of("Swin2SR", "ForImageSuperResolution", **_SWIN2SR), _image(64)),
    # Speech encoders, vocoders and audio codecs.
    Entry("wav2vec2-base", _of("Wav2Vec2"), _WAVE),
    Entry("whisper-tiny-encoder", _whisper_encoder, _floats("input_features", 1, 80, 3000)),
    _ASIDE("conformer", _of("Wav2Vec2Conformer", **_CONFORMER), _WAVE),
    Entry("hifi-gan", _HIFI_GAN, _floats("spectrogram", 1, 100, 80)),
    Entry("encodec-decoder", _encodec_decoder, _floats("hidden_states", 1, 128, 150)),
    _ASIDE("dac-encoder", _dac_encoder, _floats("hidden_state", 1, 1, 16_384)),
    # Recurrent networks, and diffusion.
    Entry("bilstm", partial(Recurrent, nn.LSTM, 256, 512, True), _floats("x", 1, 200, 256)),
    _ASIDE("gru", partial(Recurrent, nn.GRU, 128, 384, False), _floats("x", 4, 150, 128)),
    Entry("diffusion-unet", DiffusionUNet, _latents),
)
# fmt: on

MODELS = {entry.name: entry for entry in _ENTRIES}
