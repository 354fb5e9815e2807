"""The delayed-scaling update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._ops.twins.quantize import scale_for
from ottava._records import Cast, Update


def update_scales(states: Sequence[tuple[Tensor, Tensor]], update: Update) -> Tensor:
    """Advance each `(scale [n], history [L, n])` in place. A slot whose row 0 is zero stays as it is.

    Returns the scales as they were, end to end.
    """
    before = torch.cat([scale for scale, _ in states])
    for scale, history in states:
        newest = history[0]
        past = history[1:].nan_to_num(0.0, 0.0)
        amax = newest if update.most_recent else torch.cat((newest[None], past)).amax(0)
        scale.copy_(torch.where(newest > 0, next_scale(amax, scale, update.limit), scale))
        history.copy_(torch.where(newest > 0, rolled(history), history))
    return before


def next_scale(amax: Tensor, scale: Tensor, limit: float) -> Tensor:
    return torch.where((amax > 0) & amax.isfinite(), scale_for(amax, Cast(torch.float32, limit)), scale)


def rolled(history: Tensor) -> Tensor:
    """Row 0 becomes the last, the oldest row is dropped, and row 0 starts again from zero."""
    result = history.roll(-1, 0)
    result[0].zero_()
    return result
