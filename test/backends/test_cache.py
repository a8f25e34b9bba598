from pathlib import Path

import numpy as np
import pytest
from support.graphs import IMAGE, conv_bn_relu
from support.small_models import ROW, scaled, scaling

import itc_mlir as itc
from itc_mlir.backends import cache
from itc_mlir.compiler import driver


@pytest.fixture
def builds(monkeypatch):
    made, real = [], driver.compile_native
    monkeypatch.setattr(driver, "compile_native", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


def entries(folder):
    return sorted(Path(folder).rglob("*.itc"))


def test_only_an_unchanged_model_comes_from_the_cache(builds, monkeypatch, tmp_path):
    first = itc.compile(conv_bn_relu(), threads=1)(IMAGE)
    again = itc.compile(conv_bn_relu(), threads=1)
    np.testing.assert_array_equal(again(IMAGE), first)
    again.save(tmp_path / "model.o")
    assert len(builds) == 1
    assert not np.allclose(itc.compile(conv_bn_relu(seed=1), threads=1)(IMAGE), first)
    itc.compile(conv_bn_relu(), threads=2)
    itc.compile(conv_bn_relu(), threads=1, target="neon")
    itc.compile(conv_bn_relu(), threads=1, cache=False)
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another ITC")
    itc.compile(conv_bn_relu(), threads=1)
    assert len(builds) == 6


@pytest.mark.parametrize("damage", ["truncated", "changed", "another model's"])
def test_bad_entry_is_replaced(damage, builds, cache_folder):
    itc.compile(scaling())
    (entry,) = entries(cache_folder)
    good = entry.read_bytes()
    itc.compile(scaling(5.0))
    (other,) = set(entries(cache_folder)) - {entry}
    changed = good.replace(np.float32([3] * 7).tobytes(), bytes(28))
    entry.write_bytes({"truncated": good[:-9], "changed": changed}.get(damage, other.read_bytes()))
    np.testing.assert_array_equal(itc.compile(scaling())(ROW), scaled())
    assert len(builds) == 3 and entry.read_bytes() == good


def test_least_recently_used_entry_goes(builds, cache_folder, monkeypatch):
    itc.compile(scaling(1.0))
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * entries(cache_folder)[0].stat().st_size)
    for factor in (2.0, 1.0, 3.0, 1.0):
        itc.compile(scaling(factor))
    assert len(builds) == 3 and len(entries(cache_folder)) == 2


def test_unusable_folder_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ITC_CACHE_DIR", str(tmp_path / "file"))
    np.testing.assert_array_equal(itc.compile(scaling())(ROW), scaled())
