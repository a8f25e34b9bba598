"""Networks that transformers does not provide, and realistic weights for untrained ones."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """Has the parameter names of timm's checkpoints. timm itself would need torchvision."""

    def __init__(self, width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = self._stage(width, width, 1)
        self.layer2 = self._stage(width, 2 * width, 2)
        self.layer3 = self._stage(2 * width, 4 * width, 2)
        self.layer4 = self._stage(4 * width, 8 * width, 2)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8 * width, classes)

    @staticmethod
    def _stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1))

    @classmethod
    def from_pretrained(cls, repository: str) -> "ResNet18":
        net = cls()
        net.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
        return net

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(pixel_values)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.global_pool(x).flatten(1))


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256), classes: int = 3) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.merge = nn.ModuleList(self._block(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        block = nn.Sequential()
        for width in (inputs, outputs):
            conv = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
            block.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        return block

    def forward(self, pixel_values: Tensor) -> Tensor:
        x, skips = pixel_values, []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], dim=1))
        return self.head(x)


class LstmClassifier(nn.Module):
    def __init__(self, vocabulary: int = 10_000, width: int = 128, classes: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, input_ids: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(input_ids))
        return self.head(states.mean(dim=1))


class Recurrent(nn.Module):
    """Two recurrent layers and a head, as in a speech recognizer or a tagger."""

    def __init__(self, cell: type[nn.RNNBase], inputs: int, width: int, both_ways: bool) -> None:
        super().__init__()
        self.layers = cell(inputs, width, num_layers=2, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(width * (1 + both_ways), 64)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0])


class _DiffusionBlock(nn.Module):
    """A residual block that is told the time, then attention to the pixels and to the text."""

    def __init__(self, inputs: int, width: int, text: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, width, 3, padding=1))
            for n in (inputs, width)
        )
        self.time, self.skip = nn.Linear(text, width), nn.Conv2d(inputs, width, 1)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.pixels, self.text = (
            nn.MultiheadAttention(width, width // 64, kdim=n, vdim=n, batch_first=True)
            for n in (width, text)
        )
        self.gated, self.out = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])
        y = x.flatten(2).transpose(1, 2)
        y = y + self.pixels(normed := self.norms[0](y), normed, normed, need_weights=False)[0]
        y = y + self.text(self.norms[1](y), text, text, need_weights=False)[0]
        values, gates = self.gated(self.norms[2](y)).chunk(2, -1)
        y = y + self.out(values * nn.functional.gelu(gates))
        return y.transpose(1, 2).reshape(x.shape)


class DiffusionUNet(nn.Module):
    """The denoiser of a latent diffusion model, with one block at each level on each side."""

    def __init__(self, widths: Sequence[int] = (128, 256, 512), text: int = 512) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 3, text // 2))
        self.time = nn.Sequential(
            nn.Linear(text, text), nn.SiLU(), nn.Linear(text, text), nn.SiLU()
        )
        self.stem, self.head = nn.Conv2d(4, widths[0], 3, 1, 1), nn.Conv2d(widths[0], 4, 3, 1, 1)
        steps = [*pairwise(widths)]
        self.down = nn.ModuleList(_DiffusionBlock(n, n, text) for n in widths)
        self.shrink = nn.ModuleList(nn.Conv2d(narrow, wide, 3, 2, 1) for narrow, wide in steps)
        self.up = nn.ModuleList(_DiffusionBlock(a + b, a, text) for a, b in reversed(steps))

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        angles = time[:, None] * self.frequencies
        time, x, skips = self.time(torch.cat([angles.sin(), angles.cos()], 1)), self.stem(x), []
        for block, shrink in zip(self.down, self.shrink, strict=False):
            skips.append(block(x, time, text))
            x = shrink(skips[-1])
        x = self.down[-1](x, time, text)
        for block in self.up:
            x = nn.functional.interpolate(x, scale_factor=2.0)
            x = block(torch.cat([x, skips.pop()], 1), time, text)
        return self.head(x)


def as_if_trained(net: nn.Module, pixels: Tensor) -> nn.Module:
    """Give a CNN random weights and true batch-norm statistics, so that no signal dies out."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        net.train()(pixels)
    return net.eval()
