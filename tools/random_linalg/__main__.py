"""Check the interpreter and native code against mlir-runner, on random linalg functions.

The exit status is 1 if any function gives other results, or is refused.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import itc_mlir as itc
from itc_mlir.dialects.types import Array
from tools.random_linalg.functions import Function, random_function
from tools.random_linalg.upstream import run_upstream

_BATCH = 50


def difference(got: Sequence[Array], expected: Sequence[Array], tolerance: float = 1e-6) -> str:
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        ours = -ours.astype(np.int8) if ours.dtype == bool else ours
        is_float = theirs.dtype.kind == "f"
        if ours.shape != theirs.shape:
            return f"result {number} has the shape {ours.shape}, and not {theirs.shape}"
        is_same = (
            np.isclose(ours, theirs, tolerance, tolerance, True) if is_float else ours == theirs
        )
        if not is_same.all():
            return f"result {number} has {ours[~is_same][:4]}, and not {theirs[~is_same][:4]}"
    return ""


# Upstream's own lowering of some rank-reducing slices crashes, or makes IR that does not verify.
_UPSTREAM_FAULTS = ("submit a bug report", "memref.reinterpret_cast")


def _fault(function: Function, expected: Sequence[Array] | None) -> str:
    module = itc.parse(function.text)
    if expected is None:
        print(f"note: upstream crashes on {function.text[10:].partition('(')[0]}", file=sys.stderr)
        expected = [
            -x.astype(np.int8) if x.dtype == bool else x
            for x in itc.interpret(module, *function.inputs)
        ]
    if found := difference(itc.interpret(module, *function.inputs), expected):
        return f"in the interpreter, {found}"
    found = difference(itc.compile(module, cache=False).executable(*function.inputs), expected)
    return found and f"in native code, {found}"


def _upstream_results(functions: Sequence[Function]) -> list[Sequence[Array] | None]:
    """None for a function on which upstream itself crashes, as it does on a few slices."""
    try:
        return [
            *run_upstream(
                "\n".join(one.text for one in functions), [one.inputs for one in functions]
            )
        ]
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _UPSTREAM_FAULTS):
            raise
    half = len(functions) // 2
    return (
        _upstream_results(functions[:half]) + _upstream_results(functions[half:])
        if half
        else [None]
    )


def faults(seeds: Sequence[int]) -> Iterator[str]:
    for start in range(0, len(seeds), _BATCH):
        functions = {seed: random_function(seed) for seed in seeds[start : start + _BATCH]}
        results = _upstream_results([*functions.values()])
        for (seed, function), expected in zip(functions.items(), results, strict=True):
            try:
                fault = _fault(function, expected)
            except Exception as error:
                fault = f"{error!r:.300}"
            yield from [f"seed {seed}: {fault}"] if fault else []


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.random_linalg", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many functions to run")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    parser.add_argument("--show", action="store_true", help="only print the first")
    options, count = parser.parse_args(), 0
    if options.show:
        print(random_function(options.first).text)
        return 0
    for count, fault in enumerate(faults(range(options.first, options.first + options.count)), 1):  # noqa: B007
        print(fault, flush=True)
    print(f"{count} of {options.count} functions differ")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
