"""Turns each suite's results into tables."""

from typing import Any

import numpy as np

from benchmarks.figures import Rows, by_run, is_exact, ratios, where
from benchmarks.jobs import PEAKS

Table = list[list[Any]]


def spread(row: dict[str, Any], top: str, bottom: str) -> str:
    if not {top, bottom} <= set(row["milliseconds"]):
        return ""
    low, median, high = ratios(row, top, bottom)
    return f"**{median:.2f}** ±{(high - low) / 2:.2f}"


def distance(error: float | str) -> str:
    if isinstance(error, str):
        return error
    if not is_exact(error):
        return f"**{error:.2g}**"
    return f"{error:.0e}" if error else "0"


def models(rows: Rows) -> dict[str, Table]:
    place = ["Model", "Backend"]
    distances: Table = [[*place, "Ours", "Built-in", "Large batch, reversed"]]
    seconds = ["Ours, s", "Built-in", "Large batch"]
    times: Table = [[*place, *seconds, "Speed-up", "Only summing", "First update"]]
    for row in rows:
        case, first = [row["model"], where(row)], row["first"]
        errors = map(row["distances"].get, ("model", "built-in", "reversed"))
        distances.append([*case, *map(distance, errors)])
        cells = [f"{np.median(row['milliseconds'][run]) / 1000:.2f}" for run in PEAKS]
        cells += [spread(row, "built-in", run) for run in ("model", "summed")]
        times.append([*case, *cells, f"{first['built-in'] / first['model']:.1f}"])
    return {"models-distance": distances, "models-time": times}


def peaks(rows: Rows) -> dict[str, Table]:
    table: Table = [["Model", "Backend", "Share", "Ours", "Built-in", "Large batch"]]
    for case, peak in by_run(rows, "peak_mb").items():
        sizes = (f"{peak[run]:.0f}" if run in peak else "" for run in PEAKS)
        table.append([*case, f"**{peak['model'] / peak['built-in']:.2f}**", *sizes])
    return {"peaks": table}


def interfaces(rows: Rows) -> dict[str, Table]:
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    lines: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        gain = ratios(row, "plain", "ours", "seconds")[1]
        lines.setdefault((row["interface"], row["network"]), []).append(f"{gain:.2f}")
    body = ([*case, *cells] for case, cells in lines.items())
    return {"interfaces": [["Interface", "Network", *backends], *body]}


def speed(rows: Rows) -> dict[str, Table]:
    ups = {"model": "Speed-up", "optimizer": "Optimizer strategy's", "optax": "optax's"}
    table: Table = [["Workload", "Backend", "ms", *ups.values(), "Over the floor"]]
    for row in rows:
        time = f"{np.median(row['milliseconds']['model']):.1f}"
        cells = [spread(row, "built-in", name) for name in ups]
        over = spread(row, "model", "floor")
        table.append([row["workload"], where(row), time, *cells, over])
    return {"speed": table}


def memory(rows: Rows) -> dict[str, Table]:
    header = [
        "Backend",
        "One micro-batch",
        "Bound",
        "Accumulated",
        "Of the bound",
        "Large batch",
        "Saving",
    ]
    table: Table = [header]
    for small, ours, large in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        bound = small["peak_mb"] + ours["gradients_mb"] + ours["inputs_mb"]
        peak = max(ours["peak_mb"], 0.1)
        sizes = [f"{size:.0f}" for size in (small["peak_mb"], bound, peak)]
        saving = f"**{large['peak_mb'] / peak:.0f}×**"
        table.append(
            [
                ours["backend"],
                *sizes,
                f"{peak / bound:.0%}",
                f"{large['peak_mb']:.0f}",
                saving,
            ]
        )
    return {"memory": table}


def sweeps(rows: Rows) -> dict[str, Table]:
    names = ["frozen", "group", "exact_batch", "coupled"]
    labels = [{"exact_batch": "store=None"}.get(name, name) for name in names]
    table: Table = [
        ["Layers", *(f"`{label}`" for label in labels), "First swept update, s"]
    ]
    for row in rows:
        costs = [f"{ratios(row, name, 'plain', 'seconds')[1]:.2f}×" for name in names]
        table.append(
            [row["layers"], *costs, f"{row['first_update']['exact_batch']:.0f}"]
        )
    return {"sweeps": table}


def levels(rows: Rows) -> dict[str, Table]:
    header = ["Backend", "Network", "Window", "Floor, s"]
    table: Table = [[*header, "Default", '`"memory"`', "First updates, s"]]
    for row in rows:
        runs = ["auto", "memory"]
        costs = [f"{ratios(row, run, 'floor', 'seconds')[1]:.2f}×" for run in runs]
        times = [f"{row['first_update'][run]:.0f}" for run in ("floor", "auto")]
        floor = f"{np.median(row['seconds']['floor']):.2f}"
        case = row["backend"], row["network"], row["window"]
        table.append([*case, floor, *costs, ", ".join(times)])
    return {"levels": table}


