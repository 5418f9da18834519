"""The figures that the README and the paper quote, from the recorded results.

`python -m benchmarks.headlines` writes them into the README. There, each is followed by
its name in a comment, and the table of models stands between two comments.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.figures import Rows, by_run, is_exact, ratios
from benchmarks.jobs import REMAT_MODELS
from benchmarks.report import markdown

RESULTS = Path(__file__).parent / "results"
README = Path(__file__).parent.parent / "README.md"
FIGURE = re.compile(r"[\d.e-]+(?:–[\d.e-]+)?<!--([\w-]+)-->")
TABLE = re.compile(r"(?<=<!-- models -->\n).*(?=<!-- end of models -->)", re.DOTALL)
COLUMNS = {
    "share": "Memory",
    "speed": "Speed",
    "distance": "Distance",
    "built-in": "The built-in's",
    "rounding": "Rounding",
    "of-large": "Memory, of the large batch's",
}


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


def _models() -> dict[str, dict[str, str]]:
    """For each model over the backends: the largest distance, or else the range."""
    timed, peaks, figures = rows("models"), by_run(rows("peaks"), "peak_mb"), {}
    for model in dict.fromkeys(row["model"] for row in timed):
        own = [row for row in timed if row["model"] == model]
        peak = [x for (name, _), x in peaks.items() if name == model]
        runs = {"distance": "model", "rounding": "reversed", "built-in": "built-in"}
        figures[model] = {
            "share": span((x["model"] / x["built-in"] for x in peak), ".2f"),
            "speed": span((ratios(x, "built-in", "model")[1] for x in own), ".1f"),
            "of-large": span((x["model"] / x["large batch"] for x in peak), ".2f"),
            **{
                k: f"{max(x['distances'][r] for x in own):.1g}" for k, r in runs.items()
            },
        }
    return figures


def _with_remat(model: str) -> dict[str, str]:
    """The built-in is exact in these runs, and takes the large batch's place."""
    own = [row for row in rows("remat") if row["case"] == model]
    timed, ours, theirs = (
        [x for x in own if x["run"] == run] for run in ("", "remat", "built-in")
    )
    shares = (a["peak"] / b["peak"] for a, b in zip(ours, theirs, strict=True))
    speeds = (ratios(row, "built-in", "remat", "seconds")[1] for row in timed)
    return {
        "share": span(shares, ".2f"),
        "speed": span(speeds, ".1f"),
        "distance": f"{max(row['distance'] for row in timed):.1g}",
    }


def _key(model: str) -> str:
    return model.lower().replace(" ", "-")


def _features() -> dict[str, str]:
    gains = (ratios(x, "built-in", "trimmed", "seconds")[1] for x in rows("padding"))
    timed = [row for row in rows("slicing") if row["what"] == "time"]
    slicing = (ratios(row, "sliced", "inexact", "seconds")[1] for row in timed)
    return {"trimming": span(gains, ".1f"), "slicing": span(slicing, ".1f")}


def headlines() -> dict[str, str]:
    by_model = _models() | {f"{x} remat": _with_remat(x) for x in REMAT_MODELS}
    each = ((_key(model), x) for model, own in by_model.items() for x in own.items())
    return _exactness() | _features() | {f"{at}-{k}": x for at, (k, x) in each}


def filled(readme: str) -> str:
    figures = headlines()
    remat = {f"{x}, `remat=True`": _with_remat(x) for x in REMAT_MODELS}
    table = [["Model", *COLUMNS.values()]]
    for model, own in (_models() | remat).items():
        table.append([model, *(own.get(name, "") for name in COLUMNS)])
    text = FIGURE.sub(lambda found: f"{figures[found[1]]}<!--{found[1]}-->", readme)
    return TABLE.sub(lambda _: markdown(table), text)


if __name__ == "__main__":
    README.write_text(filled(README.read_text()))
