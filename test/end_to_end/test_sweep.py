"""The sweep over transformers' architectures."""

import pytest

from tools.sweep.__main__ import Verdict, check, page


@pytest.mark.sampled(4)
@pytest.mark.parametrize("architecture", ["afmoe", "bamba", "deepseek_v3", "t5"])
def test_an_architecture_is_right(architecture):
    assert check(architecture) == (Verdict.RIGHT, "")


def test_the_page_counts_only_what_is_traced():
    text = page({"a": Verdict.RIGHT, "b": Verdict.REFUSED, "c": Verdict.UNTRACED})
    assert "Of the 2 architectures that `torch.export` traces, 1 are right." in text