def levels_memory(rows: Rows) -> dict[str, Table]:
    table: Table = [["Backend", "Run", "Peak, MB", "Stored, MB"]]
    for row in rows:
        (run,), stored = row["runs"], row["stored_mb"]
        sizes = f"{row['peak_mb']:.0f}", "" if stored is None else f"{stored:.0f}"
        table.append([row["backend"], run if stored is None else f'`"{run}"`', *sizes])
    return {"levels-memory": table}


def levels_exactness(rows: Rows) -> dict[str, Table]:
    header = ["`exact_batch`", "Large batch, reversed", "Plain accumulation"]
    table: Table = [["Network", "Dtype", *header]]
    for row in rows:
        found = map(row["distances"].get, ("auto", "reversed", "plain"))
        cells = ["" if x is None else f"{x:.1e}" for x in found]
        table.append([row["network"], row["what"], *cells])
    return {"levels-exactness": table}


def losses(rows: Rows) -> dict[str, Table]:
    kinds = {"mean": "A mean", "cached": "Cached"}
    columns = ["convolution", "transformer", "copies"]
    table: Table = [["Backend", "Loss", *(name.capitalize() for name in columns)]]
    for start in range(0, len(rows), 4):
        *timed, mean, cached = rows[start : start + 4]
        for (kind, label), held in zip(kinds.items(), (mean, cached), strict=True):
            costs = [
                f"{ratios(row, kind, 'stock', 'seconds')[1]:.2f}×" for row in timed
            ]
            table.append([held["backend"], label, *costs, f"{held['copies']:.1f}"])
    return {"losses": table}


def totals(rows: Rows) -> dict[str, Table]:
    header = [
        "Loss",
        "Backend",
        "Distance",
        "The built-in's",
        "Time over the built-in's",
    ]
    table: Table = [[*header, "Peak, MB", "Built-in", "Large batch"]]
    cases = len(rows) // 4
    for index in range(cases):
        row, *peaks = rows[index::cases]
        low, median, high = ratios(row, "model", "built-in", "seconds")
        cells = [row["case"], row["backend"], *(f"{x:.0e}" for x in row["distances"])]
        cells.append(f"**{median:.2f}** ±{(high - low) / 2:.2f}")
        table.append([*cells, *(f"{x['peak']:.0f}" for x in peaks)])
    return {"totals": table}


def head(rows: Rows) -> dict[str, Table]:
    header = ["Case", "Backend", "Distance", "Peak, MB", "Built-in", "Share"]
    table: Table = [[*header, "Speed-up", "First update", "Time over whole logits'"]]
    cases = len(rows) // 3
    for index in range(cases):
        row, *peaks = rows[index::cases]
        ours, theirs = (x["peak"] for x in peaks)
        cells = [row["case"], row["backend"], f"{row['distance']:.0e}"]
        cells += [f"{ours:.0f}", f"{theirs:.0f}", f"**{ours / theirs:.2f}**"]
        cells.append(f"**{ratios(row, 'built-in', 'model', 'seconds')[1]:.1f}×**")
        cells.append(f"{row['first'][1] / row['first'][0]:.1f}×")
        has_whole = "whole" in row["seconds"]
        cost = f"{ratios(row, 'model', 'whole', 'seconds')[1]:.2f}" if has_whole else ""
        table.append([*cells, cost])
    return {"head": table}


def remat(rows: Rows) -> dict[str, Table]:
    def having(**keys: Any) -> Rows:
        return [row for row in rows if keys.items() <= row.items()]

    def pair(what: str, row: dict[str, Any]) -> list[float]:
        place = {key: row[key] for key in ("backend", "setup", "case")}
        return [x[what] for x in having(what=what, **place)]

    header = ["Case", "Backend", "Distance", "Peak, MB", "Built-in", "Share"]
    table: Table = [[*header, "Speed-up", "First update", "Time over ours without it"]]
    for row in sorted(having(what="time"), key=lambda row: row["case"], reverse=True):
        ours, theirs = pair("peak", row)
        cells = [row["case"], where(row), f"{row['distance']:.0e}"]
        cells += [f"{ours:.0f}", f"{theirs:.0f}", f"**{ours / theirs:.2f}**"]
        cells.append(f"{ratios(row, 'built-in', 'remat', 'seconds')[1]:.2f}×")
        cells.append(f"{row['first'][1] / row['first'][0]:.1f}×")
        table.append([*cells, f"{ratios(row, 'remat', 'without', 'seconds')[1]:.2f}"])
    depth: Table = [["Backend", "8 blocks, MB", "80 blocks, MB", "Growth"]]
    for row in having(case="8 blocks"):
        (deep,) = pair("peak", row | {"case": "80 blocks"})
        cells = [row["backend"], f"{row['peak']:.0f}", f"{deep:.0f}"]
        depth.append([*cells, f"**{deep / row['peak']:.1f}×**"])
    largest: Table = [["Sample", "Backend", "With `remat=True`", "Built-in"]]
    for row in having(what="largest", run="remat"):
        sizes = (f"{size:,}" if size else "none" for size in pair("largest", row))
        largest.append([row["case"], row["backend"], *sizes])
    return {"remat": table, "remat-depth": depth, "remat-largest": largest}


