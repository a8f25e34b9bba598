"""Saving never loses, exposes or litters a user's files."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
import torch

import itc_mlir as itc
from itc_mlir.support.files import replacing

X = np.ones((1, 3), np.float32)


@pytest.fixture(scope="module")
def module():
    return itc.import_torch(torch.nn.Linear(3, 2).eval(), X)


@pytest.fixture(scope="module")
def fast(module):
    return itc.compile(module)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_files_get_the_usual_mode_and_keep_their_own(module, fast, tmp_path):
    def save_all():
        fast.save(tmp_path / "m.itc")
        itc.save(module, tmp_path / "m.mlir")
        itc.calibrate(module, [X]).save(tmp_path / "calibration")

    (tmp_path / "usual").touch()
    save_all()
    assert len(modes(tmp_path)) == 1
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    save_all()
    assert modes(tmp_path) == {0o640}


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(itc.FormatError, match="nothing reads it"), replacing(pipe):
        pass
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(pipe) as draft:
            draft.write_text("text")
        assert reader.read() == b"text"
    assert pipe.is_fifo()


def test_the_next_save_clears_up_after_a_killed_one_but_not_after_a_live_one(tmp_path):
    script = "import os, itc_mlir.support.files as f\nwith f.replacing('a'): os.kill(0, 9)"
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, start_new_session=True)
    assert killed.returncode == -signal.SIGKILL and any(tmp_path.iterdir())
    with replacing(tmp_path / "outer"), replacing(tmp_path / "inner"):
        pass
    assert sorted(os.listdir(tmp_path)) == ["inner", "outer"]


def test_only_our_own_header_is_replaced(fast, tmp_path):
    fast.save(tmp_path / "net.o")
    fast.save(tmp_path / "net.o")
    (tmp_path / "net.h").write_text("int mine;")
    with pytest.raises(itc.FormatError, match="ITC did not write it"):
        fast.save(tmp_path / "net.o")
    assert (tmp_path / "net.h").read_text() == "int mine;"


def test_the_suffix_says_what_is_written(fast, tmp_path):
    for name in ("m.onnx", "m.MLIR"):
        with pytest.raises(itc.InputError, match="another format"):
            fast.save(tmp_path / name)
    assert not any(tmp_path.iterdir())
    fast.save(tmp_path / "M.SO")
    assert (tmp_path / "M.SO").read_bytes().startswith(b"\x7fELF")


class Doubled(torch.nn.Module):
    def forward(self, x):
        return x * 2


def test_a_saved_model_names_no_folder(tmp_path):
    itc.save(itc.import_torch(Doubled().eval(), X), tmp_path / "m.mlir")
    assert '("test_files.py":' in (tmp_path / "m.mlir").read_text()
