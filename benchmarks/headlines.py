"""The figures that the README and the paper quote, from the recorded results.

`python -m benchmarks.headlines` writes them into the README. There, each is followed by
its name in a comment, and the table of models stands between two comments.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.figures import Rows, by_run, is_exact, ratios
from benchmarks.jobs import HEAD_CASES, PEAKS
from benchmarks.report import markdown

RESULTS = Path(__file__).parent / "results"
README = Path(__file__).parent.parent / "README.md"
FIGURE = re.compile(r"[\d.e-]+(?:–[\d.e-]+)?<!--([\w-]+)-->")
TABLE = re.compile(r"(?<=<!-- models -->\n).*(?=<!-- end of models -->)", re.DOTALL)


def rows(suite: str) -> Rows:
    return json.loads((RESULTS / f"{suite}.json").read_text())["rows"]


def span(values: Iterable[float], form: str) -> str:
    """From the least to the most, or one figure if those read the same."""
    ordered = sorted(values)
    return "–".join(dict.fromkeys(format(x, form) for x in (ordered[0], ordered[-1])))


def _exactness() -> dict[str, str]:
    cases = rows("exactness")
    built_in = {row["case"]: row["built_in"] for row in cases}
    named = {
        "schedule": "Learning-rate schedule",
        "mask": "Padding mask",
        "dice": "Dice",
        "teacher": "`train_step`: a teacher that is an average",
    }
    return {
        "cases": str(len(cases)),
        "exact": str(sum(is_exact(row["ours"]) for row in cases)),
        "built-in-exact": str(sum(map(is_exact, built_in.values()))),
        **{f"built-in-{k}": f"{built_in[case]:.2f}" for k, case in named.items()},
    }


def _models() -> dict[str, str]:
    """For each model over the backends: the largest distance, or else the range."""
    timed, peaks, figures = rows("models"), by_run(rows("peaks"), "peak_mb"), {}
    for model in dict.fromkeys(row["model"] for row in timed):
        own = [row for row in timed if row["model"] == model]
        peak = [x for (name, _), x in peaks.items() if name == model]
        runs = {"distance": "model", "rounding": "reversed", "built-in": "built-in"}
        columns = {
            name: f"{max(x['distances'][run] for x in own):.1g}"
            for name, run in runs.items()
        }
        columns |= {
            "saving": span((x["large batch"] / x["model"] for x in peak), ".1f"),
            "speed": span((ratios(x, "built-in", "model")[1] for x in own), ".2f"),
        }
        figures |= {f"{_key(model)}-{name}": x for name, x in columns.items()}
    return figures


def _key(model: str) -> str:
    return model.lower().replace(" ", "-")


def _features() -> dict[str, str]:
    peaks = [row["peak_mb"] for row in rows("memory")]
    savings = (b / a for a, b in zip(peaks[1::3], peaks[2::3], strict=True))
    gains = (ratios(x, "built-in", "trimmed", "seconds")[1] for x in rows("padding"))
    timed = [row for row in rows("slicing") if row["what"] == "time"]
    slicing = (ratios(row, "sliced", "inexact", "seconds")[1] for row in timed)
    timed = [row for row in rows("losses") if "seconds" in row]
    checking = (ratios(row, "mean", "stock", "seconds")[1] for row in timed)
    tuned = [row for row in rows("head") if row["case"] == next(iter(HEAD_CASES))]
    timed, ours, theirs = (
        [x for x in tuned if x["what"] == y] for y in ("time", *PEAKS[:2])
    )
    shares = [a["peak"] / b["peak"] for a, b in zip(ours, theirs, strict=True)]
    speeds = [ratios(row, "built-in", "model", "seconds")[1] for row in timed]
    long = [row for row in rows("remat") if row["case"] == "DistilGPT-2"]
    timed, ours, theirs = (
        [x for x in long if x["run"] == run] for run in ("", "remat", "built-in")
    )
    lean = (a["peak"] / b["peak"] for a, b in zip(ours, theirs, strict=True))
    paces = (ratios(row, "built-in", "remat", "seconds")[1] for row in timed)
    return {
        "remat-share": span(lean, ".2f"),
        "remat-speed": span(paces, ".1f"),
        "head-share": span(shares, ".2f"),
        "head-speed": span(speeds, ".1f"),
        "memory-steps": str(rows("memory")[0]["steps"]),
        "memory-saving": span(savings, ".0f"),
        "trimming": span(gains, ".1f"),
        "slicing": span(slicing, ".1f"),
        "checking": span(checking, ".2f"),
    }


def headlines() -> dict[str, str]:
    return _exactness() | _models() | _features()


def filled(readme: str) -> str:
    figures = headlines()
    header = ["Model", "Distance", "Rounding", "The built-in's", "Less memory", "Speed"]
    table = [header]
    for model in dict.fromkeys(row["model"] for row in rows("models")):
        names = ("distance", "rounding", "built-in", "saving", "speed")
        *distances, saving, speed = (figures[f"{_key(model)}-{x}"] for x in names)
        table.append([model, *distances, f"{saving}×", f"{speed}×"])
    text = FIGURE.sub(lambda found: f"{figures[found[1]]}<!--{found[1]}-->", readme)
    return TABLE.sub(lambda _: markdown(table), text)


if __name__ == "__main__":
    README.write_text(filled(README.read_text()))
