"""A seeded slice of OpInfo, and the checker's own ability to tell outcomes apart."""

import pytest

from tools import conformance
from tools.conformance import Outcome, Settings, Verdict, check, seeded_slice


@pytest.mark.parametrize(("path", "seed"), [("interpreter", 1), ("linalg", 2), ("native", 3)])
def test_slice_is_right_or_refused(path, seed):
    settings = Settings(path, samples=2, seed=seed)
    outcomes = {name: check(name, settings) for name in seeded_slice(24, settings)}
    outcomes = {name: outcome for name, outcome in outcomes.items() if outcome}
    assert {name: o for name, o in outcomes.items() if o.verdict > Verdict.REFUSED} == {}
    assert sum(outcome.verdict == Verdict.RIGHT for outcome in outcomes.values()) >= 12


def test_checker_tells_outcomes_apart(monkeypatch):
    def verdict(name, run=conformance.PATHS["interpreter"]):
        monkeypatch.setitem(conformance.PATHS, "trial", run)
        return check(name, Settings("trial", samples=2)).verdict

    assert verdict("exp") == Verdict.RIGHT
    assert verdict("nonzero") == Verdict.REFUSED
    assert verdict("cos", lambda model, inputs: [model(*inputs)[0] + 1e-3]) == Verdict.WRONG
    assert verdict("cos", lambda model, inputs: [model(*inputs)[0].double()]) == Verdict.WRONG
    assert verdict("cos", lambda model, inputs: inputs[9]) == Verdict.CRASHED


def test_page_lists_each_operator_under_its_outcome():
    outcomes = {"add": Outcome(Verdict.RIGHT), "nonzero": Outcome(Verdict.REFUSED)}
    page = conformance.page(outcomes, Settings())
    assert "| right | 1 |" in page
    assert page.endswith("## Right\n\n`add`\n\n## Refused\n\n`nonzero`\n")
