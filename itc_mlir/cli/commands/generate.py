"""Compile a language model, and stream its answers to prompts or in a chat."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import itc_mlir as itc
from itc_mlir.cli.answers import PrintedAnswer
from itc_mlir.cli.language_models import Checkpoint, add_language_model_arguments
from itc_mlir.support.errors import InputError, UnsupportedError

_Respond = Callable[[str], PrintedAnswer]
_Settings = dict[str, Any]

_DEFAULT_NEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model_arguments(parser)
    add = parser.add_argument
    add("--prompt", action="append", help="repeat it for more turns; without it, chat on stdin")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--stop", action="append", default=[], metavar="TEXT", help="end an answer at this text")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help=f"in each answer; by default the checkpoint's limit, or {_DEFAULT_NEW_TOKENS}",
    )
    add("--max-length", type=int, default=2048, metavar="N", help="the cache's tokens (2048)")
    add("--temperature", type=float, help="sample at it; 0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--seed", type=int, help="makes sampling repeatable")
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override one of the checkpoint's generation settings, such as repetition_penalty=1.2",
    )
    add(
        "--save", metavar="FILE", help="also write the pipeline, with its tokenizer, as a .itc file"
    )


def run(options: argparse.Namespace) -> None:
    if not all(options.prompt or []) or not all(options.stop):
        raise InputError(f"the {'stop text' if '' in options.stop else 'prompt'} is empty")
    given = _given_settings(options)
    checkpoint = Checkpoint.load(options)
    respond = (_translator if checkpoint.has_encoder else _partner)(checkpoint, options, given)
    for prompt in options.prompt or _typed_lines():
        with warnings.catch_warnings(record=True, action="always") as notices:
            respond(prompt).finish()
        for notice in notices:
            print(f"itc: {notice.message}", file=sys.stderr)


def _given_settings(options: argparse.Namespace) -> _Settings:
    """Those of the flags and of `--set`, checked before the wait for the model."""
    from itc_mlir.runtime.llm.settings import REFUSED, settings_for

    flags = "max_new_tokens", "temperature", "top_k", "top_p", "seed"
    given = {name: value for name in flags if (value := getattr(options, name)) is not None}
    given |= dict(map(_assignment, options.set))
    # Whether these are allowed depends on the model.
    later = {*REFUSED, "stop_tokens", *(name for name, value in given.items() if value is None)}
    settings_for({}, {name: value for name, value in given.items() if name not in later})
    return given


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    # Errors spell their hints as Python does.
    value = {"None": "null", "True": "true", "False": "false"}.get(value, value)
    try:
        return name, json.loads(value)
    except ValueError as error:
        raise InputError(f"--set takes NAME=VALUE, with the value in JSON, not {text!r}") from error


def _for_answers(
    checkpoint: Mapping[str, Any], options: argparse.Namespace, given: _Settings
) -> _Settings:
    merged = {**checkpoint, **given}
    settings = given | {"stop_strings": options.stop or merged.get("stop_strings")}
    if merged.get("max_new_tokens") is None and merged.get("max_length") is None:
        settings["max_new_tokens"] = _DEFAULT_NEW_TOKENS
    return settings


def _typed_lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _partner(checkpoint: Checkpoint, options: argparse.Namespace, given: _Settings) -> _Respond:
    """Each prompt is the next turn of one conversation."""
    llm = checkpoint.compile(options, options.max_length)
    turns = [{"role": "system", "content": options.system}] if options.system else []
    if options.save:
        llm.save(options.save)
    settings = _for_answers(llm.settings, options, given)

    def respond(prompt: str) -> PrintedAnswer:
        turns.append({"role": "user", "content": prompt})
        if options.raw or not llm.has_template:
            ids = llm.text_ids("".join(turn["content"] for turn in turns))
        else:
            ids = llm.chat_ids(turns)
        answer = PrintedAnswer(len(ids))
        for piece in llm.answer(ids, **settings):
            if piece.token is not None:
                answer.count_token()
            answer.show(piece.text)
        turns.append({"role": "assistant", "content": answer.text})
        return answer

    return respond


def _translator(checkpoint: Checkpoint, options: argparse.Namespace, given: _Settings) -> _Respond:
    """An encoder-decoder model answers each prompt by itself."""
    import torch

    from itc_mlir.pytorch.pipelines.tokenizing import plain_tokenizer
    from itc_mlir.runtime.llm.settings import wants_sampling
    from itc_mlir.runtime.pipelines.answers import AnswerText

    if options.save or options.target or checkpoint.model.main_input_name != "input_ids":
        raise UnsupportedError(
            "an encoder-decoder model must take text, and cannot be saved or given a target"
        )
    model = itc.accelerate(checkpoint.model, options.quantize, threads=options.threads)
    config = checkpoint.model.generation_config.to_dict()
    settings, tokenizer = (
        _for_answers(config, options, given),
        plain_tokenizer(checkpoint.tokenizer),
    )
    stops, settings["stop_strings"] = settings["stop_strings"], None
    settings["do_sample"] = wants_sampling(config, given)
    settings["return_dict_in_generate"] = False
    if (seed := settings.pop("seed", None)) is not None:
        torch.manual_seed(seed)
    has_beams = (config | settings).get("num_beams") not in (None, 1)

    def respond(prompt: str) -> PrintedAnswer:
        ids = checkpoint.tokenizer((options.system or "") + prompt).input_ids
        answer, text, beam_times = (
            PrintedAnswer(len(ids)),
            AnswerText(tokenizer, stops),
            list[float](),
        )

        def ends_with(token: int, made_at: float | None = None) -> bool:
            answer.count_token(made_at)
            answer.show(text.add(token))
            return text.is_stopped

        def is_over(so_far: torch.Tensor, *_: Any, **__: Any) -> bool:
            if not has_beams:
                return ends_with(int(so_far[0, -1]))
            beam_times.append(time.perf_counter())  # Which beam wins is known only at the end.
            return False

        try:
            best = model.generate(torch.tensor([ids]), stopping_criteria=[is_over], **settings)[0]
        except (TypeError, ValueError) as error:
            raise InputError(f"transformers refuses to generate: {error}") from error
        for token, made_at in zip(best[1:].tolist(), beam_times, strict=False):
            if ends_with(token, made_at):
                break
        answer.show(text.finish())
        return answer

    return respond
