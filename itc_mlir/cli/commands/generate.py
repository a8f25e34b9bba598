"""Compile a language model, and stream its answers to prompts or in a chat."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import itc_mlir as itc
from itc_mlir.cli.answers import Answer
from itc_mlir.cli.language_models import Checkpoint, add_language_model_arguments
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.progress import progress_in_pipes

if TYPE_CHECKING:
    from itc_mlir.runtime.llm.sampling import Sampling

_Respond = Callable[[str], Answer]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model_arguments(parser)
    add = parser.add_argument
    add("--prompt", action="append", help="repeat it for more turns; without it, chat on stdin")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--stop", action="append", default=[], metavar="TEXT", help="end an answer at this text")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="in each answer (256)")
    add("--max-length", type=int, default=2048, metavar="N", help="the cache's tokens (2048)")
    add("--temperature", type=float, help="sample, instead of taking the likeliest token")
    add(
        "--top-k",
        type=int,
        metavar="K",
        help="sample from the K likeliest tokens; off by default, where transformers takes 50",
    )
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--save", metavar="FILE", help="also write the compiled model as a .itc file")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.runtime.llm.sampling import Sampling

    if not all(options.prompt or []) or not all(options.stop):
        raise InputError(f"the {'stop text' if '' in options.stop else 'prompt'} is empty")
    sampling = Sampling(None, options.temperature, options.top_k, options.top_p, options.seed)
    with progress_in_pipes():
        checkpoint = Checkpoint.load(options)
        respond = (_translator if checkpoint.has_encoder else _partner)(
            checkpoint, options, sampling
        )
    for prompt in options.prompt or _typed_lines():
        with warnings.catch_warnings(record=True, action="always") as notices:
            respond(prompt).finish()
        for notice in notices:
            print(f"itc: {notice.message}", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _partner(checkpoint: Checkpoint, options: argparse.Namespace, sampling: "Sampling") -> _Respond:
    """Each prompt is the next turn of one conversation."""
    llm, tokenizer = checkpoint.compile(options, options.max_length), checkpoint.tokenizer
    turns = [{"role": "system", "content": options.system}] if options.system else []
    if options.save:
        llm.save(options.save)

    def respond(prompt: str) -> Answer:
        turns.append({"role": "user", "content": prompt})
        if options.raw or not tokenizer.chat_template:
            ids = checkpoint.ids_of("".join(turn["content"] for turn in turns))
        else:
            ids = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=False
            )
        answer = Answer(tokenizer, len(ids), options.stop)
        for token in llm.stream(ids, options.max_new_tokens, **asdict(sampling)):
            if answer.ends_with(token):
                break
        turns.append({"role": "assistant", "content": answer.text})
        return answer

    return respond


def _translator(
    checkpoint: Checkpoint, options: argparse.Namespace, sampling: "Sampling"
) -> _Respond:
    """An encoder-decoder model answers each prompt by itself."""
    import torch

    if options.save or options.target or checkpoint.model.main_input_name != "input_ids":
        raise UnsupportedError(
            "an encoder-decoder model must take text, and cannot be saved or given a target"
        )
    model = itc.accelerate(checkpoint.model, options.quantize, threads=options.threads)
    settings: dict[str, Any] = {"do_sample": sampling.is_on, "num_beams": 1}
    if sampling.is_on:
        settings |= {"temperature": sampling.temperature or 1.0, "top_k": sampling.top_k or 0}
        settings |= {"top_p": 1.0 if sampling.top_p is None else sampling.top_p}
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)

    def respond(prompt: str) -> Answer:
        ids = checkpoint.ids_of((options.system or "") + prompt)
        answer = Answer(checkpoint.tokenizer, len(ids), options.stop)
        model.generate(
            torch.tensor([ids]),
            max_new_tokens=options.max_new_tokens,
            stopping_criteria=[lambda so_far, *_, **__: answer.ends_with(int(so_far[0, -1]))],
            **settings,
        )
        return answer

    return respond
