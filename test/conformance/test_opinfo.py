"""A seeded slice of OpInfo, and the checker's own ability to tell outcomes apart."""

import re
from pathlib import Path

import pytest

from tools import conformance
from tools.conformance import Outcome, Settings, Verdict, check, seeded_slice


def documented_as_right():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    return set(re.findall(r"`(.+?)`", page.split("\n## ")[1]))


@pytest.mark.parametrize(("path", "seed"), [("interpreter", 1), ("linalg", 2), ("native", 3)])
@pytest.mark.sampled(3)
def test_slice_is_right_or_refused(path, seed):
    # The seed picks the operators. Their samples are the first two that the docs' run checks.
    names = seeded_slice(24, Settings(seed=seed))
    outcomes = {name: check(name, Settings(path, samples=2)) for name in names}
    outcomes = {name: outcome for name, outcome in outcomes.items() if outcome}
    assert {name: o for name, o in outcomes.items() if o.verdict > Verdict.REFUSED} == {}
    promised = documented_as_right() & outcomes.keys()
    assert promised
    assert {name: outcomes[name] for name in promised if outcomes[name].verdict} == {}


def test_checker_tells_outcomes_apart(monkeypatch):
    def verdict(name, run=conformance.PATHS["interpreter"]):
        monkeypatch.setitem(conformance.PATHS, "trial", run)
        return check(name, Settings("trial", samples=2)).verdict

    assert verdict("exp") == Verdict.RIGHT
    assert verdict("linalg.svd") == Verdict.REFUSED
    assert verdict("cos", lambda model, inputs: [model(*inputs)[0] + 1e-3]) == Verdict.WRONG
    assert verdict("cos", lambda model, inputs: [model(*inputs)[0].double()]) == Verdict.WRONG
    assert verdict("cos", lambda model, inputs: inputs[9]) == Verdict.CRASHED


def test_page_lists_each_operator_under_its_outcome():
    outcomes = {"add": Outcome(Verdict.RIGHT), "nonzero": Outcome(Verdict.REFUSED)}
    page = conformance.page(outcomes, Settings())
    assert "| right | 1 |" in page
    assert "## Right\n\n`add`\n\n## Refused\n\n`nonzero`\n" in page
