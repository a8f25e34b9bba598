"""`itc.compile_llm`."""

import os
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from transformers import PreTrainedModel

from itc_mlir.compiler.driver import Driver
from itc_mlir.importers.torch.examples import require_eval_mode
from itc_mlir.pytorch.llm.generation_config import settings_text, stop_tokens
from itc_mlir.pytorch.llm.model import TorchLanguageModel
from itc_mlir.pytorch.llm.verification import Reference, refusing, rescaling_boundary
from itc_mlir.pytorch.warm_start.entry import Entry, Executables
from itc_mlir.runtime.llm.decoding import Steps
from itc_mlir.runtime.llm.generation import Facts
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import RecipeLike

PROGRAMS = "token", "prompt", "batch"
_CACHE_DTYPES = {kind.__name__: np.dtype(kind) for kind in (np.float32, np.float16, bfloat16)}


@torch.no_grad()
def compile_llm(
    model: Any,
    quantize: "RecipeLike | None" = None,
    max_length: int = 2048,
    threads: int | None = None,
    *,
    calibration: Any = None,
    target: str | Sequence[str] | None = None,
    cache: bool = True,
    dump_dir: PathLike | None = None,
    cache_dtype: str | None = None,
) -> TorchLanguageModel:
    """Compile a Hugging Face causal language model, which is not changed, to generate text.

    The result keeps the model's `generation_config` as it is now, and follows it in each call.
    `max_length` bounds a prompt and its answer together, as does the model's own context length.
    `quantize` is a preset such as "w8a8-dynamic", a Recipe or a recipe file's path. `calibration`
    is an iterable of token ids: static presets need it, and 4-bit weights are rounded on it.
    `target`, `cache` and `dump_dir` are as for `itc.compile`. `cache_dtype` is that of the keys and
    values: by default "float32", or "float16" if the model is quantized.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8-mixed"')
    driver = Driver(threads, target, cache=cache, dump_dir=dump_dir, in_place=True)
    length = _cache_length(_checked(model), max_length)
    dtype = cache_dtype or ("float32" if quantize is None else "float16")
    steps = compile_steps(model, driver, PROGRAMS, length, quantize, calibration, dtype)
    name = None if os.path.exists(model.name_or_path) else model.name_or_path or None
    facts = Facts(stop_tokens(model), length, rescaling_boundary(model), name, settings_text(model))
    return TorchLanguageModel(steps.programs, facts)


@torch.no_grad()
def compile_steps(
    model: Any,
    driver: Driver,
    names: tuple[str, ...],
    length: int,
    quantize: "RecipeLike | None",
    calibration: Any,
    cache_dtype: str,
) -> Steps:
    """The programs of those names, checked for sequences of up to that length."""
    if cache_dtype not in _CACHE_DTYPES:
        raise InputError(
            f"cache_dtype must be one of {', '.join(_CACHE_DTYPES)}, not {cache_dtype!r}"
        )
    with refusing(model):
        reference = Reference(model, length, takes_embeddings := "embedded" in names)
    request = "steps", names, length, cache_dtype
    entry = Entry(driver, model, request, (quantize, calibration), reference.run, None)

    def checked(programs: Executables) -> Steps:
        steps, is_rounded = Steps(programs), quantize is not None or cache_dtype != "float32"
        if driver.runs_here:
            reference.check_compiled(steps, entry.eager_result(), is_rounded)
        return steps

    if steps := entry.recall(checked):
        return steps
    with driver.working():
        from itc_mlir.pytorch.llm.building import StepBuilder

        builder = StepBuilder(model, length, quantize, calibration, takes_embeddings)
        builder.check(reference, entry.eager_result())
        steps = checked(builder.build(driver, names, _CACHE_DTYPES[cache_dtype]))
        entry.keep(steps.programs)
    return steps


def _checked(model: Any) -> Any:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"compile_llm takes a model from transformers, not {name}")
    if model.config.is_encoder_decoder or not model.can_generate():
        hint = (
            "its decoder needs its encoder; itc.accelerate(model).generate runs both"
            if model.config.is_encoder_decoder
            else "load it with AutoModelForCausalLM, or compile it with itc.compile"
        )
        raise UnsupportedError(
            f"the architecture {name} is not supported: it is not a causal language model\n"
            f"hint: {hint}"
        )
    require_eval_mode(model)
    return model


def _cache_length(model: Any, max_length: int) -> int:
    if not isinstance(max_length, Integral) or max_length < 2:
        raise InputError(f"max_length must be a whole number, 2 or more, not {max_length!r}")
    return int(min(max_length, context_length(model)))


def context_length(model: Any) -> int:
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    # Dynamic rotary scaling is there to go past the context.
    return context if context and rescaling_boundary(model) != context else sys.maxsize
