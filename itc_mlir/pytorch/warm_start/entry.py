"""One model's place in the disk cache."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
import xxhash
from torch import Tensor

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.quantization import Announcement
from itc_mlir.importers.torch.private import pytree
from itc_mlir.pytorch.guard.fingerprint import Fingerprint
from itc_mlir.pytorch.warm_start.data import data_digest
from itc_mlir.pytorch.warm_start.tape import Tape
from itc_mlir.runtime import Executable
from itc_mlir.runtime.artifact import Artifact, read_artifact, write_artifact
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.cache import Shelf, cache_key
from itc_mlir.support.errors import ItcError
from itc_mlir.support.files import replacing
from itc_mlir.support.progress import progress
from itc_mlir.support.remarking import is_listening
from itc_mlir.support.targets import TARGETS, resolve_targets

MODELS = Shelf("programs", ".itc", most_bytes=4 << 30, most_files=1000)
_PLANS = Shelf("plans", ".plan", most_bytes=2 << 30, most_files=1000)

Executables = Mapping[str, Executable]
_Compiled = TypeVar("_Compiled")


class _Record(msgspec.Struct):
    key: str
    tape: str
    announcement: Announcement | None = None
    plan: str | None = None
    """The key of the quantization plan, which further shapes need."""
    notes: tuple[str, ...] = ()


@dataclass
class Entry:
    """Make it before anything runs the model. `recall`, and after a miss compile and `keep`."""

    driver: Driver
    model: torch.nn.Module
    request: Any
    """Whatever else decides the programs."""
    data: Sequence[Any]
    """The recipe and the calibration data."""
    run_eager: Callable[[], Any]
    inputs: Sequence[Tensor] | None
    """Those of `run_eager`, if they may change because the programs are compared with its result.

    With None, the inputs and the result must both be what they were, to the last bit.
    """
    after: str | None = None
    """The key of the model's first entry, whose quantization plan this one uses."""
    run_at_bounds: Callable[[Executables], None] | None = None
    """More runs of the model, whose operations must be the same too."""
    notes: tuple[str, ...] = ()
    """Warnings of the compile, which a warm start repeats."""
    _fingerprint: Fingerprint = field(default_factory=Fingerprint, init=False)

    def __post_init__(self) -> None:
        self.key, driver = None, self.driver
        if driver.cache and not driver.search and driver.dump_dir is driver.passes is None:
            options = resolve_targets(driver.target), thread_count(driver.threads), driver.verify
            versions = sys.version, str(torch.__version__)
            # Reading runs the user's own methods. A fault in the data is reported by calibration.
            with suppress(Exception), progress("Looking in the cache"):
                data = self.after or [*map(data_digest, self.data)]
                model = self._fingerprint.of(self.model, self.request)
                if self._fingerprint.is_portable:
                    self.key = cache_key(model, data, options, versions)

    def recall(self, adopt: Callable[[Executables], _Compiled]) -> _Compiled | None:
        """What `adopt` makes of the stored programs, unless it raises because they are wrong."""
        found = self.key and not is_listening() and MODELS.read(self.key, self._read)
        if not found:
            return None
        executables, record = found
        plan = record.plan and _PLANS.read(record.plan, Path.read_bytes)
        if record.key != self.key or record.plan != (plan and _key_of(plan)):
            return None
        try:
            if record.tape != self._tape_for(executables):
                return None
            compiled = adopt(executables)
        except ItcError:
            return None
        if self.driver.quantization and record.announcement and isinstance(plan, bytes):
            self.driver.quantization.restore(record.announcement, plan)
        self.notes = record.notes
        return compiled

    def keep(self, executables: Executables) -> None:
        programs = [program for one in executables.values() for program in one.programs]
        sizes = {d: c.nbytes for p in programs for d, c in zip(p.digests, p.constants, strict=True)}
        if self.key is None or sum(sizes.values()) > MODELS.most_bytes // 2:
            return
        with suppress(ItcError), progress("Writing the cache"):
            if tape := self._tape_for(executables):
                record = _Record(self.key, tape, *self._keep_plan(), self.notes)
                artifact = Artifact("cache", executables, record)
                MODELS.write(
                    self.key,
                    lambda path: write_artifact(path, artifact, with_llvm_ir=True, durable=False),
                )
                MODELS.trim()

    def eager_result(self) -> Any:
        """The model runs once, for both the cache and verification."""
        return self._taped[0]

    def _tape_for(self, executables: Executables) -> str | None:
        """A user's code may test a size against what no fingerprint sees, such as a file."""
        digest = self._taped[1]
        if not (digest and self.run_at_bounds and self._fingerprint.code.users_names):
            return digest
        with Tape(()) as tape:
            self.run_at_bounds(executables)
        return digest + tape.digest_of_steps()

    @cached_property
    def _taped(self) -> tuple[Any, str | None]:
        with progress("Running the model in PyTorch"):
            if self.key is None:
                return self.run_eager(), None
            with Tape(self.inputs or ()) as tape:
                result = self.run_eager()
        leaves, structure = pytree.tree_flatten(result)
        if self.inputs is not None:
            leaves = tape.named(leaves)
        with suppress(Exception):
            digest = tape.digest(self._fingerprint, str(structure), leaves)
            return result, digest if self._fingerprint.is_portable else None
        return result, None

    def _read(self, path: Path) -> tuple[Executables, _Record]:
        driver = self.driver
        # The host's target depends on whether the model has layers in bfloat16, so it has no name.
        names = [x.name if x is TARGETS[x.name] else None for x in resolve_targets(driver.target)]
        first, *others = (
            read_artifact(path, target=name, weights=driver.weights) for name in names
        )
        executables = {
            name: Executable(
                one.program,
                driver.threads,
                [other.executables[name].program for other in others],
            )
            for name, one in first.executables.items()
        }
        return executables, msgspec.convert(first.metadata, _Record)

    def _keep_plan(self) -> tuple[Announcement | None, str | None]:
        if self.after or not self.driver.quantization:
            return None, None
        announcement, plan = self.driver.quantization.saved()

        def write(path: Path) -> None:
            with replacing(path, durable=False) as temporary:
                temporary.write_bytes(plan)

        _PLANS.write(key := _key_of(plan), write)
        _PLANS.trim()
        return announcement, key


def _key_of(plan: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(plan)
