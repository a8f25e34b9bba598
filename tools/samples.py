"""Real photos and sentences that need no download."""

import re
from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image

_PHOTOS = (
    ("skimage", "data/astronaut.png"),
    ("skimage", "data/chelsea.png"),
    ("skimage", "data/coffee.png"),
    ("skimage", "data/rocket.jpg"),
    ("skimage", "data/motorcycle_left.png"),
    ("skimage", "data/hubble_deep_field.jpg"),
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def imagenet_pixels(photo: Image.Image, size: int = 224) -> torch.Tensor:
    """A square photo as a normalized batch of one."""
    resized = np.asarray(photo.resize((size, size), Image.Resampling.BICUBIC), np.float32)
    pixels = (resized / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    return torch.tensor(pixels).float().permute(2, 0, 1)[None].contiguous()


def crops(count: int, seed: int, size: int = 224) -> torch.Tensor:
    """A batch of random square crops of eight photos."""
    photos = [Image.open(str(files(package) / name)).convert("RGB") for package, name in _PHOTOS]
    rng = np.random.default_rng(seed)
    batch = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        x, y = (int(rng.integers(0, extent - side + 1)) for extent in photo.size)
        batch.append(imagenet_pixels(photo.crop((x, y, x + side, y + side)), size))
    return torch.cat(batch)


def sentences() -> list[str]:
    """English sentences from Python's own documentation, in a fixed shuffled order."""
    text = re.sub(r"\s+", " ", " ".join(topics[key] for key in sorted(topics)))
    prose = re.compile("[A-Z][A-Za-z ,;'\N{RIGHT SINGLE QUOTATION MARK}()-]+\\.")
    candidates = set(re.split(r"(?<=[.!?]) ", text))
    found = sorted(s for s in candidates if 8 <= len(s.split()) <= 60 and prose.fullmatch(s))
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))]
