"""Writes the tables that the manual includes."""

from pathlib import Path
from typing import Any

from benchmarks.tables import SUITES, Table


def markdown(table: Table) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def write(suite: str, results: dict[str, Any], folder: Path) -> str:
    """Writes the suite's tables, and returns their text."""
    texts = []
    for name, table in SUITES[suite](results["rows"]).items():
        texts.append(f"{markdown(table)}\nMeasured on {results['machine']}.\n")
        (folder / f"{name}.md").write_text(texts[-1])
    return "\n".join(texts)
