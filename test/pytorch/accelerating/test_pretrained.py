"""Real checkpoints, and the examples that use them."""

import subprocess
import sys

import numpy as np
import pytest
import transformers
from scipy.io import wavfile

import itc_mlir as itc
from itc_mlir.importers.torch.loading import hub_model
from tools.speech import RATE, TEXT, spoken

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::itc_mlir.FallbackWarning")]
TEXTS = ["translate English to German: The house is small.", "A compiler turns programs into", "Hi"]


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_text_models_give_the_tokens_of_transformers(name):
    fast = itc.accelerate(model := hub_model(name))
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for texts in (TEXTS[:1], TEXTS):
        for beams in (1, 4):
            call = {**tokenizer(texts, padding=True, return_tensors="pt"), "num_beams": beams}
            ours, theirs = (one.generate(**call, max_new_tokens=16) for one in (fast, model))
            assert ours.tolist() == theirs.tolist()


def test_whisper_gives_the_tokens_of_transformers():
    fast = itc.accelerate(model := hub_model("openai/whisper-tiny"))
    processor, speech = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny"), spoken()
    options = {"sampling_rate": RATE, "return_tensors": "pt", "return_attention_mask": True}
    long = processor(np.tile(speech, 3), truncation=False, padding="longest", **options)
    calls = [{**long, "return_timestamps": True}] + [
        {**processor(clips, **options), "num_beams": beams, "max_new_tokens": 16}
        for clips in ([speech], [speech, speech[3 * RATE : 7 * RATE]])
        for beams in (1, 4)
    ]
    for call in calls:
        ours, theirs = (one.generate(**call, language="en") for one in (fast, model))
        assert ours.tolist() == theirs.tolist()


def example(name, *arguments, typed=""):
    command = [sys.executable, "-m", f"examples.{name}", *arguments]
    run = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert run.returncode == 0 and "ITC leaves" not in run.stderr, run.stderr
    return run.stdout


def test_the_search_example():
    assert "yeast" in example("semantic_search", "Why does dough grow?")


def test_the_transcription_example(tmp_path):
    wavfile.write(tmp_path / "speech.wav", RATE, spoken())
    assert TEXT[:20] in example("transcribe", tmp_path / "speech.wav")


def test_the_chat_example():
    assert "Paris" in example("chat", typed="What is the capital of France?\n")
