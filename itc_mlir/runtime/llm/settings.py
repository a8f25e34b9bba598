"""The settings of one call: a checkpoint's generation config, with the caller's options on top.

Names and meanings are those of transformers' `GenerationConfig`.
"""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from itc_mlir.support.errors import InputError, UnsupportedError

_Count = Annotated[int, Meta(ge=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_PositiveShare = Annotated[float, Meta(gt=0, le=1)]
_Factor = Annotated[float, Meta(gt=0)]
_Phrase = Annotated[tuple[_Count, ...], Meta(min_length=1)]


class Filters(msgspec.Struct, frozen=True):
    """What narrows the choice when tokens are sampled. None is off."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_h: _PositiveShare | None = None
    top_k: _Count | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    typical_p: _PositiveShare | None = None
    epsilon_cutoff: _Share | None = None
    eta_cutoff: _Share | None = None


class Settings(Filters, frozen=True):
    """All that ITC follows. None is off."""

    do_sample: bool | None = None
    seed: _Count | None = None
    max_new_tokens: _Count | None = None
    max_length: _Count | None = None
    max_time: float | None = None
    min_new_tokens: _Count | None = None
    min_length: _Count | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    sequence_bias: tuple[tuple[_Phrase, float], ...] | None = None
    bad_words_ids: tuple[_Phrase, ...] | None = None
    repetition_penalty: _Factor | None = None
    encoder_repetition_penalty: _Factor | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: tuple[tuple[_Count, float], ...] | None = None
    no_repeat_ngram_size: _Count | None = None
    encoder_no_repeat_ngram_size: _Count | None = None
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: _Count | _Phrase | None = None
    remove_invalid_values: bool | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: tuple[int, ...] | None = None
    begin_suppress_tokens: tuple[int, ...] | None = None
    logprobs: _Count | None = None
    prompt_lookup_num_tokens: _Count | None = None
    """Drafting cannot change the tokens, so it is on unless this is 0."""

    def __post_init__(self) -> None:
        if self.seed is not None and self.seed >= 2**64:
            raise ValueError("it must be less than 2**64")


FOLLOWED = Settings.__struct_fields__
_OPTIONS = sorted([*FOLLOWED, "allowed_tokens", "attention_mask", "stop_tokens"])

REFUSED: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "is_assistant": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}
"""Settings that would change the tokens, each with the value that turns it off, as None does."""

WITHOUT_EFFECT = frozenset(
    {
        # Only beam search reads these.
        *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
        # Drafting keeps the model's distribution.
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("speculation_type", "target_lookbehind", "use_mtp"),
        # These say how PyTorch is to run the model.
        *("cache_config", "cache_implementation", "compile_config", "continuous_batching_config"),
        *("disable_compile", "max_cache_len", "prefill_chunk_size", "use_cache"),
        # These start a sequence that has no prompt.
        *("bos_token_id", "decoder_start_token_id"),
        # It adds one constant to all the scores.
        "renormalize_logits",
    }
)
"""Settings that do not change the tokens of one sequence."""


def settings_for(checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> Settings:
    """Check the settings, and decide `do_sample`. An option that is None turns its setting off."""
    _require_known(options, checkpoint)
    merged = {**checkpoint, **options, "do_sample": wants_sampling(checkpoint, options)}
    _require_followed(merged, options)
    unread = () if merged["do_sample"] else Filters.__struct_fields__
    names = (name for name in merged if name in FOLLOWED and name not in unread)
    return Settings(**{name: _checked(name, merged[name]) for name in names})


def wants_sampling(checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """A filter among the options asks for sampling, but one in the checkpoint does not."""
    merged = {**checkpoint, **options}
    if (is_asked := _plain(merged.get("do_sample"))) not in (None, False, True):
        raise InputError(f"do_sample must be True or False, not {is_asked!r}")
    if options.get("do_sample") is None:
        is_asked = is_asked or any(options.get(n) is not None for n in Filters.__struct_fields__)
    return bool(is_asked) and _plain(merged.get("temperature")) != 0


def _require_known(options: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> None:
    for name in options:
        if not any(name in known for known in (FOLLOWED, REFUSED, WITHOUT_EFFECT, checkpoint)):
            alike = difflib.get_close_matches(name, _OPTIONS, 1)
            hint = f"try {alike[0]}" if alike else f"the options are {', '.join(_OPTIONS)}"
            raise InputError(f"{name} is not an option\nhint: {hint}")


def _require_followed(merged: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    refused = [name for name, value in merged.items() if _is_refused(name, _plain(value))]
    if "penalty_alpha" in refused and merged["do_sample"]:
        refused.remove("penalty_alpha")  # Contrastive search replaces only the greedy choice.
    if not refused:
        return
    other_way = "itc.accelerate(model).generate runs transformers' own generation"
    if asked := [f"{name}={merged[name]!r}" for name in refused if name in options]:
        raise InputError(f"{' and '.join(asked)} is not supported\nhint: {other_way}")
    found = " and ".join(f"{name}={merged[name]!r}" for name in refused)
    off = ", ".join(f"{name}={REFUSED.get(name)}" for name in refused)
    raise UnsupportedError(
        f"the checkpoint's generation config has {found}, which is not supported\n"
        f"hint: set {off} in the call to do without; {other_way}"
    )


def _is_refused(name: str, value: Any) -> bool:
    """A setting that is not listed comes from a later transformers, and may change the tokens."""
    if name == "cache_implementation":
        return value == "quantized"
    is_understood = name in FOLLOWED or name in WITHOUT_EFFECT
    return not is_understood and value not in (None, REFUSED.get(name))


def _checked(name: str, value: Any) -> Any:
    value = _plain(value)
    try:
        return getattr(msgspec.convert({name: value}, Settings), name)
    except msgspec.ValidationError as error:
        reason = str(error).partition(" - at ")[0].replace(" | null", "").replace("`", "")
        raise InputError(f"{name} cannot be {value!r}: {reason[0].lower()}{reason[1:]}") from error


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists and numbers, and a mapping becomes its pairs."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    return [*map(_plain, value)] if isinstance(value, list | tuple | set | range) else value
