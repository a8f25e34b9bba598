"""Transcribe a WAV file of any length, with timestamps, through transformers' own pipeline.

python -m examples.transcribe speech.wav
"""

import sys

import numpy as np
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import itc_mlir as itc

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rate, samples = wavfile.read(sys.argv[1])
    mono = samples.reshape(len(samples), -1).mean(1)
    audio = resample_poly(mono / np.abs(mono).max(), 16_000, rate).astype(np.float32)

    transcribe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    transcribe.model = itc.accelerate(transcribe.model, quantize="w8a8-dynamic")
    result = transcribe(audio, return_timestamps=True, generate_kwargs={"language": "en"})
    for chunk in result["chunks"]:
        print(f"{chunk['timestamp'][0]:6.1f} s {chunk['text']}")
