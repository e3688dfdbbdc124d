"""The docs' code and the examples run, and the docs' links lead somewhere."""

import doctest
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from engine_cases import require_engine

import streamols

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|needs: \w+) -->\n)?```python\n(.*?)```", re.DOTALL)
ENVIRONMENT = os.environ | {
    "MPLBACKEND": "agg",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
}
RUNNER = """
import doctest, json, sys
if __name__ == "__main__":
    for block in json.load(open("blocks.json")):
        if block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, globals(), "block", None, 0)
            runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
            assert not runner.run(test, clear_globs=False).failed
            globals().update(test.globs)
        else:
            exec(block)
"""


def run(command, folder):
    finished = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=600
    )
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


def pages_and_needs():
    for page in PAGES:
        for mark in dict.fromkeys(mark for mark, _ in BLOCK.findall(page.read_text("utf-8"))):
            if mark != "not run":
                yield pytest.param(page, mark, id=f"{page.name} {mark}".strip())


@pytest.mark.parametrize(("page", "needs"), list(pages_and_needs()))
@pytest.mark.slow
def test_a_pages_code_runs(page, needs, tmp_path):
    if needs:
        require_engine(needs.removeprefix("needs: "), needs_java="pyspark" in needs)
    blocks = [code for mark, code in BLOCK.findall(page.read_text("utf-8")) if mark in ("", needs)]
    (tmp_path / "blocks.json").write_text(json.dumps(blocks))
    (tmp_path / "page.py").write_text(RUNNER)
    run([sys.executable, "page.py"], tmp_path)


def modules_with_examples():
    for path in sorted((ROOT / "src").rglob("*.py")):
        if ">>>" in path.read_text("utf-8"):
            yield ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)


@pytest.mark.parametrize("module", list(modules_with_examples()))
def test_a_modules_docstrings(module):
    failed, tried = doctest.testmod(importlib.import_module(module))
    assert tried
    assert not failed


def test_the_readmes_command_prints_what_the_readme_shows():
    text = (ROOT / "README.md").read_text("utf-8")
    command, shown = re.search(r"/(streamols fit .*?)\n.*?```text\n(.*?)```", text, re.DOTALL).groups()
    assert shown.strip() in run([sys.executable, "-m", *shlex.split(command)], ROOT)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    assert run([sys.executable, example], tmp_path)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked).lower(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in streamols.__all__:
        owner = getattr(streamols, name)
        bases = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("streamols")]
        for word in (name, *(member for base in bases for member in vars(base) if member[0] != "_")):
            assert re.search(rf"\b{word}\b", reference), f"{name}: {word}"
