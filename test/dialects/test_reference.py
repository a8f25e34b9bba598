import pytest

from itc_mlir.dialects.itc import ITC
from itc_mlir.ir.storage import parse
from tools.generate_reference import DOCS, PAGES
from tools.reference_examples import op_example


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_current(name):
    assert (DOCS / name).read_text("utf-8") == PAGES[name](), (
        "run `python -m tools.generate_reference`"
    )


@pytest.mark.parametrize("kind", ITC.operations, ids=lambda kind: kind.name)
def test_the_example_of_an_op_parses(kind):
    assert any(isinstance(op, kind) for op in parse(op_example(kind)).walk())
