"""What `itc generate` and `itc perplexity` share: a language model with its tokenizer."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import itc_mlir as itc
from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import has_suffix
from itc_mlir.support.progress import progress

if TYPE_CHECKING:
    from itc_mlir.runtime.llm.generation import LanguageModel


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

    @staticmethod
    def load(options: argparse.Namespace) -> "Checkpoint":
        name = options.model
        with progress(f"Loading {name}"):
            from itc_mlir.importers.torch.loading import hub_model, hub_tokenizer

            if has_suffix(name, ".itc"):
                model = _saved(options)
                repository = model.facts.tokenizer
            else:
                model = hub_model(repository := _repository(name), dtype="auto")
            if options.tokenizer:
                repository = _repository(options.tokenizer)
            if repository is None:
                raise InputError(f"{name} does not name its tokenizer: add --tokenizer hf:NAME")
            return Checkpoint(model, hub_tokenizer(repository))

    @property
    def has_encoder(self) -> bool:
        return hasattr(self.model, "config") and self.model.config.is_encoder_decoder

    def ids_of(self, text: str) -> list[int]:
        return self.tokenizer(text).input_ids

    def compile(self, options: argparse.Namespace, max_length: int) -> "LanguageModel":
        if not hasattr(self.model, "config"):
            return self.model
        data = (
            None if options.calibration is None else [self.ids_of(read_text(options.calibration))]
        )
        return itc.compile_llm(
            self.model,
            options.quantize,
            max_length,
            options.threads,
            calibration=data,
            target=options.target,
        )


def _repository(name: str) -> str:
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
