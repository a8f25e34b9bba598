"""Compiles a model of sentence-transformers, with its pooling or activation, into a pipeline."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor

from itc_mlir.importers.torch.copying import original_of
from itc_mlir.importers.torch.loading import loading_checkpoint
from itc_mlir.pytorch.compilation import compile
from itc_mlir.pytorch.pipelines.tokenizing import TRIALS, plain_tokenizer, require_same_tokens
from itc_mlir.pytorch.pooling import pools_through_mask, without_padding
from itc_mlir.runtime.pipelines.encoders import Embedder, Encoder, Reranker, SavedEncoder
from itc_mlir.support.errors import InputError, MismatchError, UnsupportedError
from itc_mlir.support.metrics import sqnr
from itc_mlir.support.targets import missing_features

_FIELDS: dict[str, Any] = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
}
_CALIBRATION_BATCH = 8
_LEAST_SQNR = 50


class OnTokens(torch.nn.Module):
    """From the tokenizer's tensors to what `encode` or `predict` gives."""

    def __init__(self, model: Any, features: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.training, self._is_pooled = model, False, pools_through_mask(model)
        self.names = [name for name, value in features.items() if isinstance(value, Tensor)]
        self._others = {name: value for name, value in features.items() if name not in self.names}

    def forward(self, *tensors: Tensor) -> Tensor:
        results = self._others | dict(zip(self.names, tensors, strict=True))
        first, *others = self.model if self._is_pooled else [self.model]
        results = first(results)
        if self._is_pooled:
            hidden, mask = results["token_embeddings"], results["attention_mask"]
            results["token_embeddings"] = without_padding(hidden, mask)
        for part in others:
            results = part(results)
        if not isinstance(self.model, CrossEncoder):
            return results["sentence_embedding"][:, : self.model.truncate_dim].float()
        activation: Any = self.model.activation_fn
        scores = activation(results["scores"].float())
        return scores.flatten() if self.model.num_labels == 1 else scores


def compile_encoder(
    given: Any,
    task: str,
    texts: Sequence[Any] | None,
    max_length: int | None,
    settings: Mapping[str, Any],
) -> Encoder:
    model = _loaded(given, SentenceTransformer if task == "embed" else CrossEncoder)
    length = min(max_length or model.max_seq_length, model.max_seq_length)
    long = " ".join(TRIALS * length)
    trials: list[Any] = [*TRIALS, long]
    if task == "rerank":
        trials = [*((TRIALS[0], text) for text in trials), (long, TRIALS[0]), (long, long)]
    part = OnTokens(model, model.preprocess(trials[:3]))
    _require_supported(model, part.names)

    def tensors(items: Sequence[Any]) -> tuple[Tensor, ...]:
        features = model.preprocess(list(items))
        return tuple(features[name][:, :length].contiguous() for name in part.names)

    starts = range(0, len(texts or ()), _CALIBRATION_BATCH)
    data = texts and [tensors(texts[start : start + _CALIBRATION_BATCH]) for start in starts]
    example = tensors(trials[:3])
    program = compile(part, example, calibration=data, dynamic=True, **settings).executable
    (tokenizer := plain_tokenizer(model.tokenizer)).enable_truncation(
        length, direction=model.tokenizer.truncation_side
    )
    saved = SavedEncoder(
        tokenizer=tokenizer.to_str(),
        inputs=tuple(_FIELDS[name] for name in part.names),
        pad_id=model.tokenizer.pad_token_id,
        prompts=dict(model.prompts),
        default_prompt=model.default_prompt_name,
    )
    pipeline = Embedder(program, saved) if task == "embed" else Reranker(program, saved)
    prefix = model.prompts.get(model.default_prompt_name, "")
    encodings = pipeline.tokenize(trials)
    theirs = [model.preprocess([x], prompt=prefix or None) for x in trials]
    shared = [n for n, features in enumerate(theirs) if features["input_ids"].shape[1] <= length]
    for n, name in product(shared, part.names):
        ours = getattr(encodings[n], _FIELDS[name])
        require_same_tokens(ours, theirs[n][name][0].tolist(), trials[n])
    if not missing_features(program.program.target):
        results = pipeline.run(encodings)
        if settings["quantize"] is None:
            _require_same_results(model, [trials[n] for n in shared], results[shared])
    return pipeline


def _loaded(given: Any, kind: Any) -> Any:
    if isinstance(given, str):
        with loading_checkpoint(f"hf:{given}"):
            given = kind(given, device="cpu", model_kwargs={"dtype": torch.float32})
        _require_trained_head(given)
    if not isinstance(model := original_of(given), kind):
        raise InputError(
            f"this task takes a name, a folder or a {kind.__name__}, not a {type(model).__name__}"
        )
    return model.eval()  # As its `encode` or `predict` would.


def _require_trained_head(model: Any) -> None:
    """A CrossEncoder gives any other checkpoint a random classifier."""
    inner: Any = model[0].auto_model if isinstance(model, CrossEncoder) else None
    if inner is not None and type(inner).__name__ not in (inner.config.architectures or ()):
        raise InputError(f"{inner.name_or_path} is not a reranker: it has no trained classifier")


def _require_supported(model: Any, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in _FIELDS]:
        raise UnsupportedError(f"a pipeline cannot give its model the input {unknown[0]}")
    if "attention_mask" not in names:
        raise UnsupportedError("the model takes no attention mask, so padding would change it")
    if any(getattr(part, "include_prompt", True) is False for part in model):
        raise UnsupportedError("pooling that leaves out the prompt is not supported")


def _require_same_results(model: Any, trials: Sequence[Any], ours: Any) -> None:
    """The library pads all the texts to one length, so this shows that padding has no effect."""
    run = model.predict if isinstance(model, CrossEncoder) else model.encode
    theirs = np.asarray(run(trials, show_progress_bar=False), np.float32)
    if next(model.parameters()).dtype == torch.float32 and not sqnr(theirs, ours) >= _LEAST_SQNR:
        raise MismatchError(
            f"the pipeline differs from {type(model).__name__}: SQNR {sqnr(theirs, ours):.1f} dB"
        )
