"""Compile a tiny seeded model of every architecture that transformers builds from a config.

The exit status is 1 if any is wrong or crashes.
"""

import argparse
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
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
_MOST_SECONDS = 300


class Verdict(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"
    UNTRACED = "not traced"
    UNBUILT = "not built"


_INTRODUCTION = """\
# Supported architectures

`python -m tools.sweep --docs docs/architectures.md` writes this page. It builds a tiny seeded model
of each architecture that `AutoModel` knows in transformers {version}, and compiles it.

- A model is right if `itc.compile` accepts it and, on inputs other than the example, each result
  differs from eager PyTorch's by at most {tolerance} of that result's largest magnitude.
- A refusal is an `ItcError` that names the cause.
- A model is not traced if `torch.export` itself fails on it. `torch.compile(model, backend="itc")`
  compiles such a model in parts.
- A model is not built if its default config cannot be made small, needs another package, or takes
  inputs that the sweep does not make up.

Of the {traced} architectures that `torch.export` traces, {right} are right."""


def check(architecture: str) -> tuple[Verdict, str]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            model, example, other = built(architecture)
        except Exception as error:
            return Verdict.UNBUILT, summary(error)
        try:
            got = itc.compile(model, kwargs=example, threads=1, cache=False)(**other)
        except itc.MismatchError as error:
            return Verdict.WRONG, summary(error)
        except itc.ItcError as error:
            verdict = Verdict.REFUSED if _is_traced(model, example) else Verdict.UNTRACED
            return verdict, " ".join(str(error).partition("\nhint:")[0].split())
        except Exception as error:
            return Verdict.CRASHED, repr(error)
        fault = _difference(got, model(**other))
    return (Verdict.WRONG, fault) if fault else (Verdict.RIGHT, "")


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


def _check_in_worker(names: Iterator[str]) -> dict[str, Verdict]:
    """The process is replaced if it dies or hangs."""
    verdicts, worker = dict[str, Verdict](), ProcessPoolExecutor(1)
    for name in names:
        try:
            verdicts[name], detail = worker.submit(check, name).result(_MOST_SECONDS)
        except Exception as error:
            worker.shutdown(kill_workers=True)
            verdicts[name], detail, worker = Verdict.CRASHED, repr(error), ProcessPoolExecutor(1)
        print(f"{verdicts[name]:10} {name:32} {detail[:300]}".rstrip(), flush=True)
    worker.shutdown()
    return verdicts


def page(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(verdicts.values())
    traced = len(verdicts) - counts[Verdict.UNBUILT] - counts[Verdict.UNTRACED]
    figures = {"traced": traced, "right": counts[Verdict.RIGHT], "tolerance": TOLERANCE}
    lines = [_INTRODUCTION.format(version=transformers.__version__, **figures), ""]
    lines += ["| Outcome | Architectures |", "|---|---|"]
    lines += (f"| {verdict} | {counts[verdict]} |" for verdict in Verdict)
    for verdict in filter(counts.get, Verdict):
        names = sorted(name for name in verdicts if verdicts[name] == verdict)
        lines += ["", f"## {verdict.capitalize()}", ""]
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
    names, verdicts = iter(options.names or architectures()), dict[str, Verdict]()
    with ThreadPoolExecutor(options.jobs) as threads:
        for part in threads.map(_check_in_worker, [names] * options.jobs):
            verdicts |= part
    counts = Counter(verdicts.values())
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict))
    if options.docs:
        with replacing(options.docs) as temporary:
            temporary.write_text(page(verdicts), encoding="utf-8")
    return int(counts[Verdict.WRONG] + counts[Verdict.CRASHED] > 0)


if __name__ == "__main__":
    sys.exit(main())
