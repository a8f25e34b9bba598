import pytest

from tools.zoo.check import LOWEST_SQNR_DB, check, check_through_onnx
from tools.zoo.models import ZOO


@pytest.mark.parametrize(
    "small",
    [pytest.param(True, id="small"), pytest.param(False, id="full", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled(8)
def test_agrees_with_eager_on_a_new_input(name, small):
    assert check(ZOO[name], small).sqnr_db >= LOWEST_SQNR_DB


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled(15)
def test_survives_export_to_onnx_and_import(name):
    assert check_through_onnx(ZOO[name], True).sqnr_db >= LOWEST_SQNR_DB
