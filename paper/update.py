"""Makes the paper's figure and fills in its numbers: `python -m paper.update`.

A number in `paper.md` is a span, `[value]{.name}`, named as in `headlines`.
"""

import re
from pathlib import Path

from benchmarks import plots
from benchmarks.headlines import headlines, rows

PAPER = Path(__file__).parent / "paper.md"
NUMBER = re.compile(r"\[[^\[\]]*\]\{\.([\w-]+)\}")


def filled(text: str) -> str:
    figures = headlines()
    return NUMBER.sub(lambda span: f"[{figures[span[1]]}]{{.{span[1]}}}", text)


if __name__ == "__main__":
    PAPER.write_text(filled(PAPER.read_text()))
    plots.models(rows("models"), rows("peaks")).savefig(
        PAPER.with_name("figure.png"), dpi=150
    )
