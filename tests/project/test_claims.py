"""The citation, the README and the paper agree with the package and the results."""

import json
import re

import pytest
import yaml

import gradient_accumulator as ga
from benchmarks import headlines, plots, report
from benchmarks.headlines import RESULTS
from benchmarks.tables import SUITES
from paper import update
from tests.shared.oracle import ROOT

README = headlines.README.read_text()
NAMES = r"ResNet-50|3D|DistilGPT-2"
PAPER = update.PAPER.read_text()
BODY = PAPER.split("---\n", 2)[2]


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert citation["version"] == ga.__version__
    changes = (ROOT / "CHANGELOG.md").read_text()
    releases = re.findall(r"^## (?!Unreleased)(.*)", changes, re.MULTILINE)
    assert releases[0] == ga.__version__
    assert not (ROOT / ".zenodo.json").exists()


@pytest.mark.parametrize("suite", SUITES)
def test_the_manuals_tables_are_those_of_the_results(suite, tmp_path):
    report.write(suite, json.loads((RESULTS / f"{suite}.json").read_text()), tmp_path)
    made = {path.name: path.read_text() for path in tmp_path.glob("*.md")}
    assert made
    assert made == {name: (RESULTS / name).read_text() for name in made}


def test_each_of_the_readmes_figures_is_that_of_its_row():
    assert headlines.filled(README) == README, "Run `python -m benchmarks.headlines`."
    section = README.split("## Figures")[1].split("\n## ")[0]
    prose = headlines.FIGURE.sub("", headlines.TABLE.sub("", section))
    assert not re.findall(r"\d+", re.sub(NAMES, "", prose))


def swapped(text, one, other):
    assert one != other
    assert one in text
    assert other in text
    either = f"{re.escape(one)}|{re.escape(other)}"
    return re.sub(either, lambda found: other if found[0] == one else one, text)


@pytest.mark.parametrize(
    ("one", "other", "form"),
    [("trimming", "built-in-exact", "{}<!--"), ("gan-speed", "gan-share", "| {} |")],
)
def test_two_swapped_figures_are_found(one, other, form):
    figures = headlines.headlines()
    wrong = swapped(README, form.format(figures[one]), form.format(figures[other]))
    assert headlines.filled(wrong) == README != wrong


def test_the_papers_numbers_are_the_measured_ones():
    assert update.filled(PAPER) == PAPER, "Run `python -m paper.update`."
    not_measured = rf"\$[^$]*\$|@\w+|Keras\s3|TensorFlow\s2|{NAMES}"
    assert not re.findall(r"\d+", re.sub(not_measured, "", update.NUMBER.sub("", BODY)))


def test_the_figure_shows_each_models_own_results():
    rows = headlines.rows("peaks")
    memory, *_ = plots.models(headlines.rows("models"), rows).axes
    shown = [x for x in rows if x["backend"] == "tensorflow"]
    names = [label.get_text() for label in memory.get_yticklabels()]
    peaks = {(x["model"], x["run"]): x["peak_mb"] for x in shown}
    ours = [peaks[name, "model"] / peaks[name, "built-in"] for name in names]
    assert list(memory.lines[0].get_xdata()) == ours


def test_the_paper_has_the_journals_form():
    assert 750 <= len(BODY.split()) <= 1750
    assert re.findall(r"^# (.*)", BODY, re.MULTILINE) == [
        "Summary",
        "Statement of need",
        "State of the field",
        "Software design",
        "Research impact statement",
        "AI usage disclosure",
        "References",
    ]
    entries = re.findall(r"@\w+\{(\w+),", (ROOT / "paper" / "paper.bib").read_text())
    assert set(re.findall(r"@(\w+)", BODY)) == set(entries)


def test_the_workflow_runs_every_check_of_the_full_matrix():
    workflow = yaml.safe_load((ROOT / ".github/workflows/tests.yml").read_text())
    job, script = workflow["jobs"]["check"], (ROOT / ".ci" / "run").read_text()
    _, full = re.findall(r"^    in_two_lanes (.*)", script, re.M)
    assert job["strategy"]["matrix"]["check"] == ["tests", *full.split()]
    assert job["env"]["MUST_RUN_PROCESSES"]


def test_no_file_of_tests_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        imports = re.findall(r"^ *from tests\S* import .*", path.read_text(), re.M)
        others = [line for line in imports if re.search(r"\btest_\w+", line)]
        assert not [line for line in others if path.stem not in line], path
