"""For each format, how to read a file, and valid files to start from. Nothing read is ever run."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from itc_mlir.analysis.profiling.qnn_files import read_qnn
from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.dialects.module import is_at_loop_stage
from itc_mlir.exporters.encodings.ranges import read_ranges
from itc_mlir.exporters.encodings.reading import read_encodings
from itc_mlir.ir import storage
from itc_mlir.runtime.artifact import read_artifact
from itc_mlir.runtime.container import open_container, write_container
from itc_mlir.runtime.loading import loaded_object
from itc_mlir.support.errors import ItcError
from itc_mlir.transforms.quantization.recipe import PRESETS, Recipe

_TESTS = Path(__file__).parents[2] / "test"
_ARTIFACT = _TESTS / "runtime/data/version_1.itc"
_LONGEST_SEED = 6000


@dataclass(frozen=True)
class Reader:
    read: Callable[[Path], object]
    seeds: Callable[[Path], Iterable[bytes]]
    """It may use the path for a file of its own."""


def _lit_modules(folder: str) -> Iterable[bytes]:
    for file in sorted((_TESTS / "filecheck" / folder).rglob("*.mlir")):
        for chunk in file.read_bytes().split(b"// -----"):
            lines = (line for line in chunk.splitlines(True) if not line.strip().startswith(b"//"))
            if len(text := b"".join(lines)) <= _LONGEST_SEED:
                yield text


def _seed_files(pattern: str) -> Callable[[Path], Iterable[bytes]]:
    return lambda _: map(Path.read_bytes, sorted(Path(__file__).with_name("seeds").glob(pattern)))


def _read_and_print(path: Path) -> None:
    storage.print_module(storage.load(path), io.StringIO())


def _compile_kernels(path: Path) -> None:
    if is_at_loop_stage(module := storage.load(path)):
        for target in ("avx2", "avx512-vnni", "neon-dot"):
            try:
                compile_native(module, target=target, threads=1)
            except ItcError as error:
                raise AssertionError("loading must refuse this, and give its line") from error


def _load_unlinked(path: Path) -> None:
    loaded_object(read_artifact(path), path)


def _header_and_blobs() -> tuple[bytes, list[memoryview]]:
    with open_container(_ARTIFACT) as file:
        return file.header, [memoryview(file.read(number)) for number in range(len(file))]


def _load_with_header(path: Path) -> None:
    """With true checksums, which random changes to a whole file never get past."""
    write_container(path, path.read_bytes(), _header_and_blobs()[1])
    _load_unlinked(path)


def _recipes(path: Path) -> Iterable[bytes]:
    for preset, rules in PRESETS.items():
        Recipe(preset, [*rules, {"module": "head.*", "float": True, "reason": "why"}]).save(path)
        yield path.read_bytes()


READERS = {
    "mlir": Reader(_read_and_print, lambda _: _lit_modules("")),
    "kernels": Reader(_compile_kernels, lambda _: _lit_modules("lowering/kernels")),
    "artifact": Reader(_load_unlinked, lambda _: [_ARTIFACT.read_bytes()]),
    "artifact-header": Reader(_load_with_header, lambda _: [_header_and_blobs()[0]]),
    "recipe": Reader(Recipe.load, _recipes),
    "encodings": Reader(read_encodings, _seed_files("encodings*")),
    "ranges": Reader(read_ranges, _seed_files("ranges*")),
    "qnn": Reader(read_qnn, _seed_files("qnn*")),
}
