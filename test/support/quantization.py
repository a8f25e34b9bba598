"""Small models to quantize, and ways to look at the result."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from support.hard_cases import Net, trained
from torch import nn

import itc_mlir as itc
from itc_mlir.support.metrics import sqnr


def _cnn(m, x):
    x = F.max_pool2d(F.relu(m.norm(m.stem(x))), 2)
    x = F.relu(x + m.project(F.relu6(m.depthwise(F.relu6(m.expand(x))))))
    return m.classify(F.relu(m.last(x)).mean((2, 3)))


def cnn():
    torch.manual_seed(0)
    with torch.no_grad():
        norm = trained(nn.BatchNorm2d(16))
    net = Net(
        _cnn,
        stem=nn.Conv2d(3, 16, 3, padding=1),
        norm=norm,
        expand=nn.Conv2d(16, 32, 1),
        depthwise=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        project=nn.Conv2d(32, 16, 1),
        last=nn.Conv2d(16, 32, 3, stride=2),
        classify=nn.Linear(32, 10),
    )
    return net.eval().requires_grad_(False)


def _decoder(m, x):
    q, k, v = (p.unflatten(2, (2, 32)).transpose(1, 2) for p in m.a(m.first(x)).chunk(3, -1))
    x = x + m.b(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
    y = m.second(x)
    return m.f(m.third(x + m.e(F.silu(m.c(y)) * m.d(y))))


def decoder():
    """Its names say nothing, and two channels of its first norm are outliers."""
    torch.manual_seed(0)
    sizes = {"a": (64, 192), "b": (64, 64), "c": (64, 96), "d": (64, 96), "e": (96, 64)}
    linears = {name: nn.Linear(*size) for name, size in (sizes | {"f": (64, 40)}).items()}
    norms = {name: nn.RMSNorm(64) for name in ("first", "second", "third")}
    net = Net(_decoder, **linears, **norms).eval().requires_grad_(False)
    net.first.weight[[3, 40]] = 60
    net.a.weight[:, [3, 40]] /= 60
    return net


MODELS = {"cnn": (cnn, (2, 3, 12, 12)), "decoder": (decoder, (2, 16, 64))}


def batches(name, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(MODELS[name][1], generator=generator),) for _ in range(count)]


@cache
def _imported(name):
    return itc.import_torch(MODELS[name][0](), batches(name, 1)[0])


def float_module(name):
    return _imported(name).clone()


@cache
def calibration_of(name):
    return itc.calibrate(_imported(name), batches(name, 32))


def quantized(name, recipe="w8a8", passes=None):
    module = float_module(name)
    itc.quantize(module, recipe, calibration_of(name))
    itc.run_pipeline(module, passes or [])
    return module


def sqnr_on_new_data(name, module):
    def outputs(run):
        return np.stack([itc.interpret(run, *batch)[0] for batch in batches(name, 4, seed=1)])

    return sqnr(outputs(_imported(name)), outputs(module))


def ops_of(module, kind):
    return [op for op in module.walk() if isinstance(op, kind)]
