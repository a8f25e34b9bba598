"""Object code for each distinct kernel: from the disk cache, or generated and compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import xxhash

from itc_mlir.compiler.backend.workers import shared, start_workers
from itc_mlir.lowering.kernels.plan import Kernel
from itc_mlir.lowering.kernels.spec import KernelSpec
from itc_mlir.lowering.llvm.assembly import LlvmKernel, llvm_kernel, object_code
from itc_mlir.support.cache import Shelf, cache_key
from itc_mlir.support.files import replacing
from itc_mlir.support.progress import progress
from itc_mlir.support.targets import Target

_SHELF = Shelf("kernels", ".kernel", most_bytes=512 << 20, most_files=10_000)
_KERNELS_PER_WORKER = 12
"""Fewer are built before a worker is ready."""
_CHECKSUM_BYTES = 16


class KernelObject(msgspec.Struct, frozen=True):
    code: bytes
    llvm: LlvmKernel


@contextmanager
def building(
    kernels: Sequence[Kernel], target: Target, cache: bool
) -> Iterator[Callable[[], dict[Kernel, KernelObject]]]:
    """Workers start on the kernels at once. The function that this gives finishes them."""
    specs = [kernel for kernel in kernels if isinstance(kernel, KernelSpec)]
    keys = {spec: cache_key(spec.digest, target) for spec in specs} if cache else {}
    built: dict[Kernel, KernelObject] = {
        spec: found for spec, key in keys.items() if (found := _SHELF.read(key, _read))
    }
    missing = [spec for spec in specs if spec not in built]
    start_workers(len(missing) // _KERNELS_PER_WORKER)

    def finish() -> dict[Kernel, KernelObject]:
        with progress("Building kernels", len(missing)) as advance:
            for spec, made in zip(missing, results, strict=True):
                built[spec] = made
                if cache:
                    _SHELF.write(keys[spec], partial(_write, made))
                advance()
        if cache and missing:
            _SHELF.trim()
        return built | {k: _build(k, target) for k in kernels if k not in built}

    with shared([partial(_build, spec, target) for spec in missing]) as results:
        yield finish


def _build(kernel: Kernel, target: Target) -> KernelObject:
    llvm = llvm_kernel(kernel.generate() if isinstance(kernel, KernelSpec) else kernel, target)
    return KernelObject(object_code(llvm.module(target), target), llvm)


def _write(made: KernelObject, path: Path) -> None:
    data = msgspec.msgpack.encode(made)
    # The checksum finds what a power cut leaves, which is cheaper than a sync for each kernel.
    with replacing(path, durable=False) as temporary:
        temporary.write_bytes(xxhash.xxh3_128_digest(data) + data)


def _read(path: Path) -> KernelObject | None:
    stored = path.read_bytes()
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    is_whole = xxhash.xxh3_128_digest(data) == checksum
    return msgspec.msgpack.decode(data, type=KernelObject) if is_whole else None
