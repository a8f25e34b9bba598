import pytest

from tools.zoo.check import LOWEST_SQNR_DB, check
from tools.zoo.models import ZOO


@pytest.mark.parametrize(
    "small",
    [pytest.param(True, id="small"), pytest.param(False, id="full", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled(4)
def test_agrees_with_eager_on_a_new_input(name, small):
    assert check(ZOO[name], small).sqnr_db >= LOWEST_SQNR_DB
