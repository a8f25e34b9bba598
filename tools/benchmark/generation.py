"""Race `itc.accelerate` against CTranslate2 in int8, and against eager PyTorch on embeddings.

python -m tools.benchmark.generation
"""

import argparse
import time
import warnings
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import itc_mlir as itc
from itc_mlir.support.cache import cache_folder
from itc_mlir.support.metrics import mean_cosine
from itc_mlir.support.timing import PAUSE_SECONDS
from tools.samples import sentences
from tools.speech import RATE, spoken

_THREADS, _NEW, _ROUNDS, _PRESET = 2, 32, 3, "w8a8-dynamic"
_EXACTLY = {"min_new_tokens": _NEW, "max_new_tokens": _NEW, "do_sample": False}
_QUESTIONS = [
    "What does a compiler do?",
    "Name three rivers in Europe.",
    "Why is the sky blue?",
    "Explain how to boil an egg.",
    "Who wrote Romeo and Juliet, and when?",
    "Give me a tip for sleeping well.",
    "What is the capital of Japan?",
    "Describe a cat to someone who has never seen one.",
]
Call = Callable[[], list[str]]


def _converted(repository: str) -> str:
    import ctranslate2.converters

    folder = Path(cache_folder(), "benchmark", f"ct2-{repository.replace('/', '-')}")
    if not (folder / "model.bin").exists():
        converter = ctranslate2.converters.TransformersConverter(repository)
        converter.convert(str(folder), quantization="int8", force=True)
    return str(folder)


def _peer(kind: str, repository: str) -> Any:
    import ctranslate2

    holder = ctranslate2.models if kind == "Whisper" else ctranslate2
    return getattr(holder, kind)(
        _converted(repository), compute_type="int8", intra_threads=_THREADS
    )


def _loaded(kind: Any, repository: str) -> tuple[Any, Any]:
    model = kind.from_pretrained(repository, dtype=torch.float32)
    return model, itc.accelerate(model, quantize=_PRESET, threads=_THREADS)


def whisper(repository: str = "openai/whisper-tiny") -> dict[str, Call]:
    import ctranslate2

    processor, peer = (
        transformers.AutoProcessor.from_pretrained(repository),
        _peer("Whisper", repository),
    )
    model, fast = _loaded(transformers.AutoModelForSpeechSeq2Seq, repository)
    features = processor(spoken(), sampling_rate=RATE, return_tensors="pt").input_features
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    decode = partial(processor.batch_decode, skip_special_tokens=True)

    def ours(one: Any) -> list[str]:
        return decode(one.generate(features, language="en", max_new_tokens=_NEW))

    def theirs() -> list[str]:
        view = ctranslate2.StorageView.from_array(features.numpy())
        # It generates at most half of `max_length`.
        (result,) = peer.generate(view, [start], beam_size=1, max_length=2 * _NEW)
        return decode([result.sequences_ids[0][:_NEW]])

    return {"eager": partial(ours, model), "CTranslate2": theirs, "ITC": partial(ours, fast)}


def t5(repository: str = "google-t5/t5-small") -> dict[str, Call]:
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(repository),
        _peer("Translator", repository),
    )
    model, fast = _loaded(transformers.AutoModelForSeq2SeqLM, repository)
    long = [text for text in sentences() if 25 <= len(text.split()) <= 30 and text.isascii()][:8]
    texts = [f"translate English to German: {text}" for text in long]
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True)

    def ours(one: Any) -> list[str]:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return decode(one.generate(**inputs, num_beams=4, **_EXACTLY))

    def theirs() -> list[str]:
        words = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        lengths = {"min_decoding_length": _NEW, "max_decoding_length": _NEW}
        results = peer.translate_batch(words, beam_size=4, **lengths)
        return decode([tokenizer.convert_tokens_to_ids(one.hypotheses[0]) for one in results])

    return {"eager": partial(ours, model), "CTranslate2": theirs, "ITC": partial(ours, fast)}


def smollm(repository: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> dict[str, Call]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="left")
    model, fast = _loaded(transformers.AutoModelForCausalLM, repository)
    peer, decode = (
        _peer("Generator", repository),
        partial(tokenizer.batch_decode, skip_special_tokens=True),
    )
    texts = [f"Question: {question}\nAnswer:" for question in _QUESTIONS]

    def ours(one: Any, count: int = len(texts)) -> list[str]:
        inputs = tokenizer(texts[:count], padding=True, return_tensors="pt")
        return decode(one.generate(**inputs, **_EXACTLY)[:, -_NEW:])

    def theirs() -> list[str]:
        words = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        results = peer.generate_batch(
            words, min_length=_NEW, max_length=_NEW, include_prompt_in_result=False
        )
        return decode([one.sequences_ids[0] for one in results])

    calls = {"eager": partial(ours, model), "CTranslate2": theirs, "ITC": partial(ours, fast)}
    return calls | {"ITC, one prompt": partial(ours, fast, 1)}


def _race(calls: Mapping[str, Call]) -> None:
    """Agreement is the share of eager fp32's words that come in the same order."""
    texts = {name: call() for name, call in calls.items()}
    expected = texts["eager"]
    for name, seconds in _median_seconds(calls).items():
        pairs = zip(expected, texts[name], strict=False)
        agreement = np.mean([SequenceMatcher(None, a.split(), b.split()).ratio() for a, b in pairs])
        print(f"  {name:16} {1e3 * seconds:8.0f} ms   agreement {agreement:.3f}")


def _embeddings(repository: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(repository, device="cpu"), sentences()[:1000]
    presets = {
        "ITC fp32": (None, None),
        _PRESET: (_PRESET, None),
        "w8a8": ("w8a8", sentences()[-64:]),
    }
    models = {"eager": model} | {
        name: itc.accelerate(model, *how, _THREADS) for name, how in presets.items()
    }
    vectors = {name: one.encode(texts) for name, one in models.items()}
    calls = {name: partial(one.encode, texts) for name, one in models.items()}
    for name, seconds in _median_seconds(calls).items():
        cosine = mean_cosine(vectors["eager"], vectors[name])
        print(f"  {name:16} {1e3 * seconds:8.0f} ms   cosine {cosine:.4f}")


def _median_seconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The engines take turns. These calls are too long to repeat many times."""
    rounds = {name: list[float]() for name in calls}
    for name in [*calls] * _ROUNDS:
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        calls[name]()
        rounds[name].append(time.perf_counter() - start)
    return {name: float(np.median(seconds)) for name, seconds in rounds.items()}


def main() -> None:
    races = {"whisper": whisper, "t5": t5, "smollm": smollm}
    parser = argparse.ArgumentParser("python -m tools.benchmark.generation", description=__doc__)
    parser.add_argument("-w", dest="names", nargs="+", default=[*races, "embeddings"])
    warnings.simplefilter("error", itc.FallbackWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(_THREADS)
    for name in parser.parse_args().names:
        print(name)
        if name in races:
            _race(races[name]())
        else:
            _embeddings()


if __name__ == "__main__":
    main()
