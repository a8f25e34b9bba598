"""The models and data of the benchmark. Each model takes plain tensors and returns one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import ClassVar

import torch
import transformers
from torch import Tensor, nn

from itc_mlir.support.metrics import centred_sqnr, mean_cosine
from tools.architectures import ResNet18, as_if_trained
from tools.samples import crops, sentences

Inputs = tuple[Tensor, ...]


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.net(pixel_values=pixel_values).logits


class Encoder(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.net(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    build: Callable[[], nn.Module]
    transformer: ClassVar[bool]
    """Whether the peers should quantize it in their modes for transformers."""

    varying: ClassVar[dict[int, str]] = {}
    """The axes of each input that vary between requests."""

    def model(self) -> nn.Module:
        return self.build().float().eval().requires_grad_(False)

    @abstractmethod
    def example(self) -> Inputs:
        """The input to compile for and to time."""

    @abstractmethod
    def calibration(self) -> list[Inputs]: ...

    @abstractmethod
    def evaluation(self) -> list[Inputs]: ...

    def traffic(self) -> list[Inputs]:
        """Where axes vary, the requests to time."""
        return []

    def quality(self, inputs: list[Inputs], expected: Tensor, got: Tensor) -> dict[str, float]:
        """How closely the outputs for `inputs`, joined along the batch, follow eager's."""
        return {"sqnr_db": centred_sqnr(expected.numpy(), got.numpy())}


@dataclass(frozen=True)
class Images(Workload):
    batch: int = 1
    size: int = 224
    transformer = False

    def example(self) -> Inputs:
        return (crops(self.batch, 1, self.size),)

    def calibration(self) -> list[Inputs]:
        return [(pixels,) for pixels in crops(64, 0, self.size).split(self.batch)]

    def evaluation(self) -> list[Inputs]:
        return [(pixels,) for pixels in crops(104, 1, self.size).split(self.batch)]


class Patches(Images):
    transformer = True


@dataclass(frozen=True)
class Text(Workload):
    tokenizer: str
    tokens: int
    transformer = True

    def example(self) -> Inputs:
        """Has no padding, so that no engine gains by skipping masked tokens."""
        return self._encoded([" ".join(sentences()[:64])])[0]

    def calibration(self) -> list[Inputs]:
        return self._encoded(sentences()[:64])

    def evaluation(self) -> list[Inputs]:
        return self._encoded(sentences()[64:164])

    def quality(self, inputs: list[Inputs], expected: Tensor, got: Tensor) -> dict[str, float]:
        """Padding is left out, and the cosine is between mask-pooled embeddings."""
        mask = torch.cat([mask for _, mask in inputs]).bool()
        pooled = ((states * mask[..., None]).sum(1).numpy() for states in (expected, got))
        return super().quality(inputs, expected[mask], got[mask]) | {"cosine": mean_cosine(*pooled)}

    def _encoded(self, texts: list[str]) -> list[Inputs]:
        ids = transformers.AutoTokenizer.from_pretrained(self.tokenizer)(
            texts,
            padding="max_length",
            truncation=True,
            max_length=self.tokens,
            return_tensors="pt",
        )
        return list(zip(ids["input_ids"].split(1), ids["attention_mask"].split(1), strict=True))


class MixedText(Text):
    """Half of the requests are one query, and half are 2 to 12 passages of 1 to 6 sentences."""

    varying: ClassVar = {0: "batch", 1: "tokens"}

    def traffic(self) -> list[Inputs]:
        rng, pool = Random(0), sentences()[164:]
        tokenizer, requests = transformers.AutoTokenizer.from_pretrained(self.tokenizer), []
        for number in range(60):
            texts = [" ".join(rng.choice(pool).split()[: rng.randint(3, 12)])]
            if number % 2:
                texts = [
                    " ".join(rng.sample(pool, rng.randint(1, 6))) for _ in range(rng.randint(2, 12))
                ]
            ids = tokenizer(
                texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
            )
            requests.append((ids["input_ids"], ids["attention_mask"]))
        return requests


class MixedImages(Images):
    """Batches of 1 to 8 images, whose height and width are each from 160 to 320 pixels."""

    varying: ClassVar = {0: "batch", 2: "height", 3: "width"}

    def traffic(self) -> list[Inputs]:
        rng, pool = Random(0), crops(8, 2, 320)
        sizes = [(1 + n % 8, rng.randint(160, 320), rng.randint(160, 320)) for n in range(16)]
        return [(pool[:batch, :, :height, :width].contiguous(),) for batch, height, width in sizes]


def efficientnet_b0_config(**changes: object) -> transformers.EfficientNetConfig:
    """The class's own defaults are those of B7."""
    b0 = {"image_size": 224, "width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return transformers.EfficientNetConfig(**b0 | {"num_labels": 1000} | changes)


def _pretrained(repository: str) -> Callable[[], nn.Module]:
    auto = transformers.AutoModelForImageClassification
    return lambda: Classifier(auto.from_pretrained(repository))


def _untrained(config: transformers.PretrainedConfig) -> Callable[[], nn.Module]:
    """Seeded weights: good for measuring speed, less so for the quality of int8."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        net = transformers.AutoModelForImageClassification.from_config(config)
        if config.model_type == "efficientnet":
            # It spells the global average as a window of 1280 pixels, which OpenVINO rejects.
            net.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
        return as_if_trained(Classifier(net), crops(16, seed=0))

    return build


def _encoder(name: str, repository: str, tokens: int, **options: bool) -> Text:
    def build() -> nn.Module:
        return Encoder(transformers.AutoModel.from_pretrained(repository, **options))

    return Text(name, build, repository, tokens)


MAIN = (
    Images("resnet50", _pretrained("microsoft/resnet-50")),
    Images("mobilenetv2", _untrained(transformers.MobileNetV2Config(num_labels=1001))),
    _encoder("minilm", "sentence-transformers/all-MiniLM-L6-v2", 128, add_pooling_layer=False),
)
MIXED = (
    MixedText(**vars(MAIN[2]) | {"name": "minilm-mixed"}),
    MixedImages(**vars(MAIN[0]) | {"name": "resnet50-mixed"}),
)
"""Requests whose shapes vary."""
HELD_OUT = (
    Images("resnet18", lambda: ResNet18.from_pretrained("timm/resnet18.a1_in1k")),
    Images("efficientnet-b0", _untrained(efficientnet_b0_config())),
    Patches("vit-b16", _pretrained("google/vit-base-patch16-224")),
    _encoder("distilbert-37", "distilbert/distilbert-base-uncased", 37),
    _encoder("distilbert-384", "distilbert/distilbert-base-uncased", 384),
    Images("resnet50-batch8", _pretrained("microsoft/resnet-50"), batch=8),
    Images("resnet50-160px", _pretrained("microsoft/resnet-50"), size=160),
)
"""Other models and shapes, which show whether a gain is general."""

WORKLOADS = {workload.name: workload for workload in MAIN + MIXED + HELD_OUT}
