import pytest


def mostly_slow(cases, every):
    """One case in `every` runs with the ordinary tests, and `make test-slow` runs the rest."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.slow] * bool(n % every),
        )
        for n, case in enumerate(cases)
    ]
