"""A compiled model is right whatever goes on around it: changes, threads, forks and hosts."""

import copy
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support.field_cases import Net
from support.language_models import tiny_model, tokens
from torch import nn
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.cli.language_models import read_text
from itc_mlir.importers.torch.loading import hub_model
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support import targets

R = torch.randn
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def changeable():
    parts = {"gain": 2.0, "act": nn.ReLU(), "held": [R(3)]}
    return Net(lambda m, x: m.act(x) * m.gain + m.held[0], **parts).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "gain", 3.0),
        lambda m: setattr(m, "act", nn.Tanh().eval()),
        lambda m: m.act.register_forward_hook(lambda *given: given[2] + 1),
        lambda m: m.held.insert(0, R(3)),
    ],
)
def test_new_shapes_get_the_model_that_was_compiled(change):
    model, x = changeable(), R(4, 3)
    fast, expected = itc.compile(model, x[:2]), model(x)
    change(model)
    assert_close(fast(x), expected)


def test_a_change_that_reaches_the_copy_is_refused():
    model, settings = changeable(), {"shift": 0}
    model.act.register_forward_hook(lambda *given: given[2] + settings["shift"])
    fast = itc.compile(model, R(2, 3))
    settings["shift"] = 1
    with pytest.raises(itc.InputError, match="result on the example has changed"):
        fast(R(4, 3))
    model.held[0].add_(1)
    with pytest.raises(itc.InputError, match="weights have changed"):
        fast(R(4, 3))


def test_another_thread_runs_the_model_and_logs_during_a_trace(caplog):
    x, results = R(2, 3), []

    def elsewhere():
        logging.getLogger("server").warning("served")
        results.append(model(x))

    def run(m, x):
        if type(x) is not torch.Tensor:
            (thread := threading.Thread(target=elsewhere)).start()
            thread.join()
        return m.layer(x)

    model = Net(lambda m, x: run(m, x), layer=nn.Linear(3, 3)).eval()
    assert_close([itc.compile(model, x, cache=False)(x)], results)
    assert "served" in caplog.text


def test_a_child_that_is_forked_during_a_compile_can_compile():
    tracing = threading.Event()
    slow = Net(lambda _, x: tracing.set() or time.sleep(0.3) or x + 1).eval()
    (thread := threading.Thread(target=itc.compile, args=(slow, R(2)))).start()
    tracing.wait()
    child = multiprocessing.get_context("fork").Process(
        target=itc.compile, args=(nn.ReLU().eval(), R(2)), daemon=True
    )
    child.start()
    child.join(120)
    thread.join()
    assert child.exitcode == 0


@pytest.fixture(scope="module")
def llm():
    return itc.compile_llm(tiny_model("gpt2", n_layer=1), max_length=16)


def test_a_language_model_can_be_pickled_and_copied(llm):
    for other in (pickle.loads(pickle.dumps(llm)), copy.deepcopy(llm)):
        assert_close(other.generate(tokens(3), 4), llm.generate(tokens(3), 4))


def test_a_child_that_is_forked_during_generation_can_generate(llm):
    child = multiprocessing.get_context("fork").Process(
        target=llm.generate, args=(tokens(3), 2), daemon=True
    )
    next(stream := llm.stream(tokens(3), 4))
    with llm._conversations.lock, llm._conversations.scheduler._changed:
        child.start()
    stream.close()
    child.join(60)
    assert child.exitcode == 0


def test_workers_flush_to_zero_as_the_caller_does():
    x = torch.full((1 << 21,), 1e-30)
    fast = itc.compile(Net(lambda _, x: x * 1e-10).eval(), x, threads=np.int64(2))
    for flushes in (False, True, False):
        torch.set_flush_denormal(flushes)
        try:
            results = [fast(x) for _ in range(5)]
        finally:
            torch.set_flush_denormal(False)
        assert all(((y.view(torch.int32) == 0) == flushes).all() for y in results)


