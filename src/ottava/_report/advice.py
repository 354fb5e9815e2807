"""Advice that follows from the numbers. docs/diagnosis.md lists the thresholds."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ottava._core.formats import E4M3
from ottava._report.records import Evidence, Sighting, describe, printable
from ottava._report.tally import CLIPPED
from ottava.recipe import DelayedScaling

# Delayed scaling clips a few values whenever an amax sets a record, and that does no harm.
_FAR_CLIPPED, _MANY_CLIPPED = -2.0, 0.01
_MANY_FLUSHED = 0.25  # The tail of a GELU can put a tenth of a sound tensor next to zero.
_JUMP = 8.0
_LARGEST_MARGIN = 4  # More would take too much of E4M3's 15 binades of normal numbers.
_BULK = 5  # Binades below its amax in which most of a tensor lies.


def in_likely_order(evidence: Sequence[Evidence]) -> list[Evidence]:
    """Returns the evidence for the forward pass in the order of the modules, and then that for the backward pass."""
    grads = [item for item in evidence if item.row.tensor == "grad"]
    return [item for item in evidence if item.row.tensor != "grad"] + grads[::-1]


def on_not_finite(sighting: Sighting | None, parameters: Sequence[str]) -> Iterator[str]:
    if sighting is not None:
        first = sighting.first
        yield (
            f"Infinity or NaN was first seen in {describe(first.layer, first.tensor)}, in the {first.phase} pass of "
            f"its monitored call {sighting.call}. {_origin(sighting)}"
        )
    if parameters:
        others = f", as do {len(parameters) - 1} more parameters" if len(parameters) > 1 else ""
        trace = "" if sighting else ", and run it inside ottava.monitor to find the source"
        yield f"{printable(parameters[0])} holds infinity or NaN{others}. Go back to an earlier checkpoint{trace}."


def _origin(sighting: Sighting) -> str:
    tensor, before = sighting.first.tensor, sighting.before
    if tensor not in ("input", "grad"):
        return "The parameter itself holds it: look at the optimizer's step, or at how it was loaded."
    after_backward = before is not None and before[1] == "grad"
    if before is None or (tensor == "input" and after_backward):
        text = "No layer was checked earlier in that pass: look at the data and at the modules ahead of it."
    elif tensor == "grad" and not after_backward:
        text = "Every operand of the forward pass was finite: look at the loss and at what follows this layer."
    else:
        text = (
            f"Just before, {describe(*before)} was finite: look at that layer's result and at what runs between the "
            "two, such as attention, an activation, a norm or a module that is not Ottava's."
        )
    if sighting.half:
        routine = " Under a GradScaler, an overflow now and then is routine." if tensor == "grad" else ""
        text += f" The tensor is FP16, which overflows at 65,504, and BF16 does not.{routine}"
    return text


def on_ranges(evidence: Sequence[Evidence]) -> Iterator[str]:
    """Advises on tensors whose range does not suit their scale, each for its first fault in the order of execution."""
    rules: tuple[tuple[Callable[[Evidence], float], Callable[[Evidence], str]], ...] = (
        (_clipping, _on_clipping),
        (_jump, _on_jump),
        (_flushing, _on_flushing),
        (_slack, _on_slack),
    )
    for severity, explain in rules:
        graded = [(item, severity(item)) for item in evidence]
        evidence = [item for item, grade in graded if not grade]
        for backward in (False, True):
            faults = [(item, grade) for item, grade in graded if grade and (item.row.tensor == "grad") == backward]
            if faults:
                # A fault spreads to what runs after it, so the first that is near the worst is the likeliest source.
                worst = max(grade for _, grade in faults)
                source = next(item for item, grade in faults if grade >= worst / 2)
                yield explain(source) + _also([item for item, _ in faults if item is not source])


def _also(others: Sequence[Evidence]) -> str:
    if not others:
        return ""
    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
    return f" The same is seen in {_named(others[0])}{more}."


def _named(item: Evidence) -> str:
    return describe(item.row.layer, item.row.tensor)


def _clipping(item: Evidence) -> float:
    """Binades by which the amax overshot the range."""
    if item.rounding is None or (room := item.rounding.least_headroom) is None:
        return 0.0
    harmful = room <= _FAR_CLIPPED or (room < CLIPPED and item.rounding.most_saturated >= _MANY_CLIPPED)
    return -room if harmful else 0.0


def _on_clipping(item: Evidence) -> str:
    assert item.rounding is not None
    binades, recipe = _clipping(item), item.rounding.recipe
    gap = _gap_between_peaks(item.row.amax_history) if item.rounding.clipped_calls > 1 else 0
    if isinstance(recipe, DelayedScaling) and gap > 1 and recipe.amax_compute_algo == "most_recent":
        cure = f'Peaks return within {gap} calls: use amax_compute_algo="max" with {_history_for(gap)}.'
    elif isinstance(recipe, DelayedScaling) and gap > recipe.amax_history_len:
        cure = f"Peaks return within {gap} calls, after the history has forgotten them: use {_history_for(gap)}."
    else:
        cure = _cover(binades, recipe.margin if isinstance(recipe, DelayedScaling) else 0)
    return (
        f"Values were clipped in {_named(item)}: its amax reached {2**binades:,.1f} times the range, and up to "
        f"{100 * item.rounding.most_saturated:.3g}% of a call's values saturated. {cure}"
    )


def _gap_between_peaks(history: Sequence[float]) -> int:
    threshold = max(history, default=0) * 2**CLIPPED
    peaks = [index for index, amax in enumerate(history) if amax >= threshold]
    return max((later - earlier for earlier, later in itertools.pairwise(peaks)), default=0)


def _history_for(gap: int) -> str:
    return f"amax_history_len={2 ** math.ceil(math.log2(2 * gap))}"


def _cover(binades: float, margin: float) -> str:
    if (needed := math.ceil(margin + binades)) <= _LARGEST_MARGIN:
        return f"DelayedScaling(margin={needed}) would have covered it."
    return "That is too much for a margin: use Float8CurrentScaling, whose scale follows each tensor as it comes."


def _largest_jump(history: Sequence[float]) -> tuple[float, int]:
    """Returns the largest ratio of an amax to all that came before it, and how many entries follow it."""
    records = itertools.accumulate(history, max)
    pairs = enumerate(zip(records, history[1:], strict=False), 2)
    return max(((amax / record, len(history) - count) for count, (record, amax) in pairs if record), default=(1.0, 0))


def _jump(item: Evidence) -> float:
    ratio, _ = _largest_jump(item.row.amax_history)
    return math.log2(ratio) if ratio >= _JUMP else 0.0


def _on_jump(item: Evidence) -> str:
    ratio, age = _largest_jump(item.row.amax_history)
    text = (
        f"The amax of {_named(item)} jumped {ratio:,.0f}-fold, at entry {len(item.row.amax_history) - age} of the "
        f"{len(item.row.amax_history)} in its history. Look at what feeds it."
    )
    margin = item.recipe.margin if isinstance(item.recipe, DelayedScaling) else 0
    if item.delayed and ratio > 2**margin:
        text += f" A delayed scale clips such a jump. {_cover(math.log2(ratio), 0)}"
    return text


def _flushing(item: Evidence) -> float:
    share = item.rounding.most_flushed if item.rounding else 0.0
    return share if share >= _MANY_FLUSHED else 0.0


def _on_flushing(item: Evidence) -> str:
    assert item.rounding is not None
    recipe, unused = item.rounding.recipe, item.rounding.most_headroom or 0.0
    if isinstance(recipe, DelayedScaling) and unused > _LARGEST_MARGIN:
        cure = f"Its scale left up to {unused:.0f} binades of the range unused: {_tighten(recipe.margin)}"
    elif recipe.nvfp4():
        cure = "That is usual in four bits. If training suffers, use MXFP8BlockScaling for this layer."
    elif item.row.tensor == "grad" and item.rounding.dtype == E4M3:
        cure = "Use fp8_format=Format.HYBRID, whose E5M2 gives gradients a far wider range."
    elif not (recipe.float8_block_scaling() or recipe.mxfp8()) and item.has_blocks:
        cure = "Its values span more than one scale can: use Float8BlockScaling."
    else:
        cure = f"Its values span more than FP8 can. {leave_out(item.exclude)}"
    return f"Up to {_flushing(item):.0%} of a call's non-zero values were flushed to zero in {_named(item)}. {cure}"


def _slack(item: Evidence) -> float:
    """Returns the headroom, if it pushes the bulk of a tensor below the format's normal numbers."""
    if not item.delayed or item.dtype is None or item.row.headroom is None:
        return 0.0
    info = torch.finfo(item.dtype)
    return item.row.headroom if item.row.headroom > math.log2(info.max / info.smallest_normal) - _BULK else 0.0


def _on_slack(item: Evidence) -> str:
    margin = item.recipe.margin if isinstance(item.recipe, DelayedScaling) else 0
    return (
        f"The scale of {_named(item)} leaves {_slack(item):.0f} binades of the range unused, so small values lose "
        f"their digits: {_tighten(margin)}"
    )


def _tighten(margin: float) -> str:
    change = f"a margin below {margin:g}" if margin > _LARGEST_MARGIN else "a shorter amax_history_len"
    return f"use {change}, or Float8CurrentScaling."


def leave_out(pattern: str | None) -> str:
    if pattern is None:
        return "Leave the layer out: call it under autocast(enabled=False)."
    return f"Leave the layer out: convert a fresh model with exclude=[{pattern!r}]."
