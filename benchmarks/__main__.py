"""Runs benchmarks, each measurement in its own process, and reports the results."""

import argparse
import itertools
import json
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.jobs import Job, jobs, run
from benchmarks.tables import SUITES

BACKENDS = ["tensorflow", "jax", "torch"]


def run_all(todo: list[Job], quick: bool) -> list[dict[str, Any]]:
    rows = []
    for is_timed, group in itertools.groupby(todo, lambda job: job.is_timed):
        with ThreadPoolExecutor(1 if is_timed and not quick else 2) as pool:
            started = list(group)
            for job, made in zip(
                started, pool.map(partial(run, quick=quick), started), strict=True
            ):
                print(job.backend, job.module, job.arguments, "done", file=sys.stderr)
                rows += made
    return rows


def machine(backends: list[str]) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ["keras", *backends])
    return f"{os.cpu_count()} cores of {(names or [platform.machine()])[0]}; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites: {sorted(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    for suite in options.suites or SUITES:
        rows = run_all(jobs(suite, options.backends, options.quick), options.quick)
        results = {"machine": machine(options.backends), "rows": rows}
        (options.output / f"{suite}.json").write_text(
            json.dumps(results, indent=1) + "\n"
        )
        print(report.write(suite, results, options.output))


if __name__ == "__main__":
    main()