@pytest.mark.parametrize("options", [(3, 2, 1, 1), (2, 3, 0, 0), (3, 2, 0, 0, 2, True, 2)])
def test_a_nan_reaches_what_it_does_in_a_transposed_convolution(options):
    model, x = nn.ConvTranspose2d(2, 4, *options).eval(), R(1, 2, 5, 6)
    x[0, 1, 2, 3] = torch.nan
    assert_close(itc.compile(model, x, verify=False)(x), model(x), equal_nan=True)


def python(script, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_openmps_binding_takes_no_cpu_away():
    script = "import torch, itc_mlir.runtime.threads as t; print(len(t._usable_cpus()))"
    assert int(python(script, OMP_PROC_BIND="true")) >= thread_count(None)


def test_loading_says_so_where_code_may_not_be_written(tmp_path):
    itc.compile(nn.ReLU().eval(), R(2)).save(path := tmp_path / "m.itc")
    printed = python(f"""
import ctypes, itc_mlir as itc, itc_mlir.runtime.model
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
    print("absent")
try:
    itc.runtime.load({str(path)!r})
except itc.UnsupportedError as error:
    print(error)
""")
    if "absent" in printed:
        pytest.skip("this kernel cannot deny it")
    assert "may not make memory executable" in printed


def test_the_passes_need_nothing_of_unix():
    printed = python("""
import os, sys, numpy, llvmlite.binding, xdsl.parser
del os.register_at_fork, os.sched_getaffinity
sys.modules["fcntl"] = sys.modules["resource"] = None
import itc_mlir as itc, itc_mlir.cli.opt, itc_mlir.ir.interpreter
import itc_mlir.runtime, itc_mlir.support.targets
sys.platform = "win32"
try:
    itc.support.targets.host_target()
except itc.UnsupportedError as error:
    print(error)
""")
    assert "native code runs on Linux" in printed


def test_a_cache_without_ways_keeps_the_default(tmp_path, monkeypatch):
    (folder := tmp_path / "index0").mkdir()
    figures = {"level": 1, "type": "Data", "size": "48K", "ways_of_associativity": 0}
    for name, figure in figures.items():
        (folder / name).write_text(f"{figure}\n")
    monkeypatch.setattr(targets, "_CACHES", tmp_path)
    assert targets._host_caches() == {"l1_bytes": 48 * 1024}


def test_the_dot_product_is_read_from_the_kernel(monkeypatch):
    monkeypatch.setattr(targets.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: {"neon": True})
    for bits, missing in ((1 << 20 | 2, []), (2, ["dotprod"])):
        monkeypatch.setattr(targets.ctypes.CDLL, "getauxval", lambda *_, b=bits: b, raising=False)
        assert targets.missing_features(targets.TARGETS["neon-dot"]) == missing


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    model = tiny_model("gpt2")
    weights = {name: x for name, x in model.state_dict().items() if "h.1.mlp" not in name}
    model.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(itc.FormatError, match=r"lacks 4 of the weights.*h\.1\.mlp"):
        hub_model(str(tmp_path))


def test_a_text_file_loses_its_mark_and_must_hold_text(tmp_path):
    (path := tmp_path / "text").write_text("one", "utf-8-sig")
    assert read_text(path) == "one"
    path.write_text("\r\n", "utf-8-sig")
    with pytest.raises(itc.InputError, match="is empty"):
        read_text(path)


def test_a_huge_result_is_refused():
    with pytest.raises(itc.UnsupportedError, match="past the limit"):
        itc.compile(Net(lambda _, x: x.expand(1 << 35)).eval(), R(1))


def test_hints_name_the_cure():
    with pytest.raises(
        itc.UnsupportedError, match=r"key-value cache.*\nhint: pass use_cache=False"
    ):
        itc.compile(tiny_model("gpt2", n_layer=1), tokens(3))
    with pytest.raises(itc.MismatchError, match="topk has a tie"):
        itc.compile(Net(lambda _, x: x.topk(40).indices).eval(), torch.ones(50))
