import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.small_models import cnn, python

import itc_mlir as itc
from itc_mlir.ir.storage import parse
from itc_mlir.runtime import load
from itc_mlir.runtime.threads import cgroup_quotas, thread_count

START = """
        import gc, os, sys, time
        from pathlib import Path
        import numpy as np
        from itc_mlir.runtime import load
        x = np.ones((1, 3, 48, 48), np.float32)
        def tasks(): return set(Path("/proc/self/task").iterdir())
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model, x = cnn(48)
    path = tmp_path_factory.mktemp("saved") / "m.itc"
    itc.compile(model, (x,), threads=3).save(path)
    return path


def test_calls_at_once_keep_their_own_results(path):
    models = [load(path, threads=threads) for threads in (1, 3, 16)]
    inputs = np.random.default_rng(0).standard_normal((7, 1, 3, 48, 48), np.float32)
    expected = [models[0](x).copy() for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: models[n % 3](inputs[n % 7]), range(420)))
    np.testing.assert_array_equal(results, expected * 60)


def test_call_releases_the_gil():
    """The kernel tells Python that it runs, then keeps reading the place for Python's answer."""
    module = parse("""
        func.func @main(%flags: memref<2xi8>) -> memref<1xi8> {
          %seen = memref.alloc() : memref<1xi8>
          kernel.launch @wait tasks 1(%flags, %seen) : (memref<2xi8>, memref<1xi8>)
          func.return %seen : memref<1xi8>
        }
        func.func private @wait(%task: index, %flags: memref<2xi8>, %seen: memref<1xi8>) {
          %one = arith.constant 1 : index
          %yes = arith.constant 1 : i8
          memref.store %yes, %flags[%task] : memref<2xi8>
          %rounds = arith.constant 1000000000 : index
          scf.for %i = %task to %rounds step %one {
            %now = memref.load %flags[%one] : memref<2xi8>
            memref.store %now, %seen[%task] : memref<1xi8>
          }
          func.return
        }""")
    fast, flags, results = itc.compile(module), np.zeros(2, np.int8), []
    caller = threading.Thread(target=lambda: results.append(fast(flags)))
    caller.start()
    while not flags[0] and caller.is_alive():
        pass
    flags[1] = 7
    caller.join()
    assert results == [7]


def test_model_works_after_fork(path):
    script = """
        import threading
        model = load(sys.argv[1], threads=3)
        expected, stop = model(x), threading.Event()
        def keep_busy():
            while not stop.is_set(): model(x)
        (busy := threading.Thread(target=keep_busy)).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                same = (model(x) == expected).all() and len(tasks()) == 3
                del model
                gc.collect()
                os._exit(0 if same else 1)
            print(os.waitpid(child, 0)[1], (model(x) == expected).all())
        stop.set()
    """
    assert python(START + script, path) == "0 True\n" * 10


def test_calls_and_loads_leak_nothing(path):
    script = """
        def usage():
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            maps = Path("/proc/self/maps").read_text().count("\\n")
            return np.array([pages * 4096, len(tasks()), len(os.listdir("/proc/self/fd")), maps])
        for _ in range(200): load(sys.argv[1], threads=3)(x)
        before = usage()
        for _ in range(200): load(sys.argv[1], threads=3)(x)
        print(*usage() - before)
        model = load(sys.argv[1], threads=2)
        model(x)
        before = usage()
        for _ in range(10_000): model(x)
        print(*usage() - before)
    """
    for line in python(START + script, path).splitlines():
        memory, threads, files, mappings = map(int, line.split())
        assert memory < 300_000 and threads <= 0 and files == 0 and mappings < 10


def test_idle_workers_sleep(path):
    script = """
        before, model = tasks(), load(sys.argv[1], threads=3)
        model(x)
        def states(): return [(t / "stat").read_text().split()[2] for t in tasks() - before]
        def runs(): return [(t / "status").read_text().splitlines()[-2:] for t in tasks() - before]
        while states() != ["S", "S"]: time.sleep(0.05)
        time.sleep(0.1)
        switches = runs()
        time.sleep(0.3)
        print(states(), runs() == switches)
    """
    assert python(START + script, path) == "['S', 'S'] True\n"


def test_default_follows_affinity(path):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert thread_count(None) == load(path).executable.threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        ("0::/a", {}, []),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [2],
        ),
    ],
)
def test_container_quotas(membership, files, quotas, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path / "membership", tmp_path)) == quotas


def test_default_follows_the_quota(monkeypatch):
    monkeypatch.setattr("itc_mlir.runtime.threads.cgroup_quotas", lambda *paths: [64, 1])
    assert thread_count(None) == 1


def test_pytorchs_setting_is_followed_at_each_call_unless_threads_are_given(path, monkeypatch):
    following, given = load(path).executable, load(path, threads=2).executable
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert (following.threads, given.threads) == (1, 2)


@pytest.mark.parametrize("setting", ["1", " 1,4"])
def test_omp_num_threads_is_followed_without_torch(path, setting):
    script = f"import itc_mlir.runtime as r; assert r.load({str(path)!r}).executable.threads == 1"
    environment = os.environ | {"OMP_NUM_THREADS": setting}
    assert subprocess.call([sys.executable, "-c", script], env=environment) == 0
