"""Sizes that vary compute as numbers do, and never guess."""

import operator
import pickle
from random import Random

import numpy as np
import pytest

from itc_mlir import InputError
from itc_mlir.support.sizes import (
    Axes,
    NeedsFixedSize,
    bind,
    greatest,
    highest,
    least,
    lowest,
    parse_condition,
    parse_dim,
    print_condition,
    substitute,
    symbol,
)

N, M = symbol("n"), symbol("m")


def formula(seed, n, m, depth=4):
    rng = Random(seed)
    if not depth:
        return rng.choice([n, m, rng.randint(-9, 9)])
    a, b = (formula(rng.random(), n, m, rng.randrange(depth)) for _ in range(2))
    function = rng.choice([operator.add, operator.sub, operator.mul, least, greatest, None, None])
    if function:
        return function(a, b)
    return rng.choice([operator.floordiv, operator.mod])(a, rng.choice([2, 3, 4, 8, -2, n, m + 1]))


@pytest.mark.parametrize("first", [0, 200])
def test_simplifying_and_printing_keep_the_value_and_bounds_hold(first):
    for seed in range(first, first + 200):
        dim = formula(seed, N, M)
        assert parse_dim(str(dim)) == dim == pickle.loads(pickle.dumps(dim))
        axes = Axes({"n": 1, "m": 1}).requiring([parse_condition(print_condition(dim))])
        for n, m in [(1, 1), (1, 5), (2, 1), (7, 3), (64, 65), (1000, 12)]:
            value, sizes = formula(seed, n, m), {"n": n, "m": m}
            assert lowest(dim) <= substitute(dim, sizes) == value <= highest(dim)
            assert (axes.broken_by(sizes) is None) == (value >= 0)


def test_what_strided_layers_give_has_one_form():
    assert ((N - 1) // 2 + 1 - 1) // 2 + 1 == (N + 3) // 4
    assert (N * M + M) * 6 // (3 * (N + 1)) == 2 * M
    assert (8 * N) % 4 == 0 and N - N // 2 >= 1 and N * M >= N


@pytest.mark.parametrize("ask", [lambda n: n > 1, int, range, np.arange, np.zeros, lambda n: n / 2])
def test_a_question_about_the_value_is_refused(ask):
    with pytest.raises(NeedsFixedSize, match="axis n"):
        ask(N)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "n +",
        "n ** 2",
        "f(n)",
        "__import__('os')",
        "n floordiv 0",
        "1.5",
        "(" * 9000,
        " * ".join(f"(a{i} + 1)" for i in range(40)),
    ],
)
def test_other_text_is_no_size(text):
    with pytest.raises(ValueError, match="size"):
        parse_dim(text)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            [(2, 600), (2, 3)],
            r"axis 1 of input ids \(m\) must be from 8 to 512, in steps of 8, not 600",
        ),
        ([(2, 12), (2, 3)], "axis 1 of input ids"),
        ([(0, 8), (0, 3)], r"axis 0 of input ids \(n\) must be at least 1, not 0"),
        (
            [(2, 8), (3, 3)],
            "axis 0 of input mask must be 2, not 3, since n is 2 by axis 0 of input ids",
        ),
        ([(2, 8), (2, 4)], "axis 1 of input mask must be 3, not 4"),
        ([(99, 16), (99, 3)], r"m \* n must be at most 100, but m is 2 by axis 1 of input ids"),
    ],
)
def test_a_bad_call_names_its_axis(given, message):
    axes = Axes({"n": 1, "m": 1}).requiring([512 - 8 * M, 100 - N * M])
    shapes, names = [(N, 8 * M), (N, 3)], ["ids", "mask"]
    assert bind(axes, shapes, [(5, 16), (5, 3)], names) == {"n": 5, "m": 2}
    with pytest.raises(InputError, match=message):
        bind(axes, shapes, given, names)
