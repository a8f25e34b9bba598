"""The choice of cases that run with the quick tests."""

import math
import shutil
import subprocess

import pytest
from support.rotation import quick_cases, sample_of


@pytest.mark.parametrize(("count", "every"), [(1, 3), (5, 5), (7, 2), (43, 20)])
def test_samples_in_a_row_choose_every_case(count, every):
    names = [f"case{n}" for n in range(count)]
    samples = [quick_cases(names, every, 1000 + n) for n in range(every)]
    assert {len(sample) for sample in samples} == {math.ceil(count / every)}
    assert set().union(*samples) == set(names)


def test_without_git_the_source_decides(tmp_path):
    (tmp_path / "itc_mlir").mkdir()
    samples = []
    for text in ("a = 1", "a = 1", "a = 2"):
        (tmp_path / "itc_mlir/a.py").write_text(text)
        samples.append(sample_of(tmp_path))
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_each_commit_has_its_own_sample(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.check_call([*git, "init", "--quiet"])
    samples = []
    for message in ("First", "Second"):
        subprocess.check_call([*git, "commit", "--quiet", "--allow-empty", "-m", message])
        samples.append(sample_of(tmp_path))
    assert samples[0] != samples[1] == sample_of(tmp_path)
