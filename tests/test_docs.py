"""The docs' code runs, their links lead somewhere, and their table of ops is true."""

import re
from pathlib import Path

import pytest

import nnkit
from nnkit.ops._kernel import IMPLEMENTED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "nnkit/kernels/README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    exec(compile(python_in(page), page, "exec"), {"__name__": "docs"})


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_the_table_of_ops_says_which_have_kernels():
    section = (ROOT / "docs/backends.md").read_text(encoding="utf-8").split("\n## Ops\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|", section, re.MULTILINE)
    listed = {
        op: tuple(backend for backend, cell in zip(("triton", "tilelang"), cells, strict=True) if cell != "none")
        for ops, *cells in rows
        for op in re.findall(r"`(\w+)`", ops)
    }
    assert listed == {op: IMPLEMENTED.get(op, ()) for op in nnkit.ops.__all__}
