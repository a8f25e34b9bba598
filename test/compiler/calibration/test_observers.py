import numpy as np
import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.calibration.observers import HistogramObserver


def histogram_of(samples):
    observer = HistogramObserver("layer", samples[0].shape[-1])
    for sample in samples:
        observer.add(sample)
    return observer.result()


@pytest.mark.parametrize("channels", [1, 3, 64, 77])
def test_each_value_is_counted_in_its_bin(channels):
    values = np.random.default_rng(0).standard_normal((200, channels)).astype(np.float32)
    values[::3] = 0
    histogram = histogram_of([values])
    np.testing.assert_array_equal([histogram.low, histogram.high], [values.min(0), values.max(0)])
    for counts, exponent, column in zip(
        histogram.counts, histogram.exponents(), values.T, strict=True
    ):
        upper_edges = np.linspace(-1, 1, len(counts)) * 2.0**exponent
        expected = np.bincount(np.searchsorted(upper_edges, column), minlength=len(counts))
        np.testing.assert_array_equal(counts, expected)


def test_bins_merge_exactly_as_the_range_grows():
    values = np.random.default_rng(0).standard_normal((6, 50, 4)) * 3 ** np.arange(6)[:, None, None]
    values = values.astype(np.float32)
    np.testing.assert_array_equal(histogram_of(values).counts, histogram_of([values]).counts)


def test_a_bin_goes_on_counting_where_float32_would_stop():
    zeros = np.zeros((1 << 22, 1), np.float32)
    assert histogram_of([zeros] * 5).counts.sum() == 5 << 22


def test_the_forecast_predicts_how_many_new_values_pass_the_extremes():
    seen, new = np.random.default_rng(0).exponential(size=(2, 30, 8, 2000)).astype(np.float32)
    histogram = histogram_of(seen)
    values, counts = histogram.forecast()
    passing = counts[values > histogram.high[:, None]].sum()
    assert passing == pytest.approx((new > histogram.high).sum(), rel=0.15)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (8, 2), (8, 8)])
def test_moments_are_those_of_the_patches_that_the_weights_meet(channels, groups):
    window = {"kernel_size": (3, 2), "padding": (1, 0), "stride": (1, 2), "dilation": (2, 1)}
    model = nn.Sequential(nn.Conv2d(channels, 8, groups=groups, **window)).eval()
    data = torch.randn(14, channels, 11, 12, generator=torch.Generator().manual_seed(0)) + 1
    moments = itc.calibrate(itc.import_torch(model, (data[:2],)), data)._statistics["0"].moments
    patches = nn.functional.unfold(data, **window).transpose(0, 1).double().numpy()
    blocks = patches.reshape(*moments.sums.shape, -1)
    assert moments.count == blocks.shape[2]
    np.testing.assert_allclose(moments.sums, blocks.sum(2), rtol=1e-5)
    np.testing.assert_allclose(moments.products, blocks @ blocks.swapaxes(1, 2), rtol=1e-5)
