"""What `itc generate` and `itc perplexity` share: a language model with its tokenizer."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import has_suffix
from itc_mlir.support.progress import progress

if TYPE_CHECKING:
    from itc_mlir.runtime.llm.generation import LanguageModel
    from itc_mlir.runtime.pipelines.chat import ChatModel


def add_language_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="hf:org/name, hf:FOLDER, or a saved .itc language model")
    add("--tokenizer", metavar="hf:NAME", help="by default, that of the model's checkpoint")
    add("--quantize", metavar="RECIPE", help="a preset such as w8a8-dynamic, or a recipe file")
    add("--calibration", metavar="FILE", help="a text file of a few thousand tokens")
    add("--threads", type=int, help="by default, all the CPUs that are available")
    add("--target", help="such as avx2 or avx512; by default, this machine")


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    tokenizer: Any
    """That of transformers. A saved pipeline needs none."""

    @staticmethod
    def load(options: argparse.Namespace) -> "Checkpoint":
        name = options.model
        with progress(f"Loading {name}"):
            model = _saved(options) if has_suffix(name, ".itc") else None
            if hasattr(model, "chat") and not options.tokenizer:
                return Checkpoint(model, None)
            from itc_mlir.importers.torch.loading import hub_model, hub_tokenizer

            if model is not None:
                repository = model.facts.tokenizer
            else:
                model = hub_model(repository := repository_of(name), dtype="auto")
            if options.tokenizer:
                repository = repository_of(options.tokenizer)
            if repository is None:
                raise InputError(f"{name} does not name its tokenizer: add --tokenizer hf:NAME")
            return Checkpoint(model, hub_tokenizer(repository))

    @property
    def has_encoder(self) -> bool:
        return hasattr(self.model, "config") and self.model.config.is_encoder_decoder

    def compile(self, options: argparse.Namespace, max_length: int) -> "ChatModel":
        if self.tokenizer is None:
            return self.model
        from itc_mlir.pytorch.pipelines.chat import compile_chat, with_tokenizer

        if not hasattr(self.model, "config"):
            return with_tokenizer(self.model, self.tokenizer)
        texts = None if options.calibration is None else [read_text(options.calibration)]
        settings = {name: getattr(options, name) for name in ("quantize", "threads", "target")}
        return compile_chat(self.model, self.tokenizer, texts, max_length, settings)


def repository_of(name: str) -> str:
    if not name.startswith("hf:"):
        raise InputError(f"a checkpoint is named hf:org/name or hf:FOLDER, not {name!r}")
    return name.removeprefix("hf:")


def _saved(options: argparse.Namespace) -> "LanguageModel":
    from itc_mlir.runtime import load
    from itc_mlir.runtime.llm.generation import LanguageModel

    if options.quantize or options.calibration:
        raise InputError(f"{options.model} is compiled already, so it cannot be quantized")
    model = load(options.model, threads=options.threads, target=options.target)
    if not isinstance(model, LanguageModel):
        raise InputError(f"{options.model} is not a language model")
    return model


def read_text(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise FormatError(f"{path} is not UTF-8 text: {error}") from error
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text
