"""The docs' code runs, their commands parse, their links lead somewhere, and their table of ops is true."""

import argparse
import functools
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from nnkit._diagnose.cases import CASES
from nnkit.backend import BY_DEFINITION, IMPLEMENTED, KERNEL_BACKENDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "nnkit/kernels/README.md", *sorted(ROOT.glob("docs/*.md"))]

AROUND_PRODUCTS = {"tilelang": ("moe_experts", "muon_update")}

BLOCK = re.compile(r"```(.*?)\n(.*?)```", re.DOTALL)
MANUALS = {
    "nnkit": "diagnosing.md",
    "examples/train_tiny.py": "training.md",
    "examples/retrofit.py": "retrofit.md",
    "examples/int4_perplexity.py": "int4.md",
}


def blocks_in(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def python_in(page):
    return "\n".join(code for language, code in blocks_in(page) if language == "python")


def prose_in(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def spans_in(page):
    return re.findall(r"`([^`]+)`", prose_in(page))


def commands_in(page):
    """Each call of one of the repository's programs: its module or script, and its arguments."""
    shell = "\n".join(code for language, code in blocks_in(page) if language == "sh").replace("\\\n", " ")
    for line in shell.splitlines() + spans_in(page):
        line = re.sub(r'make train ARGS="(.*)"', r"python examples/train_tiny.py \1", line)
        if call := re.search(r"(?:python -m|python|torchrun .*?) ((?:nnkit|benchmarks|tests|examples)\S*)(.*)", line):
            yield call[1], shlex.split(call[2], comments=True)


def source_of(program):
    path = ROOT / (program if program.endswith(".py") else program.replace(".", "/"))
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


class Parsing(BaseException):
    """Stops a program as it starts to read its arguments, and carries its parser."""


@functools.cache
def parser_of(program):
    def stop(parser, *_):
        raise Parsing(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsing) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        patch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
        runpy.run_path(str(source_of(program)), run_name="__main__")
    parser = stopped.value.args[0]
    parser.allow_abbrev = False
    for action in actions_of(parser):
        # The docs name devices and files that this machine need not have.
        action.type = action.type if action.choices else None
    return parser


def actions_of(parser):
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            yield from (inner for command in action.choices.values() for inner in actions_of(command))


def flags_of(program):
    return {flag for action in actions_of(parser_of(program)) for flag in action.option_strings}


def flags_in(page):
    return {flag for span in spans_in(page) if span.startswith("--") for flag in re.findall(r"--[\w-]+", span)}


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    exec(compile(python_in(page), page, "exec"), {"__name__": "docs"})


def test_no_block_escapes_under_another_label():
    for page in PAGES:
        assert {language for language, _ in blocks_in(page)} <= {"python", "sh", "text"}, page


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands_in(page))], ids=lambda page: page.name)
def test_the_commands_parse(page):
    for program, arguments in commands_in(page):
        assert source_of(program).exists(), program
        # The tests' own scripts have no parser.
        if not program.startswith("tests") and "--help" not in arguments:
            parser_of(program).parse_args(arguments)


def test_flags_in_prose_exist():
    programs = {program for page in PAGES for program, _ in commands_in(page) if not program.startswith("tests")}
    known = {flag for program in programs for flag in flags_of(program)}
    for page in PAGES:
        assert flags_in(page) <= known, page


@pytest.mark.parametrize("program", MANUALS)
def test_a_programs_page_has_all_its_flags(program):
    assert flags_of(program) - flags_in(ROOT / "docs" / MANUALS[program]) <= {"-h", "--help"}


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", prose_in(ROOT / "README.md"), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == sorted(ROOT.glob("docs/*.md"))


def test_links_lead_somewhere():
    for page in PAGES:
        prose = prose_in(page)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page, anchor)


def test_the_table_of_ops_says_which_have_kernels():
    section = (ROOT / "docs/backends.md").read_text(encoding="utf-8").split("\n## Ops\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|", section, re.MULTILINE)
    listed = [(label, cells) for labels, *cells in rows for label in re.findall(r"`([\w.]+)`", labels)]

    def kind(op, backend):
        if backend in IMPLEMENTED.get(op, ()):
            return "kernels around torch's products" if op in AROUND_PRODUCTS.get(backend, ()) else "kernels"
        return "definition" if op not in IMPLEMENTED or backend in BY_DEFINITION[op] else "none"

    expected = {case.label: [kind(case.name, each) for each in KERNEL_BACKENDS] for case in CASES.values()}
    assert dict(listed) == expected and len(listed) == len(expected)
