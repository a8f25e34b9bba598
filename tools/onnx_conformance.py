"""ONNX's own operator tests on plain tensors, without the expanded ones.

python -m tools.onnx_conformance [--interpret] [--verbose] [PATTERN]
"""

import argparse
import re
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import itc_mlir as itc

_SHAPE_INPUTS = {
    "AffineGrid": [1],
    "CenterCropPad": [1],
    "ConstantOfShape": [0],
    "Col2Im": [1, 2],
    "DFT": [1, 2],
    "Dropout": [1, 2],
    "MaxUnpool": [2],
    "MelWeightMatrix": [0, 1, 2, 3, 4],
    "STFT": [1, 3],
    "Loop": [0, 1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Resize": [2, 3],
    "Slice": [1, 2, 3, 4],
    **{f"{kind}Window": [0] for kind in ("Blackman", "Hamming", "Hann")},
    **{
        name: [1]
        for name in ("CumProd", "CumSum", "Expand", "OneHot", "Reshape", "Split", "Unpack")
    },
    **{name: [1] for name in ("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample")},
}
"""The inputs that give a shape or an axis, which a real file has as initializers."""
_HALF_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
"""The expected values were rounded after every step, whereas ITC rounds once."""


@cache
def cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        every: list[Any] = collect_testcases()  # pyright: ignore[reportCallIssue]
    return {case.name: case for case in every if "expanded" not in case.name and _is_plain(case)}


def _is_plain(case: Any) -> bool:
    """Bernoulli's expected values are one draw, which no runtime is meant to repeat."""
    graph = case.model.graph
    return "bernoulli" not in case.name and all(
        one.type.HasField("tensor_type") for one in (*graph.input, *graph.output)
    )


def _array(value: Any) -> Any:
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def outcome(case: Any, folder: Path, interpret: bool) -> tuple[str, str]:
    """One of right, refused and wrong, with the reason."""
    model, (given, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    inputs = {one.name: _array(x) for one, x in zip(model.graph.input, given, strict=True)}
    for node in model.graph.node:
        places = [1] if node.op_type.startswith("Reduce") else _SHAPE_INPUTS.get(node.op_type, [])
        for name in (name for place, name in enumerate(node.input) if place in places):
            if name in inputs:
                model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    onnx.save(model, path := folder / "case.onnx")
    try:
        module = itc.import_onnx(path)
        if interpret:
            results = itc.interpret(module, *inputs.values())
        else:
            results = itc.compile(module, threads=1, cache=False, verify=False)(*inputs.values())
    except itc.UnsupportedError as error:
        return "refused", " ".join(str(error).split())
    results = results if isinstance(results, tuple) else (results,)
    for got, wanted in zip(results, map(_array, expected), strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return "wrong", f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
        if not _is_close(got, wanted, case):
            return "wrong", f"{got.reshape(-1)[:8]} is not {wanted.reshape(-1)[:8]}"
    return "right", ""


def _is_close(got: Any, wanted: Any, case: Any) -> bool:
    if "float" not in wanted.dtype.name:
        return np.array_equal(got, wanted)
    half = _HALF_TOLERANCES.get(wanted.dtype.name, 0)
    tolerances = max(case.rtol, half), max(case.atol, half, 1e-6)
    return np.allclose(got.astype(float), wanted.astype(float), *tolerances, equal_nan=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the tests' names")
    parser.add_argument("--interpret", action="store_true", help="in place of native code")
    parser.add_argument("--verbose", action="store_true", help="also list what is refused")
    options, counts = parser.parse_args(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases().items():
            if re.search(options.pattern, name):
                verdict, reason = outcome(case, Path(folder), options.interpret)
                counts[verdict] += 1
                if verdict == "wrong" or (verdict == "refused" and options.verbose):
                    print(f"{verdict} {name}: {reason}")
    print(f"{dict(counts)}: {counts['right'] / counts.total():.1%} are right")
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
