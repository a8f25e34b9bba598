"""Full-size files, straight from where they were downloaded or written."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from support.onnx_models import reference, save

from tools.benchmark.downloaded import agreement, results_of, runners
from tools.onnx_files import FILES, PIPER

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", [name for name in FILES if name != "kokoro"])
def test_it_agrees_at_three_sizes(name, tmp_path):
    file = FILES[name]
    engines = runners(file.make(tmp_path / "model.onnx"), 2)
    for feed in file.feeds():
        assert agreement(*(results_of(run, feed, file.steps) for run in engines.values())) > 60


def test_kokoro_agrees_when_its_spectrum_is_given(tmp_path):
    """It takes the phase of bins that hold only rounding noise, which no two runtimes share."""
    model = onnx.load(FILES["kokoro"].make(tmp_path))
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    model.graph.output.append(onnx.helper.make_tensor_value_info(stft.output[0], 1, None))
    feeds, whole = FILES["kokoro"].feeds(), save(tmp_path, model)
    expected = [reference(whole, feed) for feed in feeds]
    model.graph.input.append(onnx.helper.make_tensor_value_info("given", 1, [1, "frames", 11, 2]))
    for node in model.graph.node:
        node.input[:] = ["given" if name == stft.output[0] else name for name in node.input]
    run = runners(save(tmp_path, model), 2)["itc"]
    for feed, (sound, spectrum) in zip(feeds, expected, strict=True):
        got = run(feed | {"given": spectrum})
        assert agreement([sound], got[:1]) > 60
        assert agreement([spectrum], got[1:]) > 40


def test_the_example_speaks_without_torch(tmp_path):
    hf_hub_download(PIPER[0], f"{PIPER[1]}.json")
    script = Path(__file__).parents[3] / "examples" / "piper_voice.py"
    code = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(script)!r})"
    arguments = [hf_hub_download(*PIPER), "həloʊ wɜld", tmp_path / "hello.wav"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    with wave.open(str(tmp_path / "hello.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert 0.4 < len(sound) / 22050 < 3
    assert sound.std() > 500
