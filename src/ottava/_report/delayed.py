"""Reads each operand's scale and amax history out of a module's delayed scales."""

import math
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

import torch

from ottava._core.formats import E4M3
from ottava._scaling.delayed import slot_counts
from ottava._scaling.extra_state import SavedScales
from ottava._scaling.plan import Role


class Slot(NamedTuple):
    scale: float | None = None
    history: tuple[float, ...] = ()  # Oldest first.


def slots_of(saved: SavedScales | None, gemms: int) -> dict[tuple[int, Role], Slot]:
    """Returns the slots that have been used, by GEMM and role."""
    if saved is None:
        return {}
    slots = {}
    directions: tuple[tuple[tuple[Role, ...], torch.Tensor, torch.Tensor], ...] = (
        (("input", "weight"), saved.scale_fwd, saved.amax_history_fwd),
        (("grad",), saved.scale_bwd, saved.amax_history_bwd),
    )
    for roles, scale, history in directions:
        scales, histories = scale.tolist(), history.roll(-1, 0).t().tolist()  # Row 0 is the newest.
        stride, scaled = len(scales) // gemms, any(value != 1 for value in scales)  # Ones alone stand for no scales.
        for gemm in range(gemms):
            for index, role in enumerate(roles[:stride], gemm * stride):
                amaxes = tuple(amax for amax in histories[index] if 0 < amax < math.inf)
                if amaxes or scales[index] != 1:
                    slots[gemm, role] = Slot(scales[index] if scaled else None, amaxes)
    return slots


def merge_groups(saved: SavedScales, groups: int) -> SavedScales:
    """Returns one set of scales for each grouped GEMM: the largest amax and the smallest scale among its groups."""

    def merged(scale: torch.Tensor, history: torch.Tensor, slots: int) -> tuple[torch.Tensor, torch.Tensor]:
        smallest = scale.where(scale != 1, math.inf).view(-1, groups, slots).amin(1).flatten()
        return smallest.nan_to_num(posinf=1.0), history.view(len(history), -1, groups, slots).amax(2).flatten(1)

    forward, backward = slot_counts(1)
    return SavedScales(*merged(*saved[:2], forward), *merged(*saved[2:], backward))


def gradient_format(slots: Iterable[Slot]) -> torch.dtype:
    """Returns the format that saved gradient scales were made for, since no recipe is saved.

    Most scales take their largest or newest amax to the top of their format, or below.
    """
    top, known = torch.finfo(E4M3).max, [(slot.scale, slot.history) for slot in slots if slot.scale and slot.history]
    if not known:
        return torch.float8_e5m2
    peak = median(scale * max(history) for scale, history in known)
    newest = median(scale * history[-1] for scale, history in known)
    # Amaxes that wait to be shared between ranks are in no scale yet, and may lie a little above the top.
    return E4M3 if peak < 1.5 * top or math.isclose(newest, top, rel_tol=1e-4) else torch.float8_e5m2
