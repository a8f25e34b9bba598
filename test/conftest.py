import os
import shutil

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core, on which PyTorch's spinning threads would fight.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["ITC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_folder(_session_cache):
    """Emptied after each test, since some change what the compiler does."""
    yield os.environ["ITC_CACHE_DIR"]
    shutil.rmtree(os.environ["ITC_CACHE_DIR"], ignore_errors=True)
