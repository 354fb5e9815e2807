"""The plot of amax over time."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

from ottava._report.records import ROLES, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NAMED = 8  # Lines that get a colour and a name in each panel.
_LABEL = 60  # Characters.


def draw(rows: Sequence[Row]) -> "Figure":
    try:
        from matplotlib.figure import Figure  # Not pyplot, which would look for a display.
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install 'ottava[plot]'") from error
    figure = Figure(figsize=(11, 8), layout="constrained")
    panels = figure.subplots(len(ROLES), sharex=True)
    for axes, role in zip(panels, ROLES, strict=True):
        _draw_panel(axes, [row for row in rows if row.tensor == role and any(row.amax_history)])
        axes.set_ylabel(f"amax of {role}")
    panels[-1].set_xlabel("steps or monitored calls, up to the latest")
    return figure


def _draw_panel(axes: "Axes", rows: Sequence[Row]) -> None:
    if not rows:
        axes.text(0.5, 0.5, "no history", ha="center", transform=axes.transAxes)
        return
    rows = sorted(rows, key=lambda row: max(row.amax_history) / median(filter(None, row.amax_history)), reverse=True)
    for rank, row in enumerate(rows):
        steps, amaxes = range(1 - len(row.amax_history), 1), [amax or math.nan for amax in row.amax_history]
        if rank < _NAMED:
            axes.plot(steps, amaxes, ".-", markersize=3, linewidth=1, label=_label(row.layer))
        else:
            axes.plot(steps, amaxes, ".-", markersize=1, linewidth=0.5, color="0.75", zorder=1)
    axes.set_yscale("log")
    axes.grid(alpha=0.3)
    for text in axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8).get_texts():
        text.set(parse_math=False, usetex=False)


def _label(name: str) -> str:
    """Returns a label in ASCII, which every font has. Its space keeps matplotlib from hiding a name like `_x`."""
    name = name if name.isascii() and name.isprintable() else ascii(name)
    return " " + (name if len(name) <= _LABEL else "..." + name[3 - _LABEL :])
