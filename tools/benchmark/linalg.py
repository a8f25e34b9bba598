"""Time what ITC compiles from linalg beside the direct compile, and IREE on the export.

python -m tools.benchmark.linalg
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import itc_mlir as itc
from itc_mlir.ir.storage import parse
from itc_mlir.support.metrics import centred_sqnr
from itc_mlir.support.timing import median_latencies
from tools.workloads import WORKLOADS

_SECONDS, THREADS = 3, 2
_FLAGS = {
    "canonicalized": ["--canonicalize", "--cse"],
    "generalized": ["--canonicalize", "--cse", "--linalg-generalize-named-ops"],
    "fused": ["--linalg-fuse-elementwise-ops"],
}
_SHAPES = ((1, 1.0), (2, 0.6), (3, 0.3))
"""A batch, and the part of the example that each sample keeps."""
_START = """
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !t
  %start = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
"""
_OPERANDS = "ins(%a, %b : !t, !t) outs(%start : !t)"
_PRODUCTS = {
    "itc.matmul": "%y = itc.matmul %a, %b : (!t, !t) -> !t",
    "linalg.matmul": f"{_START} %y = linalg.matmul {_OPERANDS} -> !t",
    "linalg.batch_matmul": f"{_START} %y = linalg.batch_matmul {_OPERANDS} -> !t",
    "linalg.generic": f"""{_START}
      %y = linalg.generic {{
        indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (k, j)>,
                         affine_map<(i, j, k) -> (i, j)>],
        iterator_types = ["parallel", "parallel", "reduction"]}} {_OPERANDS} {{
      ^bb0(%left: f32, %right: f32, %sum: f32):
        %product = arith.mulf %left, %right : f32
        %next = arith.addf %sum, %product : f32
        linalg.yield %next : f32
      }} -> !t""",
}
Call = Callable[[], np.ndarray]


def _product(name: str) -> Call:
    shape = (1, 512, 512) if "batch" in name else (512, 512)
    text = f"""!t = tensor<{"x".join(map(str, shape))}xf32>
      func.func @main(%a: !t, %b: !t) -> !t {{ {_PRODUCTS[name]}\n return %y : !t }}"""
    a, b = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return partial(itc.compile(parse(text), threads=THREADS), a, b)


def _iree(path: Path) -> Callable[..., np.ndarray]:
    import iree.compiler
    import iree.runtime

    flags = ["--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_file(str(path), target_backends=["llvm-cpu"], extra_args=flags)
    main = iree.runtime.load_vm_flatbuffer(binary, driver="local-task").main
    return lambda *inputs: main(*inputs).to_host()


def _race(name: str, options: argparse.Namespace, folder: Path) -> None:
    model, example = WORKLOADS[name].model(), WORKLOADS[name].example()
    module = itc.import_torch(model, example, dynamic=options.dynamic)
    itc.export(module, exported := folder / "export.mlir")
    modules = {"direct": module}
    for form in options.forms:
        command = ["mlir-opt-22", *_FLAGS[form], exported, "-o", folder / "printed.mlir"]
        subprocess.run(command, check=True)
        modules[form] = itc.load(folder / "printed.mlir")
    runs = {form: itc.compile(one, threads=THREADS) for form, one in modules.items()}
    for path in [] if options.iree is None else [exported, *options.iree]:
        runs[f"IREE on {path.name}"] = _iree(path)
    for batch, part in _SHAPES if options.dynamic else _SHAPES[:1]:
        inputs = [_resized(x.numpy(), batch, part) for x in example]
        report(
            f"{name} at {inputs[0].shape}",
            {form: partial(run, *inputs) for form, run in runs.items()},
        )


def _resized(x: np.ndarray, batch: int, part: float) -> np.ndarray:
    """With a part of its tokens, or of its height and width."""
    kept = [slice(int(part * extent)) for extent in x.shape[-2 if x.ndim > 2 else -1 :]]
    return np.concatenate([x[..., *kept]] * batch)


def report(title: str, calls: Mapping[str, Call]) -> None:
    """Each row is compared with the first."""
    seconds, first = median_latencies(calls, _SECONDS), next(iter(calls))
    expected = calls[first]()
    print(title)
    for name, call in calls.items():
        agreement = centred_sqnr(expected, call().reshape(expected.shape))
        ratio = seconds[name] / seconds[first]
        print(f"  {name:24} {1e3 * seconds[name]:9.2f} ms {ratio:7.2f}x {agreement:5.0f} dB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.linalg", description=__doc__)
    parser.add_argument("-w", dest="workloads", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--forms", nargs="*", choices=_FLAGS, default=[*_FLAGS])
    parser.add_argument(
        "--iree", nargs="*", type=Path, metavar="FILE", help="also run IREE, on these exports too"
    )
    parser.add_argument("--dynamic", action="store_true", default=None, help="let the sizes vary")
    options = parser.parse_args()
    report("512 x 512 x 512", {name: _product(name) for name in _PRODUCTS})
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            _race(name, options, Path(folder))


if __name__ == "__main__":
    main()
