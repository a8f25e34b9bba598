"""Turn phonemes into a WAV file with a piper voice. It needs the `onnx` extra, and no torch.

python examples/piper_voice.py en_US-ljspeech-medium.onnx "$(espeak-ng -q --ipa Hello)" hello.wav

The voices are in `rhasspy/piper-voices` on the Hugging Face hub, each with a `.onnx.json` beside
it. The phonemes are in the International Phonetic Alphabet.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np

import itc_mlir as itc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("voice")
parser.add_argument("phonemes")
parser.add_argument("output")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

settings = json.loads(Path(f"{options.voice}.json").read_bytes())
table, inference = settings["phoneme_id_map"], settings["inference"]
if unknown := {*options.phonemes} - table.keys():
    parser.error(f"the voice has no phoneme {min(unknown)!r}")
ids = [number for sound in f"^{options.phonemes}" for number in table[sound] + table["_"]] + table[
    "$"
]

voice = itc.compile(itc.import_onnx(options.voice, seed="seed"))
scales = np.float32([inference[name] for name in ("noise_scale", "length_scale", "noise_w")])
sound = voice(np.int64([ids]), np.int64([len(ids)]), scales, seed=options.seed)

with wave.open(options.output, "wb") as file:
    file.setparams((1, 2, settings["audio"]["sample_rate"], 0, "NONE", ""))
    file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())
