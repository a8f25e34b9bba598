import json

import numpy as np
import pytest
import torch

import itc_mlir as itc
from itc_mlir.compiler.backend import search


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ITC_CACHE_DIR", str(tmp_path))
    return tmp_path


def searched():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(40, 70).eval(), torch.randn(30, 40)
    got = itc.compile(model, (x,), search=True)(x)
    np.testing.assert_allclose(got, model(x).detach(), rtol=1e-4, atol=1e-4)


def test_measures_once_and_then_reads_the_cache(cache, monkeypatch):
    searched()
    (path,) = cache.rglob("tilings-*.json")
    (answer,) = json.loads(path.read_text()).values()
    assert answer.startswith("Tiling(")
    monkeypatch.setattr(search, "measure", lambda trials: pytest.fail("measured again"))
    searched()


def test_damaged_cache_is_named(cache):
    searched()
    (path,) = cache.rglob("tilings-*.json")
    path.write_text("{")
    with pytest.raises(itc.ItcError, match=path.name):
        searched()
