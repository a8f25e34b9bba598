"""Answers to questions about sizes that vary, and the conditions that the answers rest on."""

from __future__ import annotations

from collections.abc import Mapping

from itc_mlir.importers.graph.data_sizes import DataSizes
from itc_mlir.support.sizes import Dim, depends_on_data, highest, is_fixed, lowest, substitute


class Assumptions:
    def __init__(self, example: Mapping[str, int] | None = None) -> None:
        self.example = dict(example or {})
        """A typical value of each symbol, which decides what the algebra cannot."""
        self.margins = list[Dim]()
        """What every call must find not to be negative."""
        self.data = DataSizes()
        self.is_in_size_branch = False

    def needs_proof(self, *dims: Dim) -> bool:
        """Whether the example cannot stand for every call that gets here."""
        return depends_on_data(*dims) or (self.is_in_size_branch and not is_fixed(*dims))

    def assume(self, margin: Dim) -> bool:
        """Whether it is not negative. The answer is the example's, and each call checks it."""
        if self.needs_proof(margin):
            return self.data.decide(margin)
        holds = lowest(margin) >= 0 or (
            highest(margin) >= 0 and substitute(margin, self.example) >= 0
        )
        self.margins.append(margin if holds else -margin - 1)
        return holds

    def may_require(self, margin: Dim) -> bool:
        """Like `assume`, for what a run can also check where it is needed. A no binds no call."""
        if self.needs_proof(margin) or self.data.is_in_branch:
            return self.data.proves(margin)
        return lowest(margin) >= 0 or (
            substitute(margin, self.example) >= 0 and self.assume(margin)
        )
