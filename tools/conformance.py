"""Run PyTorch's OpInfo database through ITC, and count right, refused and wrong operators.

An operator is right if every sample agrees with eager PyTorch, and partly supported if some agree
and the rest are refused. The exit status is 1 if any is wrong or crashes.
"""

import argparse
import multiprocessing
import random
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import itc_mlir as itc
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import replacing

Tensors = Sequence[torch.Tensor]
TOLERANCE = 1e-4
DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool")

_UNINITIALIZED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
"""Any values are right for these, so they are not counted."""


class Verdict(IntEnum):
    RIGHT = 0
    PARTLY = 1
    REFUSED = 2
    WRONG = 3
    CRASHED = 4


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Settings:
    path: str = "native"
    samples: int = 5
    seed: int = 0
    dtype: str = "float32"


class Sample(torch.nn.Module):
    """One call of an operator. Every tensor is an input, so that nothing folds away."""

    def __init__(self, operator: Callable[..., Any], sample: Any) -> None:
        super().__init__()
        leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

        def call(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
            args, kwargs = pytree.tree_unflatten(filled, spec)
            return operator(*args, **kwargs)

        self.call = call
        self.inputs = lambda: tuple(_tensors(leaves))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return _tensors(self.call(*tensors))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _interpreted(pipeline: str) -> Callable[[Sample, Tensors], Tensors]:
    def run(model: Sample, inputs: Tensors) -> Tensors:
        module = itc.import_torch(model, inputs)
        module.verify()
        if pipeline:
            itc.run_pipeline(module, pipeline)
        results = itc.interpret(module, *(x.numpy(force=True) for x in inputs))
        pairs = zip(map(_as_tensor, results), model(*inputs), strict=True)
        return [torch.view_as_complex(x) if like.is_complex() else x for x, like in pairs]

    return run


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(np.array(array, "f" if dtype == torch.bfloat16 else None)).to(dtype)


PATHS: dict[str, Callable[[Sample, Tensors], Tensors]] = {
    "interpreter": _interpreted(""),
    "linalg": _interpreted("default-pipeline,convert-itc-to-linalg"),
    "native": lambda model, inputs: itc.compile(model, inputs, threads=1, verify=False)(*inputs),
}


@cache
def operators(dtype: str = "float32") -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db  # Takes seconds.

    return {
        info.full_name: info
        for info in op_db
        if info.supports_dtype(getattr(torch, dtype), "cpu")
        and info.name not in _UNINITIALIZED.split()
    }


def check(name: str, settings: Settings) -> Outcome | None:
    """The operator's worst outcome, or None if no sample makes eager PyTorch give a tensor."""
    info = operators(settings.dtype)[name]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.manual_seed(settings.seed)
        samples = list(info.sample_inputs("cpu", getattr(torch, settings.dtype), set_seed=False))
        random.Random(settings.seed).shuffle(samples)
        found = (_check_sample(info, sample, settings) for sample in samples[: settings.samples])
        outcomes = [outcome for outcome in found if outcome]
    worst = max(outcomes, key=lambda outcome: outcome.verdict, default=None)
    if worst and worst.verdict == Verdict.REFUSED and Outcome(Verdict.RIGHT) in outcomes:
        return Outcome(Verdict.PARTLY, worst.detail)
    return worst


def _check_sample(info: Any, sample: Any, settings: Settings) -> Outcome | None:
    model = Sample(info.op, sample).eval()
    try:
        expected = model(*model.inputs())
    except Exception:
        return None
    if not expected:
        return None
    try:
        got = PATHS[settings.path](model, model.inputs())
    except UnsupportedError as error:
        lines = [line for line in str(error).splitlines() if not line.startswith("hint:")]
        return Outcome(Verdict.REFUSED, " ".join(lines[min(1, len(lines) - 1)].split()))
    except Exception as error:
        if isinstance(error, InputError) and any(x.layout != torch.strided for x in model.inputs()):
            return Outcome(Verdict.REFUSED, str(error))
        return Outcome(Verdict.CRASHED, f"{error!r} on {sample.summary()}")
    try:
        torch.testing.assert_close(got, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
        pairs = zip(got, expected, strict=True)
        exact = [(a, b) for a, b in pairs if not (b.is_floating_point() or b.is_complex())]
        torch.testing.assert_close([a for a, _ in exact], [b for _, b in exact])
    except AssertionError as error:
        return Outcome(Verdict.WRONG, f"{' '.join(str(error).split())} on {sample.summary()}")
    return Outcome(Verdict.RIGHT)


def check_in_worker(names: Sequence[str], settings: Settings) -> Iterator[tuple[str, Outcome]]:
    """As `check`, in a process that is replaced if native code kills it."""
    pending = list(reversed(names))
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while pending:
                    if outcome := worker.submit(check, pending[-1], settings).result():
                        yield pending[-1], outcome
                    pending.pop()
            except BrokenProcessPool:
                yield pending.pop(), Outcome(Verdict.CRASHED, "the process died")


def seeded_slice(count: int, settings: Settings) -> list[str]:
    names = list(operators(settings.dtype))
    return sorted(random.Random(settings.seed).sample(names, min(count, len(names))))


_INTRODUCTION = """\
# Supported operators

`python -m tools.conformance --docs docs/operators.md` writes this page. It runs the operators of
PyTorch {version}'s OpInfo database on the {path} path, each on up to {samples} {dtype} samples.
Operators that return no tensor or uninitialized memory are not counted.

- A result is right if it has eager PyTorch's shape and dtype, its integers exactly, and its floats
  within `rtol = atol = {tolerance}`.
- A refusal is an `ItcError` that names the operator, or the input that is sparse or written to.
- A partly supported operator is right on some samples and refused on the others, as dropout is in
  training mode.
- PyTorch leaves open which index `topk`, `kthvalue` and `median` give among equal values. ITC
  orders equal values by position, so its index can differ."""
_ONNX = """\
## ONNX

Of the 1,552 operator tests of onnx 1.24 on plain tensors, without the expanded ones, 1,277 (82%)
are right in native code, 275 are refused by name, and none is wrong. Inputs that give a shape or an
axis are made initializers. `python -m tools.onnx_conformance --verbose` runs the tests, and
lists the refusals."""


def page(outcomes: dict[str, Outcome], settings: Settings) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    version = torch.__version__.partition("+")[0]
    lines = [
        _INTRODUCTION.format(version=version, tolerance=TOLERANCE, **vars(settings)),
        "",
        "| Outcome | Operators |",
        "|---|---|",
        *(f"| {verdict.name.lower()} | {counts[verdict]} |" for verdict in Verdict),
    ]
    for verdict in filter(counts.get, Verdict):
        names = sorted(name for name, outcome in outcomes.items() if outcome.verdict == verdict)
        lines += ["", f"## {verdict.name.capitalize()}", ""]
        lines += textwrap.wrap(", ".join(f"`{name}`" for name in names), width=100)
    return "\n".join([*lines, "", _ONNX, ""])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tools.conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo names (default: all)")
    parser.add_argument("--path", choices=PATHS, default=Settings.path)
    parser.add_argument("--dtype", choices=DTYPES, default=Settings.dtype)
    parser.add_argument("--samples", type=int, default=Settings.samples, help="per operator")
    parser.add_argument("--slice", type=int, metavar="N", help="run N operators, drawn by --seed")
    parser.add_argument("--seed", type=int, default=Settings.seed)
    parser.add_argument("--docs", type=Path, metavar="FILE", help="write the table of operators")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    settings = Settings(options.path, options.samples, options.seed, options.dtype)
    known = operators(settings.dtype)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"OpInfo has no {settings.dtype} operator {', '.join(unknown)}")
    outcomes = dict[str, Outcome]()
    names = options.names or seeded_slice(options.slice or len(known), settings)
    for name, outcome in check_in_worker(names, settings):
        outcomes[name] = outcome
        print(f"{outcome.verdict.name.lower():8} {name:48} {outcome.detail}".rstrip(), flush=True)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    print(", ".join(f"{counts[verdict]} {verdict.name.lower()}" for verdict in Verdict))
    if options.docs:
        with replacing(options.docs) as temporary:
            temporary.write_text(page(outcomes, settings), encoding="utf-8")
    return int(counts[Verdict.WRONG] + counts[Verdict.CRASHED] > 0)


if __name__ == "__main__":
    sys.exit(main())
