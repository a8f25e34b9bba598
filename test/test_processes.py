import os
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from itc_mlir.support.processes import WorkerProcess


@pytest.fixture
def process():
    with closing(WorkerProcess(quiet=True)) as started:
        yield started


def test_it_survives_calls_that_print_or_raise(process):
    assert process.call(partial(print, "noise", flush=True)) is None
    with pytest.raises(ValueError, match="invalid literal"):
        process.call(partial(int, "x"))
    assert process.call(os.getppid) == os.getpid()


def test_its_death_is_an_error(process):
    for call in partial(os._exit, 1), os.getpid:
        with pytest.raises(BrokenExecutor):
            process.call(call)


def test_closing_ends_a_call_that_hangs(process):
    with ThreadPoolExecutor(1) as pool:
        hung = pool.submit(process.call, partial(time.sleep, 3600))
        time.sleep(0.2)
        process.close()
        assert isinstance(hung.exception(10), BrokenExecutor)
