import signal
import struct
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from support.c_programs import needs_qemu
from support.small_models import ROW, cnn, python, scaled, scaling

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.runtime import load
from itc_mlir.runtime.container import open_container, write_container
from itc_mlir.support.targets import host_target

VERSION_1 = Path(__file__).parent / "data/version_1.itc"
VERSION_2 = Path(__file__).parent / "data/version_2.itc"
Pair = namedtuple("Pair", "low high")


@pytest.fixture
def path(tmp_path):
    itc.compile(scaling()).save(tmp_path / "m.itc")
    return tmp_path / "m.itc"


@pytest.mark.parametrize("saved", [VERSION_1, VERSION_2])
def test_each_version_still_loads(saved):
    np.testing.assert_array_equal(load(saved)(ROW), scaled())


@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_runs_where_torch_and_xdsl_cannot_be_imported(quantize, tmp_path):
    model, x = cnn()
    fast = itc.compile(model, (x,), quantize=quantize, calibration=quantize and [x])
    fast.save(tmp_path / "m.itc")
    script = """
        import sys
        sys.modules.update(dict.fromkeys("torch xdsl scipy safetensors rich platformdirs".split()))
        import numpy as np, itc_mlir.runtime
        print(itc_mlir.runtime.load(sys.argv[1])(np.load(sys.argv[2])).tobytes().hex())
    """
    np.save(tmp_path / "x.npy", x)
    printed = python(script, tmp_path / "m.itc", tmp_path / "x.npy")
    assert printed.strip() == fast(x).numpy().tobytes().hex()


class Structured(torch.nn.Module):
    def forward(self, x, gain, extras, *, shift):
        y = x * gain + extras["a"][0] - shift
        return {"y": y, 3: [None, float("inf"), Pair(y.bfloat16(), y > 0)]}


def test_keeps_names_structure_and_variants(tmp_path):
    x, a, shift = ROW, ROW[::-1].copy(), np.float32([1])
    fast = itc.compile(Structured().eval(), (x, 2.0, {"a": [a]}), {"shift": shift})
    fast(x[:1], 2.0, {"a": [a[:1]]}, shift=shift)
    fast(x, 5.0, {"a": [a]}, shift=shift)
    fast.save(tmp_path / "m.itc")
    loaded = load(tmp_path / "m.itc")

    result, y = loaded(x, 2.0, {"a": [a]}, shift=shift), x * 2 + a - 1
    assert list(result) == ["y", 3] and result[3][:2] == [None, float("inf")]
    np.testing.assert_array_equal(result[3][2][0].astype(np.float32), y)
    np.testing.assert_array_equal(result[3][2][1], y > 0, strict=True)
    np.testing.assert_array_equal(loaded(x, a, shift)["y"], y)
    np.testing.assert_array_equal(loaded(shift=shift, extras={"a": [a[:1]]}, x=x[:1])["y"], y[:1])
    np.testing.assert_array_equal(loaded(x, 5.0, {"a": [a]}, shift)["y"], x * 5 + a - 1)
    for args, message in [
        ((x, 7.0, {"a": [a]}, shift), "gain was compiled in as 2.0, but is 7.0"),
        ((x, 2.0, {"b": [a]}, shift), r"extras must be a dict with the keys \['a'\]"),
        ((x.T, a, shift), r"must be float32\[2, 8\], not float32\[8, 2\]"),
        ((x, 2.0), "lacks the input extras, shift"),
    ]:
        with pytest.raises(itc.InputError, match=message):
            loaded(*args)


def test_keywords_out_of_order_cannot_be_given_by_position(tmp_path):
    class Difference(torch.nn.Module):
        def forward(self, left, right):
            return left - right

    itc.compile(Difference().eval(), (), {"right": ROW, "left": -ROW}).save(tmp_path / "m.itc")
    loaded = load(tmp_path / "m.itc")
    np.testing.assert_array_equal(loaded(left=3 * ROW, right=ROW), 2 * ROW)
    with pytest.raises(itc.InputError, match="pass right, left by name"):
        loaded(3 * ROW, ROW)


