import gc
import math
import os
import shutil
import zlib
from collections import defaultdict

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core, on which PyTorch's spinning threads would fight.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["ITC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_folder(_session_cache):
    """Emptied after each test, since some change what the compiler does."""
    yield os.environ["ITC_CACHE_DIR"]
    shutil.rmtree(os.environ["ITC_CACHE_DIR"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, the same one case in `n` is quick and the rest are slow."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            cases[item.function, *marker.args].append(item)
    for (_, every), members in cases.items():
        # Not by position, which would keep one value of the fastest-changing parameter.
        members.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in members[math.ceil(len(members) / every) :]:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Every full pass of the garbage collector would visit all the tests, and all of PyTorch."""
    gc.freeze()
