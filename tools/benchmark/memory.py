"""The resident memory that a loaded model adds to a process of its own."""

import ctypes
import gc
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil

from tools.benchmark.runtimes import LOADERS

_LIBRARIES = {"itc": "itc_mlir.runtime", "openvino": "openvino", "onnxruntime": "onnxruntime"}


def resident_megabytes(
    engine: str, path: Path, arrays: Sequence[np.ndarray], threads: int
) -> float:
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, *arrays)
        command = [sys.executable, "-m", __name__, engine, str(path), str(inputs), str(threads)]
        return float(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def _settled_bytes() -> int:
    gc.collect()
    # What an engine has freed does not count, whether or not the C library still holds it.
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def _measure(engine: str, path: str, inputs: str, threads: str) -> float:
    import_module(_LIBRARIES[engine])
    arrays = list(np.load(inputs).values())
    before = _settled_bytes()
    run = LOADERS[engine](Path(path), int(threads))
    for _ in range(3):
        run(*arrays)
    return (_settled_bytes() - before) / 1e6


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
