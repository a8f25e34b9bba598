"""The `// expected-error {{text}}` comments that `itc-opt --verify-diagnostics` checks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from itc_mlir.support.errors import FormatError

_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|(//.*)')
_MARK = re.compile(r"expected-(?:error|warning|remark|note)")
_EXPECTATION = re.compile(
    r"expected-(\w+)(-re)?\s*(?:@([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}\s*"
)


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    line: int | None
    """None if it has no place in the text, as for an op that names its own source file."""
    message: str
    shown: str


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int | None
    text: str
    pattern: re.Pattern[str]

    def is_met_by(self, diagnostic: Diagnostic) -> bool:
        is_in_place = diagnostic.severity == self.severity and diagnostic.line in (None, self.line)
        return is_in_place and self.pattern.search(diagnostic.message) is not None


def expects_remarks(text: str) -> bool:
    return "expected-remark" in text


def mismatches(text: str, name: str, diagnostics: Sequence[Diagnostic]) -> list[str]:
    """A message for each diagnostic that no comment expects, and for each comment left unmet."""
    unmet, unexpected = [*_expectations(text, name)], list[str]()
    for diagnostic in diagnostics:
        if met := next((item for item in unmet if item.is_met_by(diagnostic)), None):
            unmet.remove(met)
        else:
            unexpected.append(diagnostic.shown)
    return unexpected + [
        f"{name}:{item.line}: expected {item.severity} {item.text!r} was not produced"
        for item in unmet
    ]


def _expectations(text: str, name: str) -> Iterator[_Expectation]:
    comments = {
        number: comment[mark.start() :]
        for number, line in enumerate(text.split("\n"), 1)
        if "expected-" in line
        for comment in _STRING_OR_COMMENT.findall(line)
        if (mark := _MARK.search(comment))
    }
    for number, comment in comments.items():
        found = _EXPECTATION.fullmatch(comment)
        if found is None or not _MARK.fullmatch(f"expected-{found[1]}"):
            form = "expected-error, -warning, -remark or -note, then @place if any, then {{text}}"
            raise FormatError(f"{name}:{number}: an expectation is {form}")
        severity, is_pattern, place, wanted = found.groups()
        if step := {"above": -1, "below": 1}.get(place):
            line = number
            while line in comments:
                line += step
        else:
            line = None if place == "unknown" else number + int(place or 0)
        # With -re, what stands in double braces is a regular expression.
        parts = re.split(r"\{\{(.*?\}*)\}\}", wanted) if is_pattern else [wanted]
        pattern = "".join(f"(?:{x})" if n % 2 else re.escape(x) for n, x in enumerate(parts))
        try:
            yield _Expectation(severity, line, wanted, re.compile(pattern))
        except re.error as error:
            raise FormatError(f"{name}:{number}: bad regular expression: {error}") from None
