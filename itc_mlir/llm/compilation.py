"""`itc.compile_llm`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedModel
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.backends.native import PackedWeights, compile_native
from itc_mlir.compiler.driver import free_unpacked_weights
from itc_mlir.errors import InputError, UnsupportedError, summary
from itc_mlir.frontend.exporting import require_eval_mode
from itc_mlir.llm.architecture import attention_layers
from itc_mlir.llm.calibration import calibrate_step, calibration_rows, own_rows
from itc_mlir.llm.model import TorchLanguageModel
from itc_mlir.llm.step import Decoder, drop_logits, import_step
from itc_mlir.llm.verification import Reference
from itc_mlir.pipeline import run_pipeline
from itc_mlir.runtime import Executable
from itc_mlir.runtime.threads import thread_count
from itc_mlir.targets import missing_features, resolve_target
from itc_mlir.transforms.quantization.annotation import annotate
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import Recipe, RecipeLike, as_recipe

_CHUNK = 64
"""Enough tokens of a prompt that arithmetic, not reading the weights, sets the pace."""


@torch.no_grad()
def compile_llm(
    model: Any,
    quantize: RecipeLike | None = None,
    max_length: int = 2048,
    threads: int | None = None,
    *,
    calibration: Any = None,
    target: str | None = None,
) -> TorchLanguageModel:
    """Compile a Hugging Face causal language model, which is not changed, to generate text.

    `max_length` bounds a prompt and its answer together, as does the model's own context length.
    `quantize` is a preset such as "w8a8-dynamic", a Recipe or a recipe file's path. `calibration`
    is an iterable of token ids: static presets need it, and 4-bit weights are rounded on it.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8-mixed"')
    recipe = None if quantize is None else as_recipe(quantize)
    threads, weights = thread_count(threads), PackedWeights()
    runs_here = not missing_features(resolve_target(target))
    model = _in_float32(_checked(model))
    length = _cache_length(model, max_length)
    with _refusing(model):
        step = Decoder(model, attention_layers(model, length))
        reference = Reference(model, length)
        reference.check_step(step)

    planner: Planner | None = None

    def build(tokens: int, with_logits: bool) -> Executable:
        nonlocal planner
        module = import_step(step, tokens, length)
        if recipe is not None:
            planner = planner or _planner(model, step, module, recipe, calibration, length)
            annotate(module, planner.plan(module, recipe))
        if not with_logits:
            drop_logits(module)
        run_pipeline(module, "default-pipeline")
        return compile_native(
            module, target=target, threads=threads, weights=weights, in_place=True
        )

    token = build(1, with_logits=True)
    free_unpacked_weights(token)
    prompt = build(min(_CHUNK, length), with_logits=False)
    free_unpacked_weights(prompt)
    compiled = TorchLanguageModel(prompt, token, _stop_tokens(model))
    if recipe is None and runs_here:
        reference.check_compiled(compiled)
    return compiled


def _checked(model: Any) -> Any:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"compile_llm takes a model from transformers, not {name}")
    if model.config.is_encoder_decoder or not model.can_generate():
        raise UnsupportedError(
            f"the architecture {name} is not supported: it is not a causal language model\n"
            "hint: load it with AutoModelForCausalLM, or compile it with itc.compile"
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


@contextmanager
def _refusing(model: Any) -> Iterator[None]:
    """Whatever goes wrong as the model's code meets our attention is the architecture's doing."""
    try:
        yield
    except Exception as error:
        reason = str(error)
        if not isinstance(error, UnsupportedError):
            reason = f"it cannot run with ITC's attention ({summary(error)})"
        name = type(model).__name__
        raise UnsupportedError(f"the architecture {name} is not supported: {reason}") from error


def _planner(
    model: Any, step: Decoder, module: ModuleOp, recipe: Recipe, data: Any, length: int
) -> Planner:
    layers, vocabulary = find_layers(module), model.get_input_embeddings().weight.shape[0]
    recipe.check_against(layers)
    if data is not None:
        return Planner(calibrate_step(step, calibration_rows(data, vocabulary, length)))
    settings = [one for layer in layers if not (one := recipe.settings_of(layer)).float]
    compensates = any(one.weight_bits == 4 and one.rounding == "compensated" for one in settings)
    # Static ranges would clip real text that the model's own does not resemble.
    if compensates and all(one.is_dynamic for one in settings):
        return Planner(calibrate_step(step, own_rows(model, vocabulary, length)))
    return Planner(None)


def _stop_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
