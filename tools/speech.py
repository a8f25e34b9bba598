"""Spoken English for benchmarks and tests, from Debian's `espeak-ng`."""

import subprocess
import tempfile

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

RATE = 16_000
TEXT = (
    "The weather today is bright and clear, with a light wind from the west. "
    "In the afternoon, clouds will move in from the sea, and there may be some rain at night. "
    "Tomorrow will be colder, so remember to take a warm coat when you leave the house."
)


def spoken(text: str = TEXT) -> np.ndarray:
    """Samples at `RATE`. The default text takes about 15 seconds."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s", "165", "-w", file.name, text], check=True)
        rate, samples = wavfile.read(file.name)
    return resample_poly(samples / 32768, RATE, rate).astype(np.float32)
