"""Special functions over their whole range, small linear algebra, and the top of long rows."""

from math import inf, nan

import pytest
import torch
from support.field_cases import Net
from torch import linalg, special
from torch.testing import assert_close

import itc_mlir as itc


def compiled(function, *inputs):
    return itc.compile(Net(lambda _, *x: function(*x)).eval(), inputs, verify=False)


def spread():
    sizes = torch.cat([torch.logspace(-30, 30, 61), torch.linspace(0.013, 30, 400)])
    near_one = 1 - torch.logspace(-7, -1, 20)
    sizes = torch.cat([sizes, near_one, torch.tensor([0, 0.5, 1, 2, 3, inf, nan])])
    return torch.cat([sizes, -sizes])


FUNCTIONS = {
    "lgamma": torch.lgamma,
    # Eager loses digits beside the pole at -1.
    "digamma": lambda x: torch.digamma(x.where((x + 1).abs() > 1e-3, -1)),
    "polygamma": lambda x: torch.polygamma(3, x.clamp(-20, 1e6)),
    "zeta": lambda x: special.zeta(x.clamp(max=50), 1.5),
    **{name: getattr(special, name) for name in ("erfc", "erfcx", "erfinv", "ndtri", "log_ndtr")},
    **{name: getattr(special, name) for name in ("i0", "i0e", "i1", "i1e")},
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-11)])
@pytest.mark.slow
def test_special_functions_keep_their_digits(dtype, tolerance):
    def all_of(x):
        return {name: function(x) for name, function in FUNCTIONS.items()}

    x = spread().to(dtype)
    got, exact, eager = compiled(all_of, x)(x), all_of(x.double()), all_of(x)
    for name in FUNCTIONS:
        expected = exact[name].to(dtype).where(eager[name].isfinite(), eager[name])
        near_zero = tolerance if "gamma" in name else torch.finfo(dtype).tiny
        wrong = ~torch.isclose(got[name], expected, tolerance, near_zero, equal_nan=True)
        assert not wrong.any(), (name, x[wrong], got[name][wrong], expected[wrong])


def kalman_update(a, b):
    covariance = a @ a.mT + torch.eye(4)
    factor = linalg.cholesky(covariance)
    solutions = linalg.solve(a, b), torch.cholesky_solve(b, factor), linalg.inv(covariance)
    return *solutions, linalg.det(a), *linalg.slogdet(a), *linalg.lu(b)


def test_small_systems_in_a_batch_that_varies():
    torch.manual_seed(0)
    model = Net(lambda _, a, b: kalman_update(a, b)).eval()
    calls = [(torch.randn(n, 4, 4).double(), torch.randn(n, 4, 2).double()) for n in (3, 1, 50)]
    fast = itc.compile(model, calls[0], dynamic=[{0: "batch"}] * 2)
    for call in calls:
        assert_close(fast(*call), model(*call))


def test_a_singular_matrix_is_an_error_as_in_eager():
    with pytest.raises(itc.ExecutionError, match="singular"):
        compiled(linalg.inv, torch.eye(3))(torch.ones(3, 3))
    assert compiled(linalg.det, torch.eye(3))(torch.ones(3, 3)) == 0


def test_a_large_matrix_is_refused():
    with pytest.raises(itc.UnsupportedError, match="larger than 32"):
        compiled(linalg.inv, torch.eye(33))


@pytest.mark.parametrize("largest", [True, False])
def test_the_top_of_a_long_row_is_that_of_a_stable_sort(largest):
    x = torch.randint(200, (5, 3001), generator=torch.Generator().manual_seed(0)).float()
    x[1, ::500], x[2], x[3], x[4] = nan, -inf, nan, nan
    x[3, 2000:2003] = inf
    expected = [row[:, :7] for row in x.sort(descending=largest, stable=True)]
    got = compiled(lambda x: x.topk(7, largest=largest), x)(x)
    assert_close(list(got), expected, equal_nan=True)
