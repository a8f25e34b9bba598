import numpy as np
import pytest
import torch
from support.quantization import ops_of, sqnr_on_new_data
from support.quantization import quantized as quantized_model
from torch import nn

import itc_mlir as itc
from itc_mlir.dialects.itc import WeightedOp, constant_value
from itc_mlir.transforms.quantization.headroom import has_headroom, run_count

LAYERS = {
    "linear": (lambda: nn.Linear(70, 24), (64, 70)),
    "3x3": (lambda: nn.Conv2d(7, 12, 3), (4, 7, 8, 8)),
    "grouped": (lambda: nn.Conv2d(36, 12, 3, groups=2), (4, 36, 8, 8)),
    "dilated": (lambda: nn.Conv2d(9, 12, 3, dilation=2), (4, 9, 8, 8)),
    "1-d": (lambda: nn.Conv1d(11, 12, 5), (4, 11, 30)),
}


def integer_runs(name, **rule):
    """The layer's quantized weights, in the order in which a kernel sums them."""
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    module = itc.import_torch(build().eval(), (x := torch.randn(shape),))
    itc.quantize(module, itc.Recipe(rules=[rule] if rule else []), x)
    itc.run_pipeline(module, "lower-quantization")
    (op,) = ops_of(module, WeightedOp)
    weight = constant_value(op.weight)
    return np.moveaxis(weight, 1, -1).reshape(len(weight), run_count(op), -1)


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_the_quantizer_leaves_headroom(name, rounding):
    assert has_headroom(integer_runs(name, rounding=rounding))


@pytest.mark.parametrize("rule", [{"headroom": False}, {"activation_bits": 16}], ids=str)
def test_weights_fill_their_range_otherwise(rule):
    runs = integer_runs("linear", **rule)
    assert not has_headroom(runs)
    assert abs(runs.astype(int)).max((1, 2)).min() > 120


@pytest.mark.parametrize(
    ("places", "fits"),
    [
        ({0: 64, 1: 64}, True),
        ({0: 65, 1: 64}, False),
        ({0: -65, 1: -64}, False),
        ({0: 127, 1: -128}, True),
        ({1: 127, 2: 127}, True),
        ({0: 127, 1: -128, 12: 1}, False),
        ({0: 127, 1: -128, 14: 127, 16: 127}, True),
    ],
)
def test_the_limits_of_a_pair_and_of_a_block(places, fits):
    run = np.zeros(18, np.int8)
    run[[*places]] = [*places.values()]
    assert has_headroom(run) == fits


@pytest.mark.parametrize("name", ["cnn", "decoder"])
def test_it_costs_little_accuracy(name):
    full = quantized_model(name, itc.Recipe(rules=[{"headroom": False}]))
    assert sqnr_on_new_data(name, quantized_model(name)) > sqnr_on_new_data(name, full) - 3
