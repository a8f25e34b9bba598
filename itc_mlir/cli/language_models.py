"""What `itc generate` and `itc perplexity` share: a language model with its tokenizer."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import itc_mlir as itc
from itc_mlir.errors import FormatError, InputError
from itc_mlir.progress import progress

if TYPE_CHECKING:
    from itc_mlir.llm.model import TorchLanguageModel


def add_language_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="hf:org/name, or hf:FOLDER for a local checkpoint")
    add("--quantize", metavar="RECIPE", help="a preset such as w8a8-dynamic, or a recipe file")
    add("--calibration", metavar="FILE", help="a text file of a few thousand tokens")
    add("--threads", type=int, help="by default, all the CPUs that are available")
    add("--target", help="such as avx2 or avx512; by default, this machine")


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    tokenizer: Any

    @staticmethod
    def load(name: str) -> "Checkpoint":
        if not name.startswith("hf:"):
            raise InputError(f"a language model is named hf:org/name or hf:FOLDER, not {name!r}")
        with progress(f"Loading {name}"):
            from itc_mlir.frontend.loading import hub_model, hub_tokenizer

            repository = name.removeprefix("hf:")
            return Checkpoint(hub_model(repository), hub_tokenizer(repository))

    def ids_of(self, text: str) -> list[int]:
        return self.tokenizer(text).input_ids

    def compile(self, options: argparse.Namespace, max_length: int) -> "TorchLanguageModel":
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
