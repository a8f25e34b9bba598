"""Random ops have the right distributions, and follow from their seed alone."""

import numpy as np
import pytest
from scipy import stats
from support.onnx_models import build, save

import itc_mlir as itc

TWO_DRAWS = """g (float[n] x) => (float[n] a, float[n] b, float[n] c) {
    a = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
    b = RandomUniformLike <low = -1.0, high = 3.0> (x)
    c = RandomUniformLike <low = -1.0, high = 3.0> (x)
}"""


def test_distributions(tmp_path):
    module, x = itc.import_onnx(save(tmp_path, build(TWO_DRAWS))), np.zeros(50_000, np.float32)
    a, b, c = itc.compile(module)(x)
    assert stats.kstest(a, stats.norm(1, 2).cdf).pvalue > 0.001
    assert stats.kstest(b, stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert abs(np.corrcoef([a, b, c, np.roll(b, 1)]) - np.eye(4)).max() < 0.02
    np.testing.assert_allclose(itc.interpret(module, x), [a, b, c], atol=1e-5)


def test_the_seed_can_be_an_input(tmp_path):
    path, x = save(tmp_path, build(TWO_DRAWS)), np.zeros(9, np.float32)
    fast = itc.compile(itc.import_onnx(path, seed="seed"))
    np.testing.assert_array_equal(
        fast(x, seed=7)[1], itc.interpret(itc.import_onnx(path, seed=7), x)[1]
    )
    assert not np.isin(fast(x, seed=7)[1], fast(x, seed=8)[1]).any()
    with pytest.raises(itc.InputError, match="does not use"):
        itc.import_onnx(path, seed="x")


def test_each_round_of_a_loop_draws_anew(tmp_path):
    text = """g (float[3] x) => (float[5, 3] all) {
        all = Loop(count, "") <body = step (int64 i, bool on) => (bool still, float[3] kept) {
            kept = RandomUniformLike(x)
            still = Identity(on)
        }>
    }"""
    fast = itc.compile(itc.import_onnx(save(tmp_path, build(text, count=np.int64(5)))))
    assert len(np.unique(fast(np.zeros(3, np.float32)))) == 15


def test_choices_follow_their_shares(tmp_path):
    text = """g (float[1, 3] shares) => (int32[1, 20000] picks, float[20000, 3] hits) {
        logits = Log(shares)
        picks = Multinomial <sample_size = 20000> (logits)
        many = Expand(shares, shape)
        hits = Bernoulli(many)
    }"""
    shares, path = (
        np.float32([[0.1, 0.3, 0.6]]),
        save(tmp_path, build(text, shape=np.int64([20000, 3]))),
    )
    picks, hits = itc.compile(itc.import_onnx(path))(shares)
    np.testing.assert_allclose(
        [np.bincount(picks[0]) / 20000, hits.mean(0)], [*shares] * 2, atol=0.015
    )
