"""`itc.compile_pipeline`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.optional import require_package

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import RecipeLike

TASKS = "embed", "rerank", "generate"


def compile_pipeline(
    model: Any,
    task: str,
    quantize: "RecipeLike | None" = None,
    *,
    tokenizer: Any = None,
    calibration: Sequence[Any] | None = None,
    max_length: int | None = None,
    threads: int | None = None,
    target: str | Sequence[str] | None = None,
    cache: bool = True,
    dump_dir: PathLike | None = None,
) -> Any:
    """Compile a checkpoint to take text. The result can be saved, and then runs without torch.

    `model` is a name on the hub, a folder, or a model: a SentenceTransformer for "embed", a
    CrossEncoder for "rerank", and a causal language model for "generate". Such a language model
    uses `tokenizer`, or else that of the checkpoint that it came from. `calibration` is texts, or
    pairs of them for "rerank". `max_length` is in tokens: by default the checkpoint's, or 2048 for
    "generate". The other options are as for `itc.compile`.
    """
    if task not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    if max_length is not None and (not isinstance(max_length, int) or max_length < 2):
        raise InputError(f"max_length must be a whole number, 2 or more, not {max_length!r}")
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model).removeprefix("hf:")
    settings = {"threads": threads, "target": target, "cache": cache, "dump_dir": dump_dir}
    settings["quantize"] = quantize
    if task == "generate":
        from itc_mlir.pytorch.pipelines.chat import compile_chat

        return compile_chat(model, tokenizer, calibration, max_length, settings)
    if tokenizer is not None:
        raise InputError(f"a model for {task} has its own tokenizer")
    require_package("sentence_transformers")
    from itc_mlir.pytorch.pipelines.encoders import compile_encoder

    return compile_encoder(model, task, calibration, max_length, settings)
