"""Trained models, each with an example to compile on, and other real inputs to judge it by."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
import transformers as hf
from scipy.io import wavfile
from torch import Tensor, nn

from tools.samples import crops, sentences
from tools.workloads import WORKLOADS

Inputs = tuple[Tensor, ...]
Answers = Callable[[list[Inputs], list[Tensor], list[Tensor]], tuple[str, float]]
"""From the inputs, the float results and the others, a measure of the task and its name."""

_SPEECH = Path("/usr/share/pocketsphinx/test/data")
"""Debian's `pocketsphinx-testdata`, with recordings from LibriVox."""
_BATCH, _TOKENS, _SAMPLES = 4, 48, 48_000


class _Part(nn.Module):
    """One result of a model, for inputs that come by position."""

    def __init__(self, net: nn.Module, names: str, result: str, **options: bool) -> None:
        super().__init__()
        self.net, self.names, self.result, self.options = net, names.split(), result, options

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.names, inputs, strict=True))
        return getattr(self.net(**named, **self.options), self.result)


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], Inputs]
    """The batch with that number. Number 0 is the example."""
    answers: Answers
    mask: int | None = None
    """The input that tells which rows of the result count."""

    def model(self) -> nn.Module:
        return self.build().float().eval().requires_grad_(False)

    def counted(self, inputs: Inputs, result: Tensor) -> Tensor:
        return result.flatten(0, -2) if self.mask is None else result[inputs[self.mask].bool()]


def licence_sentences() -> list[str]:
    """A second kind of text, from Debian's `base-files`."""
    files = (
        Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL-1.3")
    )
    text = re.sub(r"\s+", " ", " ".join(file.read_text() for file in files))
    return [one for one in re.split(r"(?<=\.) ", text) if 8 <= len(one.split()) <= 80]


def _texts(repository: str, number: int, prefix: str = "") -> Inputs:
    """Batches of odd numbers come from the licences, and the rest from Python's documentation."""
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pool = licence_sentences() if number % 2 else sentences()
    texts = [prefix + text for text in pool[number * _BATCH :][:_BATCH]]
    batch = tokenizer(
        texts, padding="max_length", truncation=True, max_length=_TOKENS, return_tensors="pt"
    )
    return batch["input_ids"], batch["attention_mask"]


def _speech(number: int) -> Tensor:
    """Three seconds."""
    files = sorted(_SPEECH.glob("librivox/*.wav" if number else "cards/*.wav"))
    whole = torch.cat([torch.tensor(wavfile.read(file)[1]) for file in files]) / 32768
    return whole.roll(-number * _SAMPLES)[:_SAMPLES]


def _top_1(inputs: list[Inputs], expected: list[Tensor], got: list[Tensor]) -> tuple[str, float]:
    same = torch.cat(expected).argmax(-1) == torch.cat(got).argmax(-1)
    return "top-1 agreement", same.float().mean().item()


def _cosine(inputs: list[Inputs], expected: list[Tensor], got: list[Tensor]) -> tuple[str, float]:
    """Of each sample's mean row."""
    counts = [
        count
        for batch, rows in zip(inputs, expected, strict=True)
        for count in (batch[1].sum(1).tolist() if len(batch) > 1 else [len(rows)])
    ]
    means = (
        torch.stack([x.mean(0) for x in torch.cat(side).split(counts)]) for side in (expected, got)
    )
    return "cosine", torch.cosine_similarity(*means).mean().item()


def _perplexity(
    inputs: list[Inputs], expected: list[Tensor], got: list[Tensor]
) -> tuple[str, float]:
    ids = torch.cat([ids[mask.bool()] for ids, mask in inputs])
    follows = torch.cat([(mask.cumsum(1) > 1)[mask.bool()] for _, mask in inputs])[1:]
    losses = [
        nn.functional.cross_entropy(torch.cat(x)[:-1][follows], ids[1:][follows])
        for x in (got, expected)
    ]
    return "perplexity ratio", (losses[0] - losses[1]).exp().item()


