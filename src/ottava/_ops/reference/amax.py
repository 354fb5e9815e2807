"""Amaxes, the scales that follow from them, and the rounding of scaled values."""

import torch
from torch import Tensor

from ottava._core.formats import Cast


def finite_amax(x: Tensor) -> Tensor:
    """Returns the largest finite magnitude, or zero if there is none."""
    return x.nan_to_num(0.0, 0.0, 0.0).abs().amax() if x.numel() else x.new_zeros(())


def group_amaxes(x: Tensor, owners: Tensor, count: int) -> Tensor:
    """Returns the amax of each group of a grouped matrix in FP32, given the group of each row."""
    by_row = x.nan_to_num(0.0, 0.0, 0.0).abs().amax(1).float() if x.shape[1] else x.new_zeros(len(x)).float()
    return by_row.new_zeros(count + 1).scatter_reduce(0, owners, by_row, "amax")[:count]


def scale_for(amax: Tensor, cast: Cast) -> Tensor:
    """Returns the scale that takes each `amax` to the limit of `cast`, or 1 where it is zero."""
    amax = amax.clamp(min=cast.epsilon)
    # A number over a tensor would be computed as a product with the reciprocal, which rounds twice.
    scale = (torch.full_like(amax, cast.limit) / amax).clamp(max=torch.finfo(torch.float32).max)
    if cast.format.power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(amax > 0, scale, 1.0)


def infinity_to_nan(x: Tensor) -> Tensor:
    """Returns `x` with NaN for infinity, which a cast would saturate."""
    return x * 0 + x


def magnitudes(x: Tensor) -> Tensor:
    """Returns the absolute values, with zero for NaN."""
    return x.abs().nan_to_num(0.0)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x` rounded to nearest in an FP8 type. It saturates."""
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype, memory_format=torch.contiguous_format)
