import math

import pytest

from itc_mlir.support.metrics import centred_sqnr, mean_cosine, sqnr


def test_sqnr():
    assert sqnr([3.0, 4.0], [3.0, 4.05]) == pytest.approx(40)
    assert sqnr([0.0], [0.0]) == math.inf
    assert sqnr([0.0], [1.0]) == -math.inf
    assert math.isnan(sqnr([1.0], [math.nan]))


def test_centred_sqnr_ignores_each_rows_mean():
    assert centred_sqnr([[1, -1], [5, 3]], [[8.1, 5.9], [1.1, -1.1]]) == pytest.approx(20)


def test_mean_cosine():
    expected, got = [[1, 0], [1, 0], [0, 0], [0, 0]], [[3, 4], [-2, 0], [0, 0], [1, 1]]
    assert mean_cosine(expected, got) == pytest.approx((0.6 - 1 + 1 + 0) / 4)
