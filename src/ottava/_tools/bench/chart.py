"""The chart: bars for one work, or a line for each rung over a sweep."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ottava._tools.bench import table
from ottava._tools.bench.results import Ladder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BF16_COLOR, _FP8_COLOR = "tab:gray", "tab:green"


def write_chart(path: Path, title: str, ladders: Sequence[Ladder]) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    if len(ladders) == 1:
        title += "\n" + table.title(ladders[0].work)
        _draw_ladder(figure, ladders[0])
    else:
        _draw_sweep(figure.subplots(), ladders)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=120)


def _draw_ladder(figure: "Figure", ladder: Ladder) -> None:
    panels = [("milliseconds a step", "{:,.2f}", ladder.times)]
    if kept := {name: r.kept_bytes / 2**20 for name, r in ladder.results.items() if r.kept_bytes is not None}:
        panels.append(("MiB kept for backward", "{:,.0f}", kept))
    names = list(ladder.results)
    colors = [_FP8_COLOR if result.fp8 else _BF16_COLOR for result in ladder.results.values()]
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (label, form, values) in zip(row, panels, strict=True):
        bars = axes.barh(names, [values.get(name, 0) for name in names], color=colors)
        texts = [form.format(values[name]) if name in values else str(ladder.results[name].status) for name in names]
        axes.bar_label(bars, texts, padding=3)
        axes.set(xlabel=label, xlim=(0, 1.2 * max(values.values(), default=0) or 1))
    row[0].invert_yaxis()


def _draw_sweep(axes: "Axes", ladders: Sequence[Ladder]) -> None:
    widths = [ladder.work.hidden for ladder in ladders]
    for name, result in ladders[0].results.items():
        speedups = [ladder.figures(name)["speedup"] for ladder in ladders]
        if any(speedups):
            axes.plot(widths, [s or math.nan for s in speedups], "o-" if result.fp8 else "s--", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(widths, [str(width) for width in widths])
    axes.minorticks_off()
    axes.set(xlabel="width", ylabel="speed over the baseline", ylim=(0, None))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
