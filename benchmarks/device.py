"""Checks the library on this machine's GPU, or its CPU: `python -m benchmarks.device`.

It uses the backend that `KERAS_BACKEND` names, and fails if a check does. Times are
only reported. Each part has a process of its own, so this one imports no framework.
"""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.figures import is_exact, ratios
from benchmarks.jobs import Job, JobFailed, run

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
# The most memory that we may take, over that of Keras's built-in accumulation.
MOST_MEMORY = 1.2


class Line(NamedTuple):
    # None for a figure that is only reported.
    holds: bool | None
    text: str


def measured(what: str, **arguments: Any) -> list[dict[str, Any]]:
    arguments = {"what": what, **arguments}
    return run(Job(BACKEND, "device_runs", arguments, what == "peak"), quick=False)


def exactness() -> Iterator[Line]:
    rows = measured("exactness")
    yield Line(None, f"Device: {rows[0]['device']}")
    for row in rows:
        error = row["error"]
        figure = error if isinstance(error, str) else f"{error:.0e} away"
        yield Line(is_exact(error), f"{row['case']}: {figure}")


def distance(run: dict[str, Any], large: dict[str, Any]) -> float:
    gap = np.subtract(run["update"], large["update"])
    return float(np.linalg.norm(gap) / np.linalg.norm(large["update"]))


def memory() -> Iterator[Line]:
    ours, built_in, large = (
        measured("peak", way=way)[0] for way in ("model", "built-in", "large batch")
    )
    yield Line(
        ours["peak_mb"] <= MOST_MEMORY * built_in["peak_mb"],
        f"Peak memory: {ours['peak_mb']:.0f} MB; the built-in's "
        f"{built_in['peak_mb']:.0f}, the large batch's {large['peak_mb']:.0f}",
    )
    error = distance(ours, large)
    yield Line(
        is_exact(error), f"That window, through repeated blocks: {error:.0e} away"
    )
    if large["total_mb"] is None:
        yield Line(None, "Out of memory: not run, as this device can't be capped")
        return
    room = large["peak_mb"] / 3
    (auto,) = measured("peak", way="auto", cap=[large["kind"], room, large["total_mb"]])
    error = distance(auto, large)
    yield Line(
        auto["size"] is not None and is_exact(error),
        f'Out of memory: in {room:.0f} MB, "auto" went on with '
        f"micro_batch_size={auto['size']}, and is {error:.0e} away",
    )


def speed() -> Iterator[Line]:
    for row in measured("time"):
        model, optimizer = (
            ratios(row, "built-in", way, "seconds")[1] for way in ("model", "optimizer")
        )
        yield Line(
            None,
            f"Speed over the built-in, {row['workload']}: {model:.2f}x with the model "
            f"strategy, {optimizer:.2f}x with the optimizer strategy",
        )


def main() -> None:
    start, failures = time.perf_counter(), 0
    for part in (exactness, memory, speed):
        lines: list[Line] = []
        try:
            lines.extend(part())
        except JobFailed as error:
            lines.append(Line(False, str(error)))
        for holds, text in lines:
            print({True: "ok  ", False: "FAIL", None: "    "}[holds], text, flush=True)
            failures += holds is False
    print(f"{failures} checks failed, in {time.perf_counter() - start:.0f} s.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
