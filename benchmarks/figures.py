"""Reads single figures from a suite's rows of results."""

from typing import Any

import numpy as np

Rows = list[dict[str, Any]]
EXACT = 1e-5


def is_exact(error: float | str) -> bool:
    """A string stands for a run that raised."""
    return not isinstance(error, str) and error <= EXACT


def ratios(
    row: dict[str, Any], top: str, bottom: str, key: str = "milliseconds"
) -> Any:
    """The first quartile, median and third quartile of the rounds' ratios."""
    return np.percentile(np.divide(row[key][top], row[key][bottom]), [25, 50, 75])


def where(row: dict[str, Any]) -> str:
    return str(
        row["backend"] + ("" if row["setup"] == "default" else f", {row['setup']}")
    )


def by_run(rows: Rows, key: str) -> dict[tuple[str, str], dict[str, float]]:
    """From the suite `peaks`, one figure of each run, for each model and backend."""
    figures: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        if key in row:
            figures.setdefault((row["model"], row["backend"]), {})[row["run"]] = row[
                key
            ]
    return figures