def _word_errors(
    inputs: list[Inputs], expected: list[Tensor], got: list[Tensor]
) -> tuple[str, float]:
    """In wav2vec2's vocabulary, 0 is the blank, and 4 parts the words."""

    def words(logits: list[Tensor]) -> list[tuple[int, ...]]:
        letters = [letter for letter, _ in groupby(torch.cat(logits).argmax(-1).tolist()) if letter]
        return [(*word,) for is_gap, word in groupby(letters, lambda x: x == 4) if not is_gap]

    wanted = words(expected)
    row = [*range(len(wanted) + 1)]
    for word in words(got):
        above, row = row, [row[0] + 1]
        for n, other in enumerate(wanted):
            row.append(min(above[n] + (word != other), above[n + 1] + 1, row[n] + 1))
    return "word errors", row[-1] / len(wanted)


def _text(kind: str, repository: str, answers: Answers, **options: bool) -> Task:
    def build() -> nn.Module:
        result = "last_hidden_state" if kind == "AutoModel" else "logits"
        net = getattr(hf, kind).from_pretrained(repository)
        return _Part(net, "input_ids attention_mask", result, **options)

    return Task(build, lambda number: _texts(repository, number), answers, mask=1)


def _seq2seq(repository: str) -> Task:
    """The decoder is given its source to repeat."""

    def build() -> nn.Module:
        net = hf.AutoModelForSeq2SeqLM.from_pretrained(repository)
        return _Part(
            net,
            "input_ids attention_mask decoder_input_ids decoder_attention_mask",
            "logits",
            use_cache=False,
        )

    def inputs(number: int) -> Inputs:
        ids, mask = _texts(repository, number)
        return *_texts(repository, number, "summarize: "), nn.functional.pad(ids, (1, -1)), mask

    return Task(build, inputs, _top_1, mask=3)


def _images(build: Callable[[], nn.Module], answers: Answers, batch: int) -> Task:
    return Task(build, lambda number: (crops(8, number).roll(number * batch, 0)[:batch],), answers)


def _wav2vec2(repository: str) -> Task:
    def inputs(number: int) -> Inputs:
        return (nn.functional.layer_norm(_speech(number), [_SAMPLES])[None],)

    return Task(
        lambda: _Part(hf.AutoModelForCTC.from_pretrained(repository), "input_values", "logits"),
        inputs,
        _word_errors,
    )


def _whisper(repository: str) -> Task:
    """The decoder is given the float model's own transcript."""
    load = hf.AutoModelForSpeechSeq2Seq.from_pretrained

    def inputs(number: int) -> Inputs:
        audio = torch.cat([_speech(number), _speech(number and number + 1)]).numpy()
        features = hf.AutoFeatureExtractor.from_pretrained(repository)(
            audio, sampling_rate=16_000, return_tensors="pt"
        )["input_features"]
        ids = (
            load(repository)
            .generate(features, language="en", max_new_tokens=20, return_dict_in_generate=True)
            .sequences
        )
        return features, *(
            nn.functional.pad(x, (0, 24 - x.shape[1])) for x in (ids, torch.ones_like(ids))
        )

    names = "input_features decoder_input_ids decoder_attention_mask"
    return Task(
        lambda: _Part(load(repository), names, "logits", use_cache=False), inputs, _top_1, mask=2
    )


def _dinov2() -> nn.Module:
    return _Part(
        hf.AutoModel.from_pretrained("facebook/dinov2-small"), "pixel_values", "last_hidden_state"
    )


TASKS = {
    "minilm": _text("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", _cosine),
    "mpnet": _text("AutoModel", "sentence-transformers/all-mpnet-base-v2", _cosine),
    "e5-small": _text("AutoModel", "intfloat/e5-small-v2", _cosine),
    "distilbert": _text("AutoModelForMaskedLM", "distilbert/distilbert-base-uncased", _top_1),
    "roberta": _text("AutoModelForMaskedLM", "FacebookAI/roberta-base", _top_1),
    "gpt2": _text("AutoModelForCausalLM", "openai-community/gpt2", _perplexity, use_cache=False),
    "smollm2": _text(
        "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M", _perplexity, use_cache=False
    ),
    "t5-small": _seq2seq("google-t5/t5-small"),
    "vit": _images(WORKLOADS["vit-b16"].build, _top_1, batch=2),
    "dinov2": _images(_dinov2, _cosine, batch=1),
    "resnet18": _images(WORKLOADS["resnet18"].build, _top_1, batch=4),
    "resnet50": _images(WORKLOADS["resnet50"].build, _top_1, batch=4),
    "wav2vec2": _wav2vec2("facebook/wav2vec2-base-960h"),
    "whisper-tiny": _whisper("openai/whisper-tiny"),
}
