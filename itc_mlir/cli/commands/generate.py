"""Compile a language model, and stream its answer to a prompt."""

import argparse
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

from itc_mlir.cli.language_models import Checkpoint, add_language_model_arguments
from itc_mlir.errors import InputError
from itc_mlir.progress import progress_in_pipes

_SAMPLING = ("temperature", "top_k", "top_p", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model_arguments(parser)
    add = parser.add_argument
    add("--prompt", required=True, action="append", help="repeat it for a conversation's turns")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="in each answer (256)")
    add("--max-length", type=int, default=2048, metavar="N", help="the cache's tokens (2048)")
    add("--temperature", type=float, help="sample, instead of taking the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--seed", type=int, help="makes sampling repeatable")


def run(options: argparse.Namespace) -> None:
    if not all(options.prompt):
        raise InputError("the prompt is empty")
    sampling = {name: getattr(options, name) for name in _SAMPLING}
    with progress_in_pipes():
        checkpoint = Checkpoint.load(options.model)
        from itc_mlir.llm.model import chooser

        chooser(**sampling)  # Refuses bad settings before the long compilation.
        llm, turns = checkpoint.compile(options, options.max_length), list[dict[str, str]]()
    for prompt in options.prompt:
        turns.append({"role": "user", "content": prompt})
        ids = _ids_of(checkpoint, turns, options.raw)
        with warnings.catch_warnings(record=True, action="always") as notices:
            stream = llm.stream(ids, options.max_new_tokens, **sampling)
            turns.append({"role": "assistant", "content": _show(checkpoint.tokenizer, ids, stream)})
        for notice in notices:
            print(f"itc: {notice.message}", file=sys.stderr)


def _ids_of(checkpoint: Checkpoint, turns: list[dict[str, str]], raw: bool) -> list[int]:
    if raw or not checkpoint.tokenizer.chat_template:
        return checkpoint.ids_of("".join(turn["content"] for turn in turns))
    return checkpoint.tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=False
    )


def _show(tokenizer: Any, prompt: list[int], stream: Iterator[int]) -> str:
    """Print the answer as it comes and then its speed, and give its text."""
    import numpy as np
    from transformers import TextStreamer

    streamer, answer = TextStreamer(tokenizer, skip_special_tokens=True), list[int]()
    times = [time.perf_counter()]
    for token in stream:
        times.append(time.perf_counter())
        answer.append(token)
        streamer.put(np.array([token]))
    streamer.end()
    if answer:
        report = f"itc: {len(prompt)} prompt tokens in {(times[1] - times[0]) * 1e3:.0f} ms"
        report += f"; {len(answer)} new"
        if len(answer) > 1:
            report += f" at {(len(answer) - 1) / (times[-1] - times[1]):.1f} tokens/s"
        print(report, file=sys.stderr)
    return tokenizer.decode(answer, skip_special_tokens=True)
