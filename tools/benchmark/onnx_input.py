"""Time what ITC compiles from an ONNX file, beside ONNX Runtime and the compile from PyTorch.

python -m tools.benchmark.onnx_input
"""

import argparse
from functools import partial

import itc_mlir as itc
from itc_mlir.compiler.onnx_runtime import runtime_call
from tools.benchmark.conversion import peer_file
from tools.benchmark.linalg import THREADS, Call, report
from tools.workloads import WORKLOADS


def _calls(name: str, precision: str) -> dict[str, Call]:
    workload = WORKLOADS[name]
    example, path = workload.example(), peer_file("onnxruntime", workload, precision)
    module, inputs = itc.import_onnx(path), [x.numpy() for x in example]
    theirs = runtime_call(str(path), module, inputs, THREADS)
    assert theirs is not None
    direct = itc.compile(workload.model(), example, threads=THREADS)
    return {
        "ITC from PyTorch, fp32": partial(direct, *inputs),
        "ITC from the file": partial(itc.compile(module, threads=THREADS), *inputs),
        "ONNX Runtime": lambda: theirs[0]()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.onnx_input", description=__doc__)
    parser.add_argument("-w", dest="workloads", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("-p", dest="precisions", nargs="*", default=["fp32", "int8"])
    options = parser.parse_args()
    for name in options.workloads:
        for precision in options.precisions:
            report(f"{name}, {precision} file", _calls(name, precision))


if __name__ == "__main__":
    main()
