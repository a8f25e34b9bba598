"""Every way to run a PyTorch model through ITC. Each takes a model and inputs, and gives arrays."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import itc_mlir as itc
from itc_mlir.support.arrays import as_array
from itc_mlir.support.targets import missing_features, resolve_target


def interpreted(model, inputs):
    module = itc.import_torch(model, inputs)
    itc.run_pipeline(module, "default-pipeline")
    return itc.interpret(module, *inputs)


def linalg(model, inputs):
    module = itc.import_torch(model, inputs)
    itc.run_pipeline(module, "default-pipeline,convert-itc-to-linalg")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlir")
        itc.save(module, path)
        return itc.interpret(itc.load(path), *inputs)


def native(model, inputs, target=None):
    if missing := missing_features(resolve_target(target)):
        pytest.skip(f"this CPU lacks {missing}")
    fast = itc.compile(model, inputs, target=target, threads=2, verify=False)
    return [as_array(tensor) for tensor in tree_leaves(fast(*inputs))]


NATIVE_PATHS = {"native": native, "avx2": partial(native, target="avx2")}
PATHS = {"itc": interpreted, "linalg": linalg, **NATIVE_PATHS}


def assert_matches_eager(path, model, inputs):
    """The same shapes and dtypes, the same integers, close floats, and NaN in the same places."""
    with torch.no_grad():
        expected = [as_array(tensor) for tensor in tree_leaves(model(*inputs))]
    for got, wanted in zip(PATHS[path](model, inputs), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
