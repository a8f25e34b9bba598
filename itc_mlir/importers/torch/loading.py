"""A PyTorch model and its example inputs, from a `.pt2`, `file.py:function` or `hf:org/name`."""

import inspect
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from itc_mlir.importers.torch.exporting import Model, example_inputs, reporting_failures
from itc_mlir.support.errors import FormatError, InputError, ItcError, summary
from itc_mlir.support.files import has_suffix
from itc_mlir.support.user_code import blaming, load_user_code, names_user_code

_TOKENS = 128
_PIXELS = 224


@dataclass(frozen=True)
class ModelWithInputs:
    model: Model
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def load_model(name: str) -> ModelWithInputs:
    """Loading runs code: a Python file's, and whatever a `.pt2` has pickled."""
    if name.startswith("hf:"):
        return _from_hub(name.removeprefix("hf:"))
    if has_suffix(name, ".pt2"):
        return _from_archive(_existing(name))
    if names_user_code(name):
        return _from_function(name)
    raise InputError(f"{name!r} is not a .pt2, a .onnx, a .mlir, file.py:function or hf:org/name")


def _existing(name: str) -> Path:
    if not Path(name).is_file():
        raise FormatError(f"cannot read {name}: there is no such file")
    return Path(name)


@contextmanager
def loading_checkpoint(subject: str) -> Iterator[None]:
    try:
        yield
    except ItcError:
        raise
    except Exception as error:
        raise FormatError(f"cannot load {subject}: {summary(error)}") from error


def _from_archive(path: Path) -> ModelWithInputs:
    if not zipfile.is_zipfile(path):
        raise FormatError(f"cannot load {path}: it is not an archive from torch.export.save")
    with suppress(ImportError):
        # Registers the classes that a model from transformers returns.
        import transformers.modeling_outputs  # noqa: F401
    with reporting_failures(), loading_checkpoint(str(path)):
        program = torch.export.load(path)
    return ModelWithInputs(program, *example_inputs(*(program.example_inputs or ((), {}))))


def _from_function(name: str) -> ModelWithInputs:
    function = load_user_code(name, "function")
    with blaming(name.rpartition(":")[0]):
        returned = function()
    match returned:
        case torch.nn.Module():
            return ModelWithInputs(returned)
        case (torch.nn.Module() as model, dict() as kwargs):
            return ModelWithInputs(model, *example_inputs((), kwargs))
        case (torch.nn.Module() as model, args):
            return ModelWithInputs(model, *example_inputs(args, {}))
        case (torch.nn.Module() as model, args, kwargs):
            return ModelWithInputs(model, *example_inputs(args, kwargs))
    raise InputError(
        f"{name} must return a model, (model, args) or (model, args, kwargs), "
        f"not {type(returned).__name__}"
    )


def _from_hub(repository: str) -> ModelWithInputs:
    model = hub_model(repository)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return ModelWithInputs(model, (), _typical_inputs(model))


def hub_model(repository: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """The checkpoint's own architecture. Code from the repository never runs."""
    transformers = _quiet_transformers()
    with loading_checkpoint(f"hf:{repository}"):
        config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
        architecture = (config.architectures or ["AutoModel"])[0]
        model, report = getattr(transformers, architecture, transformers.AutoModel).from_pretrained(
            repository, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise FormatError(
            f"hf:{repository} lacks {len(missing)} of the weights of {type(model).__name__}, "
            f"which would be random: {', '.join(missing[:3])}{', ...' * (len(missing) > 3)}"
        )
    return model.eval()


def hub_task(repository: str) -> str:
    """The kind of pipeline that the checkpoint's architecture suits."""
    with loading_checkpoint(f"hf:{repository}"):
        config = _quiet_transformers().AutoConfig.from_pretrained(
            repository, trust_remote_code=False
        )
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "rerank"
    return "generate" if architecture.endswith(("ForCausalLM", "LMHeadModel")) else "embed"


def hub_tokenizer(repository: str) -> Any:
    tokenizers = _quiet_transformers().AutoTokenizer
    with loading_checkpoint(f"the tokenizer of hf:{repository}"):
        return tokenizers.from_pretrained(repository, trust_remote_code=False)


def _quiet_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "hf: models need the transformers package: install ITC's hf extra"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _typical_inputs(model: Any) -> dict[str, Any]:
    config, inputs = model.config, {}
    parameters = inspect.signature(model.forward).parameters
    match model.main_input_name:
        case "input_ids":
            tokens = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
            inputs["input_ids"] = torch.randint(config.vocab_size, (1, tokens))
            inputs["attention_mask"] = torch.ones(1, tokens, dtype=torch.int64)
        case "pixel_values":
            size = getattr(config, "image_size", _PIXELS)
            extents = (size, size) if isinstance(size, int) else size
            inputs["pixel_values"] = torch.randn(1, getattr(config, "num_channels", 3), *extents)
        case "input_features" if hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            inputs["input_features"] = torch.randn(1, config.num_mel_bins, frames)
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.int64)
    # torch.export cannot return a cache.
    if "use_cache" in parameters or getattr(config, "use_cache", False):
        inputs["use_cache"] = False
    return inputs
