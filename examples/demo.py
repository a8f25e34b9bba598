"""Compile ResNet-50, classify a photo, and compare the result and the speed with PyTorch's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from itc_mlir.support.progress import progress

REPOSITORY = "microsoft/resnet-50"
console = Console(highlight=False, markup=False)


@contextmanager
def step(doing: str) -> Iterator[None]:
    console.print(f"{doing}...")
    start = time.perf_counter()
    with progress(doing):
        yield
    console.print(f"  took {time.perf_counter() - start:.1f} s", style="dim")


with step("Starting PyTorch"):
    import skimage.data
    import torch
    import transformers
    from PIL import Image, ImageOps

    import itc_mlir as itc
    from itc_mlir.support.metrics import centred_sqnr
    from itc_mlir.support.timing import median_latencies
    from tools.architectures import as_if_trained
    from tools.samples import crops, imagenet_pixels


def load_classifier() -> transformers.ResNetForImageClassification:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return transformers.ResNetForImageClassification.from_pretrained(REPOSITORY).eval()
    except OSError:
        console.print(
            f"  {REPOSITORY} cannot be downloaded. Using a built-in CNN with random weights, "
            "whose classes mean nothing."
        )
    torch.manual_seed(0)
    config = transformers.ResNetConfig(depths=[1, 1, 1, 1], num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    as_if_trained(model, crops(8, seed=0))
    return model


@torch.no_grad()
def main() -> None:
    with step(f"Loading {REPOSITORY}"):
        model = load_classifier()
        photo = Image.fromarray(skimage.data.chelsea())
        pixels = imagenet_pixels(ImageOps.fit(photo, (224, 224)))
    with step("Compiling it to native code"):
        fast = itc.compile(model, (pixels,))
    with step("Timing ITC and PyTorch"):
        latency = median_latencies({"ITC": lambda: fast(pixels), "PyTorch": lambda: model(pixels)})

    logits = fast(pixels).logits
    console.print("\nTop classes for a photo of a cat:", style="bold")
    for probability, index in zip(*logits[0].softmax(-1).topk(5), strict=True):
        console.print(f"  {probability:6.1%}  {model.config.id2label[int(index)]}")
    agreement = centred_sqnr(model(pixels).logits.numpy(), logits.numpy())
    console.print(f"\nAgreement with eager PyTorch: {agreement:.0f} dB centred SQNR")
    for engine, seconds in latency.items():
        console.print(f"{engine + ':':9}{1e3 * seconds:6.1f} ms")
    console.print(f"ITC runs at {latency['PyTorch'] / latency['ITC']:.1f} times PyTorch's speed.")


if __name__ == "__main__":
    main()
