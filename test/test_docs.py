"""Every page's Python examples run, and its links lead somewhere."""

import re
import warnings
from pathlib import Path

import pytest

from itc_mlir import FallbackWarning

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- slow -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def runs():
    for page in PAGES:
        slow = [bool(mark) for mark, _ in BLOCK.findall(page.read_text("utf-8"))]
        if not all(slow):
            yield pytest.param(page, False, id=page.name)
        if any(slow):
            yield pytest.param(page, True, id=f"{page.name}-slow", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "with_slow"), list(runs()))
def test_examples_run(page, with_slow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    if "FallbackWarning" not in text:
        warnings.simplefilter("error", FallbackWarning)
    for block in BLOCK.finditer(text):
        if with_slow or not block[1]:
            # Blank lines in front make a traceback point at the page's own line.
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + block[2], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_page_quotes_its_own_dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    exec(BLOCK.search(text)[2], {})
    dumped = "".join(path.read_text("utf-8") for path in Path("dump").glob("*.mlir"))
    quoted = "".join(re.findall(r"```mlir\n(.*?)```", text, re.DOTALL)).splitlines()
    assert quoted
    assert [line for line in quoted if line.strip() not in dumped] == []
