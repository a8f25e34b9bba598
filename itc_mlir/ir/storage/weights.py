"""The safetensors file beside a `.mlir`."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from itc_mlir.dialects.itc import Weight
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import replacing

_OURS = {"format": "itc"}
_DIGEST_LENGTH = 32


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    weights: Mapping[str, Weight]
    """The arrays as they are stored: contiguous, and with a byte for each 4-bit value."""

    @property
    def digest(self) -> str:
        listing = sorted((name, weight.digest) for name, weight in self.weights.items())
        hashed = hashlib.sha256("".join(f"{name}\0{digest}" for name, digest in listing).encode())
        return hashed.hexdigest()[:_DIGEST_LENGTH]


def weights_beside(text_path: Path) -> Path:
    return text_path.with_name(text_path.name.removesuffix(".mlir") + ".safetensors")


def writable_beside(text_path: Path) -> Path:
    """Where to put the weights. A checkpoint that happens to have the usual name is spared."""
    path = weights_beside(text_path)
    while _is_foreign(path):
        path = path.with_suffix(".itc.safetensors")
    return path


def read_weights(candidates: list[Path], digest: str | None) -> WeightsFile:
    """The first of the files that has the digest. Errors speak of the first that exists."""
    if digest is not None and digest.isalnum():
        candidates = [path for usual in candidates for path in (usual, _staged(usual, digest))]
    errors = list[FormatError]()
    for path in filter(os.path.lexists, dict.fromkeys(candidates)):
        try:
            found = _read(path)
        except FormatError as error:
            errors.append(error)
            continue
        if digest in (None, "") or found.digest == digest:
            return found
        reason = "holds other weights than those saved with this module"
        errors.append(FormatError(f"the weights file {path} does not match: it {reason}"))
    raise errors[0] if errors else FormatError(f"the weights file {candidates[0]} is missing")


@contextmanager
def replacing_weights(file: WeightsFile) -> Iterator[None]:
    """Replace the weights file in step with the text, which the block writes.

    Two renames cannot be one atomic step. So the new weights wait under a name made of their
    digest, where `read_weights` also looks, until the text that asks for them is in place.
    """
    staged = _staged(file.path, file.digest)
    was_staged = os.path.exists(staged)
    with replacing(staged) as temporary:
        arrays = {name: weight.array for name, weight in file.weights.items()}
        try:
            save_file(arrays, temporary, _OURS)  # pyright: ignore[reportArgumentType]
        except SafetensorError as error:
            raise FormatError(f"cannot write {file.path}: {error}") from error
    try:
        if os.path.isfile(file.path):
            shutil.copymode(file.path, staged)
        yield
    except Exception:
        if not was_staged:
            staged.unlink()
        raise
    # The pair already loads, so there is no failure left to report.
    with suppress(OSError):
        staged.replace(file.path)
        for stale in file.path.parent.glob(f".{escape(file.path.name)}.{'?' * _DIGEST_LENGTH}"):
            stale.unlink()


def _staged(path: Path, digest: str) -> Path:
    return path.parent / f".{path.name}.{digest}"


def _read(path: Path) -> WeightsFile:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return WeightsFile(path, {name: Weight(name, file.get_tensor(name)) for name in names})
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise FormatError(f"cannot read the weights file {path}: {error}") from error


def _is_foreign(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() != _OURS
    except (SafetensorError, OSError):
        return os.path.isdir(path)
