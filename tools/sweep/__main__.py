"""Compile a tiny seeded model of every architecture that transformers builds from a config.

The exit status is 1 if any is wrong or crashes.
"""

import argparse
import os
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from loky import ProcessPoolExecutor
from torch.utils._pytree import tree_leaves

import itc_mlir as itc
from itc_mlir.importers.torch.quiet import quiet
from itc_mlir.support.errors import summary
from itc_mlir.support.files import replacing
from tools.sweep.tiny import architectures, built

TOLERANCE = 1e-3
_MOST_SECONDS = 60
"""Of one core's time, for a first call."""
_HANGING_SECONDS = 600


class Verdict(StrEnum):
    RIGHT = "right"
    IN_PARTS = "right, with parts in PyTorch"
    REFUSED = "refused"
    SLOW = "too slow"
    WRONG = "wrong"
    CRASHED = "crashed"
    UNTRACED = "not traced"
    UNBUILT = "not built"


Verdicts = tuple[Verdict, Verdict]
"""Through `itc.compile`, and through `itc.accelerate`."""

_INTRODUCTION = """\
# Supported architectures

`python -m tools.sweep --docs docs/architectures.md` writes this page. It builds a tiny seeded model
of each architecture that `AutoModel` knows in transformers {version}. It runs each through
`itc.compile`, with static shapes, and through `itc.accelerate`, with dynamic shapes.

- A model is right if, on inputs other than the example, each result differs from eager PyTorch's by
  at most {tolerance} of that result's largest magnitude.
- A refusal is an `ItcError` that names the cause. `itc.accelerate` instead leaves the parts that it
  cannot compile to PyTorch, with a warning.
- A model is too slow if its first call takes over {seconds} seconds of one core's time.
- A model is not traced if `torch.export` itself fails on it.
- A model is not built if its default config cannot be made small, needs another package, or takes
  inputs that the sweep does not make up.

Of the {traced} architectures that `torch.export` traces, {right} are right through
`itc.compile`."""


def check(architecture: str) -> list[tuple[Verdict, str]]:
    """A verdict and its reason for each of the two ways."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            model, example, other = built(architecture)
        except Exception as error:
            return [(Verdict.UNBUILT, summary(error))] * 2
        return [_judged(way, model, example, other) for way in (_compiled, _accelerated)]


def _compiled(model: torch.nn.Module, example: dict[str, Any]) -> Any:
    return itc.compile(model, kwargs=example, threads=1)


def _accelerated(model: torch.nn.Module, example: dict[str, Any]) -> Any:
    (fast := itc.accelerate(model))(**example)
    return fast


def _judged(
    way: Callable[..., Any], model: torch.nn.Module, example: dict[str, Any], other: dict[str, Any]
) -> tuple[Verdict, str]:
    start = time.process_time()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fast, seconds = way(model, example), time.process_time() - start
            torch.manual_seed(0)
            got = fast(**other)
    except itc.MismatchError as error:
        return Verdict.WRONG, summary(error)
    except itc.ItcError as error:
        verdict = Verdict.REFUSED if _is_traced(model, example) else Verdict.UNTRACED
        return verdict, " ".join(str(error).partition("\nhint:")[0].split())
    except Exception as error:
        return Verdict.CRASHED, repr(error)
    torch.manual_seed(0)
    if fault := _difference(got, model(**other)):
        return Verdict.WRONG, fault
    if seconds > _MOST_SECONDS:
        return Verdict.SLOW, f"{seconds:.0f} s"
    if left := [str(one.message) for one in caught if one.category is itc.FallbackWarning]:
        return Verdict.IN_PARTS, " ".join(left[0].split())
    return Verdict.RIGHT, f"{seconds:.0f} s"


def _is_traced(model: torch.nn.Module, example: dict[str, Any]) -> bool:
    try:
        with quiet():
            torch.export.export(model, (), example, strict=False)
    except Exception:
        return False
    return True


def _difference(got: Any, expected: Any) -> str:
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if torch.is_tensor(theirs) and theirs.numel():
            scale = theirs.double().nan_to_num(0, 0, 0).abs().max() * theirs.is_floating_point()
            try:
                atol = TOLERANCE * float(scale)
                torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)
            except AssertionError as error:
                return " ".join(str(error).split())
    return ""


def _check_in_worker(names: Iterator[str]) -> dict[str, Verdicts]:
    """The process is replaced if it dies or hangs."""
    verdicts, worker = dict[str, Verdicts](), ProcessPoolExecutor(1)
    for name in names:
        try:
            found = worker.submit(check, name).result(_HANGING_SECONDS)
        except Exception as error:
            worker.shutdown(kill_workers=True)
            verdict = Verdict.SLOW if isinstance(error, TimeoutError) else Verdict.CRASHED
            found, worker = [(verdict, repr(error))] * 2, ProcessPoolExecutor(1)
        verdicts[name] = found[0][0], found[1][0]
        print(f"{name:32}", *(f"| {verdict}: {why[:300]}" for verdict, why in found), flush=True)
    worker.shutdown()
    return verdicts


def _table(verdicts: dict[str, Verdicts]) -> list[str]:
    counts = [Counter(pair[way] for pair in verdicts.values()) for way in (0, 1)]
    rows = (f"| {verdict} | {counts[0][verdict]} | {counts[1][verdict]} |" for verdict in Verdict)
    return ["| Outcome | `itc.compile` | `itc.accelerate` |", "|---|---|---|", *rows]


def page(verdicts: dict[str, Verdicts]) -> str:
    counts = Counter(compiled for compiled, _ in verdicts.values())
    traced = len(verdicts) - counts[Verdict.UNBUILT] - counts[Verdict.UNTRACED]
    figures = {"traced": traced, "right": counts[Verdict.RIGHT], "tolerance": TOLERANCE}
    text = _INTRODUCTION.format(version=transformers.__version__, seconds=_MOST_SECONDS, **figures)
    lines = [text, "", *_table(verdicts)]
    for pair in product(Verdict, repeat=2):
        if names := sorted(name for name in verdicts if verdicts[name] == pair):
            both = f"`compile`: {pair[0]}; `accelerate`: {pair[1]}"
            lines += ["", f"## {pair[0].capitalize() if pair[0] == pair[1] else both}", ""]
            lines += textwrap.wrap(", ".join(f"`{n}`" for n in names), 100, break_on_hyphens=False)
    return "\n".join([*lines, ""])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as bert (default: all)")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes to use")
    parser.add_argument("--docs", type=Path, metavar="FILE", help="write the table of outcomes")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(architectures()):
        parser.error(f"transformers has no architecture {', '.join(sorted(unknown))}")
    names, verdicts = iter(options.names or architectures()), dict[str, Verdicts]()
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as threads:
        os.environ["ITC_CACHE_DIR"] = cache
        for part in threads.map(_check_in_worker, [names] * options.jobs):
            verdicts |= part
    print(*_table(verdicts), sep="\n")
    if options.docs:
        with replacing(options.docs) as temporary:
            temporary.write_text(page(verdicts), encoding="utf-8")
    return int(any({Verdict.WRONG, Verdict.CRASHED} & {*pair} for pair in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
