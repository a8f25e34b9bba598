"""Running exported MLIR through the real mlir-opt and IREE."""

import shutil
import subprocess

import numpy as np
import pytest

from itc_mlir.dialects.module import input_types, output_types
from itc_mlir.dialects.types import F64, dtype_of
from itc_mlir.lowering.linalg.builder import signless_array
from itc_mlir.support.arrays import as_array

MLIR_OPT = "mlir-opt-22"

needs_mlir_opt = pytest.mark.skipif(not shutil.which(MLIR_OPT), reason=f"{MLIR_OPT} is missing")


def mlir_opt(path, *flags):
    """Have mlir-opt verify the file and print it again, and give the new file."""
    printed = path.with_suffix(".printed.mlir")
    run = subprocess.run([MLIR_OPT, *flags, path, "-o", printed], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:2000]
    return printed


def run_in_iree(path, module, *inputs):
    """Compile and call the export of `module`, which says how callers read the signless types."""
    compiler, runtime = pytest.importorskip("iree.compiler"), pytest.importorskip("iree.runtime")
    flags = ["--iree-llvmcpu-target-cpu=host"]
    if F64 in map(dtype_of, input_types(module) + output_types(module)):
        flags.append("--iree-input-demote-f64-to-f32=false")
    binary = compiler.compile_file(str(path), target_backends=["llvm-cpu"], extra_args=flags)
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main
    results = main(*(signless_array(np.array(as_array(x), order="C")) for x in inputs))
    results = results if isinstance(results, tuple | list) else (results,)
    return tuple(
        result.to_host().astype(dtype_of(type_))
        for result, type_ in zip(results, output_types(module), strict=True)
    )
