"""Compare eager PyTorch, the interpreter and native code, between guard pages, on seeded graphs."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from math import prod
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

import itc_mlir as itc
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.importers.torch.probes import at_sizes
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.verification import verify_call
from itc_mlir.support.arrays import as_tensor
from itc_mlir.support.targets import TARGETS, missing_features
from tools.guard_pages import Guarded, run_guarded

Step = Callable[[Tensor], Tensor]

_EXTENTS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 65)
_MOST_ELEMENTS = 20_000
_GRAPHS_PER_MODEL = 10
"""Tracing and linking have a fixed cost, which the graphs of one model share."""
_TARGETS = [name for name, target in TARGETS.items() if not missing_features(target)]


def _weights(*shape: int) -> Tensor:
    return torch.randn(shape) / max(1, prod(shape[1:])) ** 0.5


def _broadcasting(rng: Random, x: Tensor) -> list[int]:
    return [rng.choice((1, n)) for n in x.shape][rng.randint(0, x.dim()) :]


def _axis(rng: Random, x: Tensor) -> int:
    return rng.randrange(max(1, x.dim()))


def unary(rng: Random, x: Tensor) -> Step:
    activations = [F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.leaky_relu, F.elu, F.softplus]
    return rng.choice([*activations, torch.tanh, torch.sigmoid, torch.abs, torch.neg, torch.sin])


def affine(rng: Random, x: Tensor) -> Step:
    combine = rng.choice([torch.add, torch.sub, torch.mul, torch.maximum])
    return partial(combine, other=torch.randn(_broadcasting(rng, x)))


def masked(rng: Random, x: Tensor) -> Step:
    mask = torch.rand(_broadcasting(rng, x)) < 0.5
    return rng.choice([lambda x: x.masked_fill(mask, 2.0), lambda x: torch.where(x > 0, x, x * x)])


def integers(rng: Random, x: Tensor) -> Step:
    dtype, divisor = rng.choice([torch.int8, torch.int32, torch.int64]), rng.choice([2, 3, -5])
    return lambda x: ((x * 9).clamp(-99, 99).to(dtype) % divisor).float()


def permute(rng: Random, x: Tensor) -> Step:
    return partial(torch.permute, dims=rng.sample(range(x.dim()), x.dim()))


def reshape(rng: Random, x: Tensor) -> Step:
    axis, shape = _axis(rng, x), list(x.shape)
    merged = [*shape[:axis], prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
    shapes = [merged, [*shape[:axis], 1, *shape[axis:]], rng.sample(shape, len(shape))]
    return partial(torch.reshape, shape=rng.choice(shapes))


def sliced(rng: Random, x: Tensor) -> Step:
    index = tuple(slice(rng.randrange(n + 1) // 3, None, rng.choice((1, 1, 2))) for n in x.shape)
    return lambda x: x[index]


def rearranged(rng: Random, x: Tensor) -> Step:
    axis, padding = _axis(rng, x), [rng.randint(0, 2) for _ in range(2 * rng.randint(1, 2))]
    rows = torch.randint(x.shape[axis], [rng.choice(_EXTENTS)])
    return rng.choice(
        [
            lambda x: x.flip(axis),
            lambda x: x.index_select(axis, rows),
            lambda x: torch.cat([x, x.relu()], axis),
            lambda x: F.pad(x, padding, value=0.5),
            lambda x: F.pad(x, padding, mode="replicate"),
        ]
    )


def reduction(rng: Random, x: Tensor) -> Step:
    axes = sorted({_axis(rng, x), _axis(rng, x)})
    reduce = rng.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return partial(reduce, dim=axes, keepdim=rng.random() < 0.5)


def along_axis(rng: Random, x: Tensor) -> Step:
    return partial(rng.choice([F.softmax, F.log_softmax, torch.cumsum]), dim=_axis(rng, x))


def norm(rng: Random, x: Tensor) -> Step:
    if rng.random() < 0.5:
        mean, variance, weight, bias = torch.rand(4, x.shape[1]) + 0.5
        return lambda x: F.batch_norm(x, mean, variance, weight, bias)
    normalize, weight = rng.choice([F.layer_norm, F.rms_norm]), torch.randn(x.shape[-1])
    return lambda x: normalize(x, x.shape[-1:], weight, eps=0.01)


def linear(rng: Random, x: Tensor) -> Step:
    width = rng.choice(_EXTENTS)
    bias = rng.choice([None, torch.randn(width)])
    return partial(F.linear, weight=_weights(width, x.shape[-1]), bias=bias)


def attention(rng: Random, x: Tensor) -> Step:
    attend = partial(F.scaled_dot_product_attention, is_causal=rng.random() < 0.5)
    return rng.choice([lambda x: attend(x, x.sin(), x), lambda x: x @ x.mT / x.shape[-1]])


def convolution(rng: Random, x: Tensor) -> Step:
    rank, channels = x.dim() - 2, x.shape[1]
    groups = rng.choice([1, 1, 1, channels, 2 - channels % 2])
    window = rng.choice([[1] * rank, [3] * rank, [rng.randint(1, 5) for _ in range(rank)]])
    outputs = groups * (rng.choice(_EXTENTS) if groups <= 2 else 1)
    return partial(
        {1: F.conv1d, 2: F.conv2d}[rank],
        weight=_weights(outputs, channels // groups, *window),
        bias=rng.choice([None, torch.randn(outputs)]),
        stride=rng.choice((1, 1, 2)),
        padding=[rng.choice((0, size // 2, size // 2)) for size in window],
        dilation=rng.choice((1, 1, 1, 2)),
        groups=groups,
    )


def resized(rng: Random, x: Tensor) -> Step:
    if x.dim() not in (3, 4):
        raise ValueError("not an image")
    size, stride, rounds_up = rng.randint(2, 3), rng.randint(1, 2), rng.random() < 0.3
    window = {"kernel_size": size, "stride": stride, "padding": rng.randint(0, 1)}
    return rng.choice(
        [
            partial(F.max_pool2d, **window, ceil_mode=rounds_up),
            partial(F.avg_pool2d, **window, ceil_mode=rounds_up),
            partial(F.adaptive_avg_pool2d, output_size=rng.randint(1, 3)),
            partial(F.interpolate, scale_factor=2, mode=rng.choice(["nearest", "bilinear"])),
        ]
    )


_KINDS = [unary, affine, linear, convolution, convolution] * 2 + [masked, integers, permute]
_KINDS += [reshape, sliced, rearranged, reduction, along_axis, norm, attention, resized]


class Graph:
    """A chain of steps, some of which also combine their result with an earlier value."""

    def __init__(self, seed: int) -> None:
        rng, shape = Random(seed), [_MOST_ELEMENTS]
        torch.manual_seed(seed)
        while prod(shape) >= _MOST_ELEMENTS:
            shape = rng.choices(_EXTENTS, k=rng.choice((1, 2, 3, 4, 4, 4)))
        self.input, self._steps = torch.randn(shape), list[tuple[Step, int | None]]()
        values, length = [self.input], rng.randint(2, 6)
        while len(self._steps) < length:
            # PyTorch itself says which steps fit a shape.
            with suppress(RuntimeError, LookupError, ValueError, AssertionError):
                step = rng.choice(_KINDS)(rng, values[-1])
                skip = rng.choice([None, None, rng.randrange(len(values))])
                value = _applied(step, skip, values)
                if 0 < value.numel() < _MOST_ELEMENTS and value.isfinite().all():
                    self._steps.append((step, skip))
                    values.append(value)
        self._returned = sorted({length, rng.choice([length, rng.randint(1, length)])})

    def __call__(self, x: Tensor) -> list[Tensor]:
        values = [x]
        for step, skip in self._steps:
            values.append(_applied(step, skip, values))
        return [values[number] for number in self._returned]


def _applied(step: Step, skip: int | None, values: Sequence[Tensor]) -> Tensor:
    result = step(values[-1])
    if skip is not None and prod(torch.broadcast_shapes(result.shape, values[skip].shape)) < 1e6:
        return result + values[skip]
    return result


class _Together(torch.nn.Module):
    def __init__(self, graphs: Sequence[Graph]) -> None:
        super().__init__()
        self.graphs = graphs

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [y for graph, x in zip(self.graphs, inputs, strict=True) for y in graph(x)]


def check(seeds: Sequence[int]) -> None:
    """Raise unless all agree. The seeds of one model share a target and a number of threads."""
    graphs, rng = list(map(Graph, seeds)), Random(seeds[0] // _GRAPHS_PER_MODEL)
    model, inputs = _Together(graphs).eval(), tuple(graph.input for graph in graphs)
    module, arrays = itc.import_torch(model, inputs), [x.numpy() for x in inputs]
    interpreted = itc.interpret(module, *arrays)
    itc.run_pipeline(module, "default-pipeline")
    native = run_guarded(module, arrays, rng.choice(_TARGETS), rng.choice((1, 2, 3, 8)))
    for results in (interpreted, native):
        verify_call(model, Arguments.of(inputs, {}), list(map(as_tensor, results)))


def check_varying(seeds: Sequence[int]) -> int:
    """The same with every axis varying that can, at three other sizes. Gives how many did vary."""
    varied = 0
    for seed in seeds:
        graph, rng = Graph(seed), Random(seed)
        model, call = _Together([graph]).eval(), ((graph.input,), {})
        with warnings.catch_warnings(action="ignore"):
            module = itc.import_torch(model, *call, dynamic=True)
        axes, (argument,), reference = axes_of(module), input_types(module), module.clone()
        itc.run_pipeline(module, "default-pipeline")
        native = Guarded(module, rng.choice(_TARGETS), rng.choice((1, 2, 3, 8)))
        drawn = ({name: rng.choice(_EXTENTS[:-1]) for name in axes.example} for _ in range(300))
        allowed = (sizes for sizes in drawn if axes.broken_by(sizes) is None)
        for sizes in [axes.example, *islice(allowed, 3 if axes else 0)]:
            inputs, _ = at_sizes(call, [shape_of(argument)], sizes)
            if inputs[0].numel() < 5 * _MOST_ELEMENTS and _has_its_rows(graph, inputs[0]):
                for results in (itc.interpret(reference, *inputs), native(inputs[0].numpy())):
                    verify_call(model, Arguments.of(inputs, {}), list(map(as_tensor, results)))
        varied += bool(axes)
    return varied


def _has_its_rows(graph: Graph, x: Tensor) -> bool:
    """A graph picks rows by number, which a smaller input may lack."""
    try:
        graph(x)
    except IndexError:
        return False
    return True


def failures(seeds: Sequence[int], check: Callable[[Sequence[int]], object] = check) -> list[str]:
    try:
        check(seeds)
    except Exception as error:
        alone = [fault for seed in seeds if len(seeds) > 1 for fault in failures([seed], check)]
        return alone or [f"seeds {list(seeds)}: {type(error).__name__}: {error}"]
    return []


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.random_graphs", description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cpu-seconds", type=float, default=float("inf"), help="stop after these")
    parser.add_argument("--dynamic", action="store_true", help="let the inputs' axes vary")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, checked, failed = range(options.first, options.first + options.count), 0, 0
    while checked < len(seeds) and time.process_time() < options.cpu_seconds:
        batch = seeds[checked : checked + _GRAPHS_PER_MODEL]
        for fault in failures(batch, check_varying if options.dynamic else check):
            print(fault, flush=True)
            failed += 1
        checked += len(batch)
    print(f"{checked} graphs, {failed} failed, in {time.process_time():.0f} s of CPU")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
