"""`itc.compile_llm`."""

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.warm_start.entry import Entry, Executables
from itc_mlir.errors import InputError, UnsupportedError
from itc_mlir.examples import require_eval_mode
from itc_mlir.files import PathLike
from itc_mlir.llm.model import TorchLanguageModel
from itc_mlir.llm.verification import Reference

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import RecipeLike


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
) -> TorchLanguageModel:
    """Compile a Hugging Face causal language model, which is not changed, to generate text.

    `max_length` bounds a prompt and its answer together, as does the model's own context length.
    `quantize` is a preset such as "w8a8-dynamic", a Recipe or a recipe file's path. `calibration`
    is an iterable of token ids: static presets need it, and 4-bit weights are rounded on it.
    `target`, `cache` and `dump_dir` are as for `itc.compile`.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8-mixed"')
    driver = Driver(threads, target, cache=cache, dump_dir=dump_dir, in_place=True)
    model = _in_float32(_checked(model))
    length = _cache_length(model, max_length)
    reference = Reference(model, length)
    entry = Entry(driver, model, ("steps", length), (quantize, calibration), reference.run, None)

    def checked(steps: Executables) -> TorchLanguageModel:
        compiled = TorchLanguageModel(steps["prompt"], steps["token"], _stop_tokens(model))
        if quantize is None and driver.runs_here:
            reference.check_compiled(compiled, entry.eager_result())
        return compiled

    if compiled := entry.recall(checked):
        return compiled
    with driver.working():
        from itc_mlir.llm.building import StepBuilder

        builder = StepBuilder(model, length, quantize, calibration)
        builder.check(reference, entry.eager_result())
        compiled = checked(steps := builder.build(driver))
        entry.keep(steps)
    return compiled


def _checked(model: Any) -> Any:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"compile_llm takes a model from transformers, not {name}")
    if model.config.is_encoder_decoder or not model.can_generate():
        hint = (
            "its decoder needs its encoder; compile the encoder, or one step, with itc.compile"
            if model.config.is_encoder_decoder
            else "load it with AutoModelForCausalLM, or compile it with itc.compile"
        )
        raise UnsupportedError(
            f"the architecture {name} is not supported: it is not a causal language model\n"
            f"hint: {hint}"
        )
    require_eval_mode(model)
    return model


def _in_float32(model: Any) -> Any:
    is_wide = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    return model if is_wide else copy.deepcopy(model).float()


def _cache_length(model: Any, max_length: int) -> int:
    if not isinstance(max_length, Integral) or max_length < 2:
        raise InputError(f"max_length must be a whole number, 2 or more, not {max_length!r}")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return int(min(max_length, context or max_length))


def _stop_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
