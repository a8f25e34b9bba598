"""The options of code generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.support.files import PathLike


@dataclass(frozen=True)
class Settings:
    threads: int | None = None
    target: str | Sequence[str] | None = None
    search: bool = False
    cache: bool = True
    """Whether anything is read from the disk cache, or written to it."""
    dump_dir: PathLike | None = None
    in_place: bool = False
    """Whether the results marked `itc.updates` are written over the caller's arguments."""
    weights: PackedWeights = field(default_factory=PackedWeights)
    verify: bool = True
    """Whether what is built is compared with a reference, such as the interpreter."""
