import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.runtime.container import open_container

X = np.linspace(-1, 1, 600, dtype=np.float32)[None]


@pytest.fixture(scope="module")
def compiled():
    return itc.compile(torch.nn.Linear(600, 600).eval(), (X,))


@pytest.fixture
def path(compiled, tmp_path):
    compiled.save(tmp_path / "m.itc")
    return tmp_path / "m.itc"


def is_mapped(path):
    return str(path.resolve()) in Path("/proc/self/maps").read_text()


def flip(path, at):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(path, ns=(0, 0))  # The clock may not have moved since the file was saved.


def test_weights_are_aligned_in_the_file_until_the_model_is_dropped(compiled, path):
    loaded = load(path, mapped=True)
    np.testing.assert_array_equal(loaded(X), compiled(X))
    assert is_mapped(path)
    assert all(weight.ctypes.data % 64 == 0 for weight in loaded.executable.program.constants)
    del loaded
    assert not is_mapped(path)


@pytest.mark.parametrize("action", ["delete", "touch", "save over", "rename over"])
def test_what_leaves_the_bytes_alone_is_safe(compiled, path, action):
    loaded = load(path, mapped=True)
    {
        "delete": path.unlink,
        "touch": lambda: os.utime(path, ns=(0, 0)),
        "save over": lambda: compiled.save(path),
        "rename over": lambda: os.replace(shutil.copy(__file__, path.with_name("new")), path),
    }[action]()
    np.testing.assert_array_equal(loaded(X), compiled(X))


@pytest.mark.parametrize("write", [lambda p: p.write_bytes(b""), lambda p: flip(p, 500_000)])
def test_writing_into_the_file_is_an_error_unless_the_weights_are_private(compiled, path, write):
    mapped, private = load(path, mapped=True), load(path)
    write(path)
    for _ in range(2):
        with pytest.raises(itc.ExecutionError, match="was overwritten"):
            mapped(X)
    np.testing.assert_array_equal(private(X), compiled(X))


def test_by_default_a_model_outlives_a_copy_over_its_file(compiled, path):
    loaded = load(path)
    assert not is_mapped(path)
    itc.compile(torch.nn.Linear(600, 600).eval(), (X,)).save(other := path.with_name("other.itc"))
    shutil.copyfile(other, path)
    for model in loaded, pickle.loads(pickle.dumps(loaded)):
        np.testing.assert_array_equal(model(X), compiled(X))


def test_mapped_weights_and_the_zeros_between_blobs_are_checked(path):
    with open_container(path) as file:
        padded = next(blob for blob in map(file.blob, range(len(file))) if blob.zeros_before)
    for at in (500_000, padded.offset - 1):
        flip(path, at)
        with pytest.raises(itc.FormatError, match="checksum"):
            load(path, mapped=True)
        flip(path, at)
