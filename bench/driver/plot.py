"""Draws the sweep of message sizes."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from driver.stacks import SENNIT
from driver.turns import Case, Row, size_name


def draw(rows: dict[Case, Row], title: str, path: Path) -> None:
    # Text stays text and identifiers stay fixed, so the file is small and changes only with the figures.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sennit"})
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title)
    panels = {"latency": "One-way latency (µs), lower is better", "stream": "Stream (GB/s), higher is better"}
    for index, (pattern, label) in enumerate(panels.items()):
        axes = figure.add_subplot(1, 2, index + 1)
        shown = {case.size: row for case, row in rows.items() if case.pattern == pattern}
        for stack in next(iter(shown.values())).batches:
            times = {size: time for size, row in shown.items() if (time := row.microseconds(stack))}
            values = [time if pattern == "latency" else size / time / 1e3 for size, time in times.items()]
            ours = stack == SENNIT
            axes.plot(
                list(times), values, label=stack, linewidth=2.5 if ours else 1.2, color="k" if ours else None
            )
        axes.set_xscale("log", base=2)
        if pattern == "latency":
            axes.set_yscale("log")
        ticks = list(shown)[::2]
        axes.set_xticks(ticks, [size_name(size) for size in ticks], fontsize=8)
        axes.set(xlabel="Message size", title=label)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
