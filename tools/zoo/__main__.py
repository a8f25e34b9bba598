"""Compile well-known models unmodified, and compare each with eager PyTorch on a new input."""

import argparse
import sys

import transformers

from itc_mlir import ItcError
from tools.zoo.check import LOWEST_SQNR_DB, check
from tools.zoo.models import ZOO


def _passes(name: str, small: bool, dynamic: bool) -> bool:
    print(f"{name:22}", end="", flush=True)
    try:
        outcome = check(ZOO[name], small, dynamic)
    except ItcError as error:
        print(f"FAILED  {error}")
        return False
    agrees = outcome.sqnr_db >= LOWEST_SQNR_DB
    print(
        f"{'ok' if agrees else 'FAILED':8}{outcome.weights:12}{outcome.sqnr_db:6.1f} dB"
        f"   compiled in {outcome.compile_seconds:.1f} s"
    )
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.zoo", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=ZOO, default=list(ZOO))
    parser.add_argument("--small", action="store_true", help="small configurations, no downloads")
    parser.add_argument(
        "--dynamic", action="store_true", help="one compile, saved, for other shapes"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = [_passes(name, options.small, options.dynamic) for name in options.models]
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
