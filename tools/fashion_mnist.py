"""Train a small CNN on Fashion-MNIST, and compare its test accuracy in float and quantized.

The data comes from Debian's `dataset-fashion-mnist`. Run `python -m tools.fashion_mnist`.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import itc_mlir as itc

DATA = Path("/usr/share/datasets/fashion-mnist")
_BATCH = 100
_CALIBRATION_IMAGES = 500
_MEAN, _DEVIATION = 0.286, 0.353


def read_split(folder: Path, split: str) -> TensorDataset:
    def read(kind: str, header_bytes: int) -> Tensor:
        packed = (folder / f"{split}-{kind}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header_bytes))

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255
    return TensorDataset((images - _MEAN) / _DEVIATION, read("labels-idx1", 8).long())


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def train(data: TensorDataset, epochs: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    features = [_block(1, 16, stride=2), _block(16, 32), nn.MaxPool2d(2), _block(32, 32)]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    batches = DataLoader(data, _BATCH, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(batches))
    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval().requires_grad_(False)


def accuracy(model: Callable[[Tensor], Tensor], data: TensorDataset) -> float:
    """In percent."""
    right = sum(int((model(x).argmax(1) == labels).sum()) for x, labels in DataLoader(data, _BATCH))
    return 100 * right / len(data)


def accuracies(
    presets: list[str], folder: Path = DATA, epochs: int = 1, seed: int = 0
) -> dict[str, float]:
    """The test accuracy of "float" and of each preset, calibrated on training images."""
    training, test = read_split(folder, "train"), read_split(folder, "t10k")
    model, images = train(training, epochs, seed), training.tensors[0][:_CALIBRATION_IMAGES]
    compiled = {
        preset: itc.compile(model, (images[:_BATCH],), quantize=preset, calibration=images)
        for preset in presets
    }
    return {name: accuracy(run, test) for name, run in {"float": model, **compiled}.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["w8a8"], help="presets or recipe files")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of the .gz files")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing: apt install dataset-fashion-mnist")
    results = accuracies(options.presets, options.data, options.epochs, options.seed)
    for name, percent in results.items():
        print(f"{name:14}{percent:6.2f}%  {percent - results['float']:+.2f}")


if __name__ == "__main__":
    main()
