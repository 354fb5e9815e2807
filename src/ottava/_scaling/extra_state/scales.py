"""What a module saves under delayed scaling, and the conditions it must meet."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .errors import ExtraStateError


class SavedScales(NamedTuple):
    """FP32 scales `[n]` and amax histories `[L, n]`. The two directions share L, and each has its own n."""

    scale_fwd: torch.Tensor
    amax_history_fwd: torch.Tensor
    scale_bwd: torch.Tensor
    amax_history_bwd: torch.Tensor


def checked_scales(fields: Mapping[str, object]) -> SavedScales:
    """Returns contiguous CPU copies of the four tensors in `fields`, or raises if they are not a usable set."""
    scales = SavedScales(*(_cpu_copy(name, fields.get(name)) for name in SavedScales._fields))
    _check_direction("forward", scales.scale_fwd, scales.amax_history_fwd)
    _check_direction("backward", scales.scale_bwd, scales.amax_history_bwd)
    rows_fwd, rows_bwd = len(scales.amax_history_fwd), len(scales.amax_history_bwd)
    if rows_fwd != rows_bwd:
        raise ExtraStateError(f"has amax histories of different lengths, {rows_fwd} forward and {rows_bwd} backward")
    return scales


def _cpu_copy(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        raise ExtraStateError(f"has no dense data for {name}")
    if value.dtype != torch.float32:
        raise ExtraStateError(f"holds {name} as {value.dtype}, not torch.float32")
    return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _check_direction(direction: str, scale: torch.Tensor, history: torch.Tensor) -> None:
    if scale.ndim != 1 or history.shape[1:] != scale.shape or history.numel() == 0:
        raise ExtraStateError(
            f"has {direction} scales of shape {list(scale.shape)} and a history of shape {list(history.shape)}, "
            "where non-empty [n] and [L, n] are expected"
        )
    if not (scale.isfinite() & (scale > 0)).all():
        raise ExtraStateError(f"has a {direction} scale that is not finite and positive")
    # Infinity and NaN pass: a step that overflowed can leave them in a sound checkpoint.
    if (history < 0).any():
        raise ExtraStateError(f"has a negative amax in its {direction} history")