def monitor(rows: Rows) -> dict[str, Table]:
    columns = {"two": "`gradient_norm`, `clipped`", "three": "And `noise_scale`"}
    table: Table = [["Backend", "Unmonitored, ms", *columns.values()]]
    for row in rows:
        costs = [spread(row, name, "none") for name in columns]
        plain = f"{np.median(row['milliseconds']['none']):.0f}"
        table.append([row["backend"], plain, *costs])
    return {"monitor": table}


def padding(rows: Rows) -> dict[str, Table]:
    header = ["Backend", "Distance", "Speed-up", "Without the option", "`evaluate`"]
    table: Table = [[*header, "Cost with no padding", "First epoch, s"]]
    for row in rows:
        found = (
            ratios(row, "built-in", "trimmed", "seconds"),
            ratios(row, "built-in", "untrimmed", "seconds"),
            ratios(row, "built-in", "trimmed", "evaluating"),
            ratios(row, "trimmed", "untrimmed", "no_padding"),
        )
        cells = [f"{mid:.2f}× ±{(high - low) / 2:.2f}" for low, mid, high in found]
        first = [f"{row['first_epoch'][name]:.0f}" for name in ("built-in", "trimmed")]
        table.append([row["backend"], f"{row['error']:.0e}", *cells, ", ".join(first)])
    shares = {"Real tokens": rows[0]["real"]}
    shares |= {f"Computed on {row['backend']}": row["computed"] for row in rows}
    limits: Table = [["Positions", "Share of all", "Speed-up if time followed them"]]
    limits += [[name, f"{x:.0%}", f"{1 / x:.1f}×"] for name, x in shares.items()]
    return {"padding": table, "padding-limit": limits}


def processes(rows: Rows) -> dict[str, Table]:
    names = {"built-in": "Keras's built-in", "model": "model", "optimizer": "optimizer"}
    counts = ["Sums of gradients", "All collectives", "MB sent", "Of the built-in's"]
    table: Table = [["Backend", "Workload", "Strategy", *counts, "ms", "Speed-up"]]
    for row in rows:
        sent, place = row["bytes"], [row["backend"], row["workload"]]
        for kind, name in names.items():
            share = sent["built-in"] / sent[kind]
            sends = [f"{row[key][kind]:g}" for key in ("sums", "collectives")]
            sends += [
                f"{sent[kind] / 1e6:.1f}",
                "1" if share < 1.05 else f"1/{share:.1f}",
            ]
            time = f"{np.median(row['milliseconds'][kind]):.0f}"
            gain = "" if kind == "built-in" else spread(row, "built-in", kind)
            table.append([*place, name, *sends, time, gain])
    return {"processes": table}


def soak(rows: Rows) -> dict[str, Table]:
    table: Table = [
        ["Backend", "Strategy", "Windows", "Memory growth, MB", "New traces"]
    ]
    for row in rows:
        traces = "eager" if row["traces"] is None else row["traces"]
        table.append(
            [
                row["backend"],
                row["strategy"],
                f"{row['windows']:,}",
                f"{row['growth_mb']:.1f}",
                traces,
            ]
        )
    return {"soak": table}


def exactness(rows: Rows) -> dict[str, Table]:
    header = ["Case", "Model strategy", "Keras's built-in"]
    tables: dict[str, Table] = {"exactness": [header], "exactness-own-code": [header]}
    for row in rows:
        name = "exactness" if row["kind"] == "stock" else "exactness-own-code"
        tables[name].append(
            [row["case"], *map(distance, (row["ours"], row["built_in"]))]
        )
    return tables


def slicing(rows: Rows) -> dict[str, Table]:
    table: Table = [["Backend", "Gradient penalty", "Distance", "Time", "Compiling, s"]]
    for time, compiling in zip(rows[::2], rows[1::2], strict=True):
        table.append(
            [
                time["backend"],
                "yes" if time["has_penalty"] else "no",
                f"{time['distance']:.0e}",
                f"**{ratios(time, 'sliced', 'inexact', 'seconds')[1]:.2f}×**",
                ", ".join(f"{x:.1f}" for x in compiling["compile_seconds"].values()),
            ]
        )
    return {"slicing": table}


SUITES = {
    f.__name__: f
    for f in (
        *(models, exactness, speed, interfaces, memory, losses, slicing, padding),
        *(totals, head, remat, peaks, levels, levels_memory, levels_exactness, sweeps),
        *(monitor, processes, soak),
    )
}
