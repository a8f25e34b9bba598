"""Time single ops in ITC and in eager PyTorch, slowest first. Run it on an idle machine."""

import argparse
from collections.abc import Callable
from timeit import Timer
from typing import Any

import torch
from torch import Tensor, special
from torch.nn import functional as F

import itc_mlir as itc

_UNARY = """
    exp log log1p expm1 log2 sin cos tan tanh sinh asin atan asinh sqrt erf erfc erfinv sigmoid exp2
    lgamma digamma i0 round cumsum cumprod cummax logcumsumexp argmax amax sum std logsumexp softmax
    log_softmax sort argsort median flip
""".split()  # noqa: SIM905
_ALONG_AN_AXIS = _UNARY[_UNARY.index("cumsum") :]


def _unary(name: str) -> Callable[[Tensor, Tensor], Any]:
    axis = [[-1] if name == "flip" else -1] if name in _ALONG_AN_AXIS else []
    return lambda x, _: getattr(torch, name)(x, *axis)


OPS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    **{name: _unary(name) for name in _UNARY},
    "pow": lambda x, _: x**1.7,
    "atan2": lambda x, _: x.atan2(1 - x),
    "remainder": lambda x, _: x % 0.3,
    "elu": lambda x, _: F.elu(x - 0.5),
    "softplus": lambda x, _: F.softplus(x),
    "ndtri": lambda x, _: special.ndtri(x),
    "topk": lambda x, _: x.topk(5),
    "kthvalue": lambda x, _: x.kthvalue(9),
    "unique": lambda _, at: at.unique(),
    "searchsorted": lambda x, _: torch.searchsorted(x[0, :64].sort().values, x),
    "mask": lambda x, _: x[x > 0.5],
    "nonzero": lambda x, _: (x > 0.5).nonzero(),
    "gather": lambda x, at: x.gather(1, at),
    "scatter_add": lambda x, at: x.scatter_add(1, at, x),
    "index_select": lambda x, at: x.index_select(1, at[0]),
    "transpose": lambda x, _: x.T.contiguous(),
    "rfft": lambda x, _: torch.fft.rfft(x.view(-1, 400)),
    "long rfft": lambda x, _: torch.fft.rfft(x.flatten()),
    "inv": lambda x, _: torch.linalg.inv(x.view(-1, 4, 4) + 4 * torch.eye(4)),
}
SHAPES = (1, 50_000), (250, 200)


class _Op(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor, at: Tensor) -> Any:
        return OPS[self.name](x, at)


def _microseconds(model: Callable[..., Any], inputs: tuple[Tensor, Tensor]) -> float:
    return min(Timer(lambda: model(*inputs)).repeat(7, 5)) / 5 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.op_speed", description=__doc__)
    parser.add_argument("names", nargs="*", help="the ops (default: all)")
    parser.add_argument("--threads", type=int, default=1)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    for name in options.names or OPS:
        for shape in SHAPES:
            model, inputs = _Op(name).eval(), (torch.rand(shape), torch.randint(shape[1], shape))
            fast = itc.compile(model, inputs, threads=options.threads, verify=False)
            ours, eager = _microseconds(fast, inputs), _microseconds(model, inputs)
            rows.append((ours / eager, name, str(shape), ours, eager))
    print(f"{'ratio':>6} {'op':14} {'shape':12} {'ITC, µs':>9} {'eager, µs':>9}")
    for row in sorted(rows, reverse=True):
        print("{:6.2f} {:14} {:12} {:9.0f} {:9.0f}".format(*row))


if __name__ == "__main__":
    main()
