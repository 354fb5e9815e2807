"""A report as text."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from ottava._report.records import ExpertLoad, LayerPath, Row, printable

_WIDTH = 120
_PATHS = {"one node": "fused into one autograd node", "blocks": "fused blocks", "modules": "not fully fused"}
_NAMES = 3  # Columns of text, which come first.
_WIDEST = 72  # A longer name pushes its own row aside, and no other.


def as_table(
    rows: Sequence[Row], advice: Sequence[str], paths: Sequence[LayerPath] = (), loads: Sequence[ExpertLoad] = ()
) -> str:
    reasons = {why: number for number, why in enumerate(dict.fromkeys(row.why for row in rows), 1)}
    lines = [["layer", "tensor", "precision", "scale", "amax", "peak", "history", "headroom", "saturated", "flushed"]]
    for row in rows:
        history = row.amax_history
        figures = row.scale, history[-1] if history else None, max(history, default=None)
        lines.append(
            [
                *(printable(row.layer), row.tensor, f"{row.precision} [{reasons[row.why]}]"),
                *("-" if figure is None else f"{figure:.3g}" for figure in figures),
                str(len(history) or "-"),
                "-" if row.headroom is None else f"{row.headroom:z.1f}",
                *("-" if share is None else f"{100 * share:.3g}%" for share in (row.saturated, row.flushed)),
            ]
        )
    if all(row.saturated is None for row in rows):
        lines = [line[:-2] for line in lines]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*lines, strict=True)]
    table = [
        "  ".join(cell.ljust(widths[i]) if i < _NAMES else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in lines
    ]
    notes = [f"[{number}] {why}" for why, number in reasons.items()]
    closing = ["Advice:", *map(_bullet, advice)] if advice else ["No advice: these numbers show nothing wrong."]
    return "\n".join([*table, "", *notes, "", *_fusion(paths), *_experts(loads), *closing] if rows else closing)


def _fusion(paths: Sequence[LayerPath]) -> list[str]:
    """Returns a line for each way in which layers ran."""
    layers = defaultdict(list)
    for entry in paths:
        layers[_PATHS[entry.path] + (entry.why and f", because {entry.why}")].append(printable(entry.layer))
    lines = [f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {how}." for how, names in layers.items()]
    return ["Fusion:", *map(_bullet, lines), ""] if lines else []


def _experts(loads: Sequence[ExpertLoad]) -> list[str]:
    """Returns a line for each layer of experts."""
    lines = [
        f"{printable(load.layer)}: {' '.join(map(str, load.tokens))}. The most is {load.imbalance:.2g} times the mean."
        for load in loads
    ]
    return ["Tokens of each expert:", *map(_bullet, lines), ""] if lines else []


def _bullet(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
