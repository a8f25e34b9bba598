import gc
import os
import shutil
from collections import defaultdict

import pytest
from support.rotation import quick_cases, sample_of

SAMPLE = pytest.StashKey[int]()

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core, on which PyTorch's spinning threads would fight.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["ITC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_progress_lines(monkeypatch):
    """What a test finds on stderr must not depend on how long it takes."""
    monkeypatch.setattr("itc_mlir.support.progress._LOG_PATIENCE", 3600)


@pytest.fixture(autouse=True)
def cache_folder(_session_cache):
    """Emptied after each test, since some change what the compiler does."""
    yield os.environ["ITC_CACHE_DIR"]
    shutil.rmtree(os.environ["ITC_CACHE_DIR"], ignore_errors=True)


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        metavar="SEED",
        help="which cases of the tests marked `sampled` are quick; by default the commit decides",
    )


def pytest_configure(config):
    sample = getattr(config, "workerinput", {}).get("sample", config.getoption("sample"))
    config.stash[SAMPLE] = sample_of(config.rootpath) if sample is None else sample


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """xdist's workers must collect the same tests, even if a commit is made while they start."""
    node.workerinput["sample"] = node.config.stash[SAMPLE]


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"To repeat this choice of cases: --sample={config.stash[SAMPLE]}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(n)`, one case in `n` is quick and the rest are slow."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            cases[item.function, *marker.args].append(item)
    for (_, every), members in cases.items():
        quick = quick_cases([item.name for item in members], every, config.stash[SAMPLE])
        for item in members:
            if item.name not in quick:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Every full pass of the garbage collector would visit all the tests, and all of PyTorch."""
    gc.freeze()


@pytest.fixture
def runs(monkeypatch):
    """The executable of each native call."""
    from itc_mlir.runtime.executable import Executable

    seen, run = [], Executable.run
    monkeypatch.setattr(
        Executable, "run", lambda self, *args: seen.append(self) or run(self, *args)
    )
    return seen


@pytest.fixture
def compiles(monkeypatch):
    """An item for each compile, even one that the disk cache answers."""
    from itc_mlir.pytorch.warm_start.entry import Entry

    seen, recall = [], Entry.recall
    monkeypatch.setattr(Entry, "recall", lambda *args: seen.append(1) or recall(*args))
    return seen
