"""Measure a language model's speed and perplexity by preset. Run it on an idle machine."""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
_REPEATS, _CROWD = 5, 8
_LLAMA_CPP = "llama-batched-bench"
_QUOTING = "Repeat this text word for word:\n\n{}"
_OPEN_QUESTIONS = "Tell me a story about a fox.", "Why is the sky blue?", "How do compilers work?"
_GREEDY_TO_THE_END: dict[str, Any] = {"do_sample": False, "stop_tokens": []}
_NO_DRAFTS: dict[str, Any] = {"prompt_lookup_num_tokens": 0}
_COLUMNS = {
    "tokens/s": ".0f",
    "8 at once": ".0f",
    "drafts, quoting": ".2f",
    "drafts, other": ".2f",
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
    stream = llm.stream(prompt, count + 1, **_GREEDY_TO_THE_END, **_NO_DRAFTS)
    next(stream)
    return count / _seconds(lambda: list(stream))


def _crowd_rate(llm: LanguageModel, rows: torch.Tensor) -> float:
    options = _GREEDY_TO_THE_END | _NO_DRAFTS
    streams = [llm.stream(row[:_SHORT_PROMPT], _NEW_TOKENS + 1, **options) for row in rows[:_CROWD]]
    for stream in streams:
        next(stream)
    with ThreadPoolExecutor(_CROWD) as pool:
        return _CROWD * _NEW_TOKENS / _seconds(lambda: list(pool.map(list, streams)))


def _gain_of_drafts(llm: LanguageModel, tokenizer: Any, questions: Iterable[str]) -> float:
    """Each answer is timed from its second token to its own end, in turns with and without."""
    seconds = [0.0, 0.0]
    for question in [*questions] * 2:
        turn = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        for number, options in enumerate([_NO_DRAFTS, {}]):
            next(stream := llm.stream(ids, _NEW_TOKENS, do_sample=False, **options))
            seconds[number] += _seconds(partial(list, stream))
    return seconds[0] / seconds[1]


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
    """The rows are reversed, so that none finds itself in the cache."""
    times = [_seconds(partial(process, row)) for row in rows[:_REPEATS].flip(1)]
    return statistics.median(times) * 1e3


def _weight_bytes(llm: LanguageModel, model: Any) -> int:
    """Of an embedding, a token reads only one row."""
    tables = [part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    constants = llm.programs["token"].program.constants
    return sum(constant.nbytes for constant in constants) - sum(table.nbytes for table in tables)


def _growth_mb(llm: LanguageModel, prompt: torch.Tensor) -> float:
    """How much the process grows over 2,000 tokens, which is the cache's own pages."""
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
    figures["8 at once"] = statistics.median(_crowd_rate(llm, rows) for _ in range(3))
    if (tokenizer := hub_tokenizer(options.model)).chat_template:
        quotes = [_QUOTING.format(tokenizer.decode(row[:100])) for row in rows[:3]]
        figures["drafts, quoting"] = _gain_of_drafts(llm, tokenizer, quotes)
        figures["drafts, other"] = _gain_of_drafts(llm, tokenizer, _OPEN_QUESTIONS)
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
    def run(prompt: int, new: int, sequences: int) -> Figures:
        settings = {"-m": gguf, "-t": threads, "-c": 4096, "--output-format": "jsonl"}
        settings |= {"-npp": prompt, "-ntg": new, "-npl": ",".join([str(sequences)] * _REPEATS)}
        command = [_LLAMA_CPP, *(str(word) for pair in settings.items() for word in pair)]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        rounds = [json.loads(line) for line in lines if line.startswith(b"{")]
        return {key: statistics.median(one[key] for one in rounds) for key in ("speed_tg", "t_pp")}

    return {
        "tokens/s": run(_SHORT_PROMPT, _NEW_TOKENS, 1)["speed_tg"],
        "8 at once": run(_SHORT_PROMPT, _NEW_TOKENS, _CROWD)["speed_tg"],
        "prompt ms": run(_ROW, 1, 1)["t_pp"] * 1e3,
    }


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
    add("--gguf", nargs="+", default=[], metavar="FILE", help="the same model, for llama.cpp")
    return parser.parse_args()


def main() -> None:
    options, console = _options(), Console(width=180)
    torch.set_num_threads(options.threads)
    model, tokenizer = hub_model(options.model), hub_tokenizer(options.model)
    ids = tokenizer(" ".join(sentences())).input_ids
    text = torch.tensor(ids[: 2 * _ROWS * _ROW]).view(2, _ROWS, _ROW)
    results = {"eager fp32": measure_eager(model, text[1])}
    for preset in options.presets:
        results[f"ITC {preset}"] = measure_itc(model, preset, text, options)
    if options.gguf and shutil.which(_LLAMA_CPP):
        results |= {f"llama.cpp {x}": measure_llama_cpp(x, options.threads) for x in options.gguf}
    else:
        console.print(f"llama.cpp was not run: it needs {_LLAMA_CPP} on PATH, and --gguf")
    console.print(_table(results))


if __name__ == "__main__":
    main()
