"""The results as lines of text."""

from collections.abc import Callable, Sequence
from typing import Any

from ottava._tools.bench.results import TOP, Ladder, Status, fp8_pays_from
from ottava._tools.bench.settings import Work


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ms": ("ms", "{:,.2f}".format),
    "spread": ("spread", "{:.0%}".format),
    "speedup": ("speed-up", "{:.2f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "tflops": ("TFLOPS", lambda tflops: f"{tflops:.0f}" if tflops >= 10 else f"{tflops:.2g}"),
    "forward_launches": ("forward", str),
    "launches": ("launches", str),
    "kept_bytes": ("kept MiB", _mebibytes),
    "peak_bytes": ("peak MiB", _mebibytes),
    "error": ("error", "{:.3f}".format),
}


def title(work: Work) -> str:
    if work.experts:
        return (
            f"{work.top_k} of {work.experts} experts: layers {work.layers}, width {work.hidden}, MLP {work.ffn}, "
            f"batch {work.batch}, sequence {work.sequence}"
        )
    grouped = f", KV heads {work.kv_heads}" if work.kv_heads != work.heads else ""
    return (
        f"{work.style} style: layers {work.layers}, width {work.hidden}, MLP {work.ffn}, heads {work.heads}{grouped}, "
        f"batch {work.batch}, sequence {work.sequence}"
    )


def ladder_lines(ladder: Ladder) -> list[str]:
    """A row for each rung. A column with no figure in it is left out."""
    timed = {name: ladder.figures(name) for name in ladder.times}
    keys = [key for key in _COLUMNS if any(figures[key] is not None for figures in timed.values())]
    rows = [["", *(_COLUMNS[key][0] for key in keys)]]
    for name in ladder.results:
        values = [(key, timed[name][key]) for key in keys] if name in timed else []
        rows.append([name, *("-" if value is None else _COLUMNS[key][1](value) for key, value in values)])
    heading, *lines = _aligned(rows)
    for index, result in enumerate(ladder.results.values()):
        status = "" if result.status is Status.OK else f"{result.status}: "
        if result.reason:
            lines[index] += f"  {status}{result.reason.splitlines()[0]}"
    return [heading, *lines] if keys else lines


def sweep_lines(ladders: Sequence[Ladder]) -> list[str]:
    """FP8's gain at each width, and where it starts to pay."""
    gains = {ladder.work.hidden: gain for ladder in ladders if (gain := ladder.fp8_gain) is not None}
    if not gains:
        return [f"No width has a time for both {TOP} and a BF16 rung."]
    rows = [["width", *map(str, gains)], ["gain", *(f"{gain:.2f}" for gain in gains.values())]]
    width = fp8_pays_from(ladders)
    verdict = (
        f"FP8 pays from width {width}." if width else f"FP8 does not pay at width {max(gains)}, the greatest timed."
    )
    return [f"The speed of {TOP} over the fastest BF16 rung:", *_aligned(rows), verdict]


def _aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left and the rest to the right. A row may stop short."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
