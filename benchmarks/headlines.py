"""The figures that the README and the paper quote, from the recorded results."""

import json
from pathlib import Path

from benchmarks.figures import Rows, is_exact, ratios

RESULTS = Path(__file__).parent / "results"


def rows(suite: str) -> Rows:
    return json.loads((RESULTS / f"{suite}.json").read_text())["rows"]


def headlines() -> dict[str, str]:
    cases = rows("exactness")
    built_in = {row["case"]: row["built_in"] for row in cases}
    figures = {
        "cases": len(cases),
        "exact": sum(is_exact(row["ours"]) for row in cases),
        "built-in-exact": sum(map(is_exact, built_in.values())),
        "built-in-schedule": f"{built_in['Learning-rate schedule']:.2f}",
        "built-in-mask": f"{built_in['Padding mask']:.2f}",
        "built-in-dice": f"{built_in['Dice']:.2f}",
    }
    speeds = [row for row in rows("speed") if row["setup"] == "default"]
    ups = {
        (row["backend"], row["workload"]): ratios(row, "built-in", "model")[1]
        for row in speeds
    }
    figures |= {
        f"{b}-{w}": f"{up:.{1 if up > 2 else 2}f}" for (b, w), up in ups.items()
    }
    peaks = [row["peak_mb"] for row in rows("memory")]
    savings = [b / a for a, b in zip(peaks[1::3], peaks[2::3], strict=True)]
    figures |= {
        "memory-steps": rows("memory")[0]["steps"],
        "least-saving": f"{min(savings):.0f}",
        "most-saving": f"{max(savings):.0f}",
    }
    sweeps = rows("sweeps")
    coupled = max(ratios(row, "coupled", "plain", "seconds")[1] for row in sweeps)
    figures["coupled-cost"] = f"{coupled:.1f}"
    resnet = rows("levels")[0]
    figures["resnet"] = resnet["network"].removeprefix("ResNet-")
    for store in ("memory", "auto"):
        figures[f"levels-{store}"] = (
            f"{ratios(resnet, store, 'plain', 'seconds')[1]:.1f}"
        )
    gains = [
        ratios(row, "built-in", "trimmed", "seconds")[1] for row in rows("padding")
    ]
    figures |= {
        "least-trimming": f"{min(gains):.1f}",
        "most-trimming": f"{max(gains):.1f}",
    }
    return {name: str(value) for name, value in figures.items()}