def test_output_of_transformers_becomes_a_dict(tmp_path):
    from transformers.modeling_outputs import BaseModelOutput

    class Model(torch.nn.Module):
        def forward(self, x):
            return BaseModelOutput(last_hidden_state=x + 1, attentions=(x * 2,))

    itc.compile(Model().eval(), (ROW,)).save(tmp_path / "m.itc")
    expected = {"last_hidden_state": ROW + 1, "attentions": (ROW * 2,)}
    np.testing.assert_equal(load(tmp_path / "m.itc")(ROW), expected)


def test_command_writes_several_targets_and_the_best_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    itc.save(scaling(), "m.mlir")
    assert main(["compile", "m.mlir", "--target", "neon,avx2,host", "-o", "m.itc"]) == 0
    assert load("m.itc").target == host_target().name
    np.testing.assert_array_equal(load("m.itc", target="avx2", threads=3)(ROW), scaled())
    with pytest.raises(itc.InputError, match="no code for 'neon-dot'"):
        load("m.itc", target="neon-dot")
    with pytest.raises(itc.UnsupportedError, match="lacks aarch64"):
        load("m.itc", target="neon")


@needs_qemu
def test_old_cpu_gets_an_error(tmp_path):
    itc.compile(scaling(), target=["avx512", "neon"]).save(tmp_path / "m.itc")
    script = """
        import sys, itc_mlir.runtime
        try: itc_mlir.runtime.load(sys.argv[1])
        except itc_mlir.UnsupportedError as error: print(error)
    """
    printed = python(script, tmp_path / "m.itc", prefix=["qemu-x86_64", "-cpu", "Haswell"])
    assert "for avx512 it lacks avx512f" in printed and "for neon it lacks aarch64" in printed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is corrupt: 1 bytes follow"),
        (lambda data: b"PK" + data, "is not an ITC artifact"),
        (lambda data: data[:8] + struct.pack("<I", 3) + data[12:], "version 3, which is newer"),
        (lambda data: data[:12] + b"\xff" * 4 + data[16:], "is corrupt"),
        (lambda data: data[:-9] + b"\xff" * 9, "is corrupt: the checksum"),
    ],
)
def test_damage_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(itc.FormatError, match=message):
        load(path)


@pytest.mark.parametrize("saved", [VERSION_1, VERSION_2])
def test_every_byte_is_checked_even_of_other_targets(saved, tmp_path):
    data, path = saved.read_bytes(), tmp_path / "m.itc"
    for at in [*range(100), *range(100, len(data), 37)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(itc.FormatError):
            load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"shape":[2,8]', b'"shape":[-2,8]'),
        (b'"shape":[2,8]', b'"shape":[' + b"1," * 40 + b"1]"),
        (b'"shape":[2,8]', b'"shape":[4000000000,4000000000]'),
        (b'"float32"', b'"object"'),
        (b'"arena_bytes":', b'"arena_bytes":99999999999999999999'),
        (b'"constants":[0', b'"constants":[77'),
        (b'"code":[', b'"code":[77'),
        (b'"metadata":', b'"metadata":' + b"[" * 100_000),
        (b'{"kind":"tensor"}', b'{"kind":"list"}'),
    ],
)
def test_hostile_header_with_a_true_checksum(path, old, new):
    with open_container(path) as file:
        header, blobs = file.header, [memoryview(file.read(n)) for n in range(len(file))]
    assert old in header
    write_container(path, header.replace(old, new), blobs)
    with pytest.raises(itc.FormatError, match="is corrupt"):
        load(path)


@pytest.mark.parametrize("name", ["absent.itc", "."])
def test_what_is_no_file_is_refused(name, tmp_path):
    with pytest.raises(itc.FormatError, match="cannot read"):
        load(tmp_path / name)


def test_small_loaded_model_outlives_its_file(path):
    loaded = load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(loaded(ROW), scaled())


SAVE_AGAIN = """
import resource, signal, sys
from itc_mlir.runtime.artifact import read_artifact, write_artifact
artifact = read_artifact(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_artifact(sys.argv[1], artifact)
"""


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_interrupted_save_leaves_the_earlier_file(path, handler):
    """At a limit on the size of files, a write fails or else its signal kills the process."""
    before = path.read_bytes()
    run = subprocess.run([sys.executable, "-c", SAVE_AGAIN, path, handler], capture_output=True)
    if handler == "SIG_DFL":
        assert run.returncode == -signal.SIGXFSZ
    else:
        assert b"FormatError: cannot write" in run.stderr
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
