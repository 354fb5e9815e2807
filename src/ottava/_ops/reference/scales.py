"""The delayed-scaling update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.formats import Cast, QuantFormat
from ottava._core.specs import ScaleUpdate
from ottava._ops.reference.amax import scale_for


def update_scales(states: Sequence[tuple[Tensor, Tensor]], update: ScaleUpdate) -> Tensor:
    """Advances each `(scale, history)` in place, and returns the old scales end to end."""
    before = torch.cat([scale for scale, _ in states])
    for scale, history in states:
        newest = history[0]
        past = history[1:].nan_to_num(0.0, 0.0)
        amax = newest if update.most_recent else torch.cat((newest[None], past)).amax(0)
        scale.copy_(torch.where(newest > 0, next_scale(amax, scale, update.limit), scale))
        history.copy_(torch.where(newest > 0, rolled(history), history))
    return before


def next_scale(amax: Tensor, scale: Tensor, limit: float) -> Tensor:
    """Returns the scale for each `amax`, or the old `scale` where that is zero or not finite."""
    return torch.where((amax > 0) & amax.isfinite(), scale_for(amax, Cast(QuantFormat(torch.float32), limit)), scale)


def rolled(history: Tensor) -> Tensor:
    """Returns the history with row 0 as the last, the oldest row dropped, and zeros in row 0."""
    result = history.roll(-1, 0)
    result[0].zero_()
    return result
