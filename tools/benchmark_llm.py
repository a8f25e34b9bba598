"""Measure a language model's speed and perplexity by preset. Run it on an idle machine."""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from rich.console import Console
from rich.table import Table

import itc_mlir as itc
from itc_mlir.analysis.profiling.peaks import measure_peaks
from itc_mlir.importers.torch.loading import hub_model, hub_tokenizer
from itc_mlir.runtime.llm.generation import LanguageModel
from itc_mlir.support.targets import host_target
from itc_mlir.transforms.quantization.recipe import PRESETS
from tools.samples import sentences

_ROW, _ROWS = 256, 8
_SHORT_PROMPT, _NEW_TOKENS = 32, 128
_LONG_PROMPT, _LATE_TOKENS = 1968, 64
_REPEATS = 5
_GREEDY_TO_THE_END: dict[str, Any] = {"do_sample": False, "stop_tokens": []}
_COLUMNS = {
    "tokens/s": ".0f",
    "at 2,000": ".0%",
    "MB/token": ".0f",
    "GB/s limit": ".1f",
    "of limit": ".0%",
    "prompt ms": ".0f",
    "perplexity": ".3f",
    "over fp32": ".3f",
    "compile s": ".0f",
    "growth MB": ".1f",
}

Figures = dict[str, float]


def _read_bandwidth(threads: int) -> float:
    """Measured anew beside each decoding, since it drifts on a shared machine."""
    measure_peaks.cache_clear()
    return measure_peaks(host_target(), threads).bytes


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _decoding_rate(llm: LanguageModel, prompt: torch.Tensor, count: int = _NEW_TOKENS) -> float:
    stream = llm.stream(prompt, count + 1, **_GREEDY_TO_THE_END)
    next(stream)
    return count / _seconds(lambda: list(stream))


def _share_at_length(llm: LanguageModel, rows: torch.Tensor) -> Figures:
    """The speed with about 2,000 tokens in the cache, over the speed with about 32."""
    if llm.max_length <= _LONG_PROMPT + _LATE_TOKENS:
        return {}
    shares = [
        _decoding_rate(llm, rows.flatten()[:_LONG_PROMPT], _LATE_TOKENS)
        / _decoding_rate(llm, row[:1], _LATE_TOKENS)
        for row in rows[:_REPEATS]
    ]
    return {"at 2,000": statistics.median(shares)}


def _prompt_ms(process: Callable[[torch.Tensor], object], rows: torch.Tensor) -> float:
    """Each row starts differently, so none finds itself in the cache."""
    times = [_seconds(lambda row=row: process(row)) for row in rows[:_REPEATS]]
    return statistics.median(times) * 1e3


def _weight_bytes(llm: LanguageModel, model: Any) -> int:
    """Of an embedding, a token reads only one row."""
    tables = [part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    constants = llm._programs["token"].program.constants
    return sum(constant.nbytes for constant in constants) - sum(table.nbytes for table in tables)


def _growth_mb(llm: LanguageModel, prompt: torch.Tensor) -> float:
    """How much the process grows over 2,000 tokens, the cache's own pages included."""
    process = psutil.Process()
    before = process.memory_info().rss
    llm.generate(
        prompt[:_SHORT_PROMPT], min(2000, llm.max_length - _SHORT_PROMPT), **_GREEDY_TO_THE_END
    )
    return (process.memory_info().rss - before) / 1e6


def measure_itc(
    model: Any, preset: str, text: torch.Tensor, options: argparse.Namespace
) -> Figures:
    (calibration, rows), start = text, time.perf_counter()
    uncalibrated = preset == "fp32" or (preset.endswith("-dynamic") and not options.calibrate_all)
    llm = itc.compile_llm(
        model,
        None if preset == "fp32" else preset,
        threads=options.threads,
        calibration=None if uncalibrated else calibration,
    )
    figures = {"compile s": time.perf_counter() - start, "growth MB": _growth_mb(llm, rows[0])}
    size = _weight_bytes(llm, model)
    rounds = [
        (_decoding_rate(llm, row[:_SHORT_PROMPT]), _read_bandwidth(options.threads))
        for row in rows[:_REPEATS]
    ]
    figures |= _share_at_length(llm, rows)
    rate, limit = np.median(rounds, 0).tolist()
    return figures | {
        "tokens/s": rate,
        "MB/token": size / 1e6,
        "GB/s limit": limit / 1e9,
        "of limit": rate * size / limit,
        "prompt ms": _prompt_ms(llm.logits, rows),
        "perplexity": llm.perplexity(rows.flatten(), _ROW),
    }


@torch.no_grad()
def measure_eager(model: Any, rows: torch.Tensor) -> Figures:
    def seconds_for(count: int) -> float:
        limits = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return _seconds(lambda: model.generate(rows[:1, :_SHORT_PROMPT], **limits))

    losses = [model(row[None], labels=row[None]).loss.item() for row in rows]
    return {
        "tokens/s": _NEW_TOKENS / (seconds_for(_NEW_TOKENS + 1) - seconds_for(1)),
        "prompt ms": _prompt_ms(lambda row: model(row[None], logits_to_keep=1), rows),
        "perplexity": float(np.exp(np.mean(losses))),
    }


def measure_llama_cpp(gguf: str, threads: int) -> Figures:
    settings = {"-m": gguf, "-t": threads, "-p": _ROW, "-n": _NEW_TOKENS, "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in settings.items() for word in pair)]
    prompt, tokens = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {"tokens/s": tokens["avg_ts"], "prompt ms": _ROW / prompt["avg_ts"] * 1e3}


def _table(results: dict[str, Figures]) -> Table:
    table = Table("", *_COLUMNS)
    for name, figures in results.items():
        if "perplexity" in figures:
            figures["over fp32"] = figures["perplexity"] / results["eager fp32"]["perplexity"]
        cells = (
            format(figures[key], spec) if key in figures else "" for key, spec in _COLUMNS.items()
        )
        table.add_row(name, *cells)
    return table


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark_llm", description=__doc__)
    add, defaults = parser.add_argument, ["w8a8-dynamic", "w4a8-dynamic"]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("-p", "--presets", nargs="+", choices=["fp32", *PRESETS], default=defaults)
    add("-t", "--threads", type=int, default=2)
    add("--calibrate-all", action="store_true", help="give the dynamic presets the data too")
    add("--gguf", nargs="+", default=[], metavar="FILE", help="the same model, for llama-bench")
    return parser.parse_args()


def main() -> None:
    options, console = _options(), Console(width=140)
    torch.set_num_threads(options.threads)
    model, tokenizer = hub_model(options.model), hub_tokenizer(options.model)
    ids = tokenizer(" ".join(sentences())).input_ids
    text = torch.tensor(ids[: 2 * _ROWS * _ROW]).view(2, _ROWS, _ROW)
    results = {"eager fp32": measure_eager(model, text[1])}
    for preset in options.presets:
        results[f"ITC {preset}"] = measure_itc(model, preset, text, options)
    if options.gguf and shutil.which("llama-bench"):
        results |= {f"llama.cpp {x}": measure_llama_cpp(x, options.threads) for x in options.gguf}
    else:
        console.print("llama.cpp was not run: it needs llama-bench on PATH, and --gguf")
    console.print(_table(results))


if __name__ == "__main__":
    main()
