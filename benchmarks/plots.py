"""The figure that the manual and the paper share."""

from matplotlib.figure import Figure

from benchmarks.figures import EXACT, Rows, by_run, ratios, where

WAYS = {
    "model": ("gradient_accumulator", "o", "tab:blue"),
    "built-in": ("Keras's built-in", "x", "tab:orange"),
    "large batch": ("large batch", "s", "grey"),
}


def models(rows: Rows, peak_rows: Rows) -> Figure:
    """Memory, time and distance on the real architectures, for the first backend."""
    rows = [row for row in rows if where(row) == rows[0]["backend"]]
    by_case = by_run(peak_rows, "peak_mb")
    peaks = [by_case[row["model"], row["backend"]] for row in rows]
    figure = Figure((8, 3), layout="constrained")
    panels = memory, time, distance = figure.subplots(1, 3, sharey=True)
    for run, (label, marker, colour) in WAYS.items():
        # The large batch's distance is that of its own rounding.
        key = "reversed" if run == "large batch" else run
        columns = (
            [peak[run] / peak["built-in"] for peak in peaks],
            [ratios(row, run, "built-in")[1] for row in rows],
            [row["distances"][key] for row in rows],
        )
        for axes, values in zip(panels, columns, strict=True):
            style = {"color": colour, "label": label, "fillstyle": "none"}
            axes.plot(values, range(len(rows)), marker, **style)
    distance.axvline(EXACT, color="grey", linewidth=1)
    distance.set(xscale="log", xlabel="distance")
    memory.set(xscale="log", xlabel="peak memory, built-in = 1")
    ticks = [0.1, 0.3, 1, 3]
    memory.set_xticks(ticks, list(map(str, ticks)))
    memory.minorticks_off()
    time.set(xlabel="time, built-in = 1", xlim=0)
    distance.set_yticks(range(len(rows)), [row["model"] for row in rows])
    distance.invert_yaxis()
    for axes in panels:
        axes.grid(axis="y", color="0.9")
    handles, labels = time.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
    return figure
