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


def by_model(rows: Rows) -> Rows:
    """The suite `models`, with one row for each timing, and its peaks under `peaks`."""

    def key(row: dict[str, Any]) -> tuple[str, str]:
        return row["model"], where(row)

    found = {key(row): {**row, "peaks": {}} for row in rows if row["what"] == "time"}
    for row in rows:
        if "peak_mb" in row:
            found[key(row)]["peaks"][row["what"]] = row["peak_mb"]
    return list(found.values())
