"""The sweep over transformers' architectures."""

import pytest

from tools.sweep.__main__ import Verdict, check, page


@pytest.mark.sampled(4)
@pytest.mark.parametrize("architecture", ["afmoe", "bamba", "deepseek_v3", "t5"])
def test_an_architecture_is_right(architecture):
    assert [verdict for verdict, _ in check(architecture)] == [Verdict.RIGHT] * 2


def test_the_page_counts_only_what_is_traced():
    others = [(one, Verdict.IN_PARTS) for one in (Verdict.REFUSED, Verdict.UNTRACED)]
    text = page(dict(zip("abc", [(Verdict.RIGHT, Verdict.RIGHT), *others], strict=True)))
    assert "Of the 2 architectures that `torch.export` traces, 1 are right" in text
    assert "| right, with parts in PyTorch | 0 | 2 |" in text
