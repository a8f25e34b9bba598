import pytest

from tools.generate_reference import DOCS, PAGES


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_current(name):
    assert (DOCS / name).read_text("utf-8") == PAGES[name](), (
        "run `python -m tools.generate_reference`"
    )
