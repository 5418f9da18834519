"""Runs the code that readers see. Needs the `dev` extra and the example plugin."""

import doctest
import importlib
import pkgutil
import re

import jupytext
import keras
import nbclient
import nbformat
import pytest
from markdown_it import MarkdownIt

import gradient_accumulator as ga
from tests.shared.oracle import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language=None):
    tokens = MarkdownIt().parse(page.read_text())
    fences = [token for token in tokens if token.type in ("fence", "code_block")]
    return [fence for fence in fences if language in (None, fence.info)]


# keras-hub needs an older Keras, on which `test_hub.py` runs the page that imports it.
RUN_HERE = [x for x in PAGES if blocks(x, "python") and x.name != "language-models.md"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    names = {"__name__": "page"}
    for block in blocks(page, "python"):
        # Padded, so that a traceback gives the page's own line numbers.
        exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)


def test_every_other_block_is_a_directive_or_a_command_that_ci_runs():
    script = "".join(path.read_text() for path in (ROOT / ".ci").iterdir())
    for page in PAGES:
        for block in blocks(page):
            if block.info == "sh":
                assert not [x for x in block.content.splitlines() if x not in script]
            else:
                assert re.match(r"python$|\{(?!code)", block.info), (page, block.map)


def test_docstring_examples():
    attempted = 0
    for found in pkgutil.walk_packages(ga.__path__, f"{ga.__name__}."):
        if "._backends." not in found.name:
            module = importlib.import_module(found.name)
            results = doctest.testmod(module, extraglobs={"ga": ga, "keras": keras})
            assert not results.failed, found.name
            attempted += results.attempted
    sources = "".join(p.read_text() for p in (ROOT / ga.__name__).rglob("*.py"))
    assert attempted == sources.count(">>> ") > 0
    assert "::\n" not in sources, "Write a docstring's code as a doctest."


def test_the_notebook_is_the_tour_and_runs(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    page = jupytext.read(ROOT / "docs" / "tour.md")
    assert [c.source for c in notebook.cells] == [c.source for c in page.cells]
    place = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, kernel_name="python3", resources=place).execute()
    assert "Not exact" in str([cell.get("outputs") for cell in notebook.cells])
