import io
import threading
import time
from contextlib import redirect_stderr

import pytest

from itc_mlir.support import progress as display
from itc_mlir.support.progress import progress, say


class Pipe(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def flush(self):
        with self.changed:
            self.changed.notify_all()

    def comes_to_show(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.getvalue(), 30)


class Terminal(Pipe):
    def isatty(self):
        return True

    def screen(self):
        rows = []
        for row in self.getvalue().split("\n"):
            shown = ""
            for part in row.split("\r"):
                shown = part + shown[len(part) :]
            rows.append(shown.rstrip())
        return rows


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(display, "_PATIENCE", 0)
    monkeypatch.setattr(display, "_LOG_PATIENCE", 0)


def test_a_terminal_shows_the_newest_step_and_keeps_only_what_was_said():
    with redirect_stderr(Terminal()) as terminal, progress("Compiling"):
        with redirect_stderr(io.StringIO()), progress("Building kernels", 3) as advance:
            worker = threading.Thread(target=advance)
            worker.start()
            worker.join()
            assert terminal.comes_to_show("Building kernels 1/3...")
        say("done")
    assert terminal.screen() == ["done", ""]


def test_a_short_wait_shows_nothing(monkeypatch):
    monkeypatch.setattr(display, "_PATIENCE", 3600)
    with redirect_stderr(Terminal()) as terminal, progress("Compiling"):
        pass
    assert not terminal.getvalue()


def test_a_pipe_gets_one_line_for_each_stage():
    with redirect_stderr(Pipe()) as pipe, progress("Compiling"):
        for stage in ("Tracing", "Building kernels"):
            with progress(stage, 3) as advance:
                assert pipe.comes_to_show(stage)
                advance()
                time.sleep(0.3)
    stages = [line for line in pipe.getvalue().split("\n") if "Compiling" not in line]
    assert stages == ["itc: Tracing...", "itc: Building kernels...", ""]
