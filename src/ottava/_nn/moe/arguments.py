"""Checks of counts and indices. Their values are checked only on the host, so that it never waits for a GPU."""

from collections.abc import Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from ottava._core.tensors import require_dense
from ottava._runtime import hardware

Counts = Sequence[int] | Tensor


def positive(name: str, value: int) -> int:
    """Returns the argument called `name`, which must be an integer above zero."""
    if not isinstance(value, SupportsIndex) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def require_integers(name: str, x: Tensor, ndim: int | None = None) -> None:
    """Raises unless the argument called `name` is a tensor of integers, with `ndim` dimensions if that is given."""
    require_dense(name, x)
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {x.dtype}")
    if ndim not in (None, x.ndim):
        raise ValueError(f"{name} must have {ndim} dimensions, not the shape {list(x.shape)}")


def require_on(device: torch.device, **tensors: Tensor) -> None:
    """Raises unless these arguments are on the input's device."""
    for name, x in tensors.items():
        if x.device != device:
            raise RuntimeError(f"The input is on {device}, but {name} is on {x.device}. Move one")


def require_within(name: str, x: Tensor, lowest: int, highest: int) -> None:
    """Raises IndexError if `x` is on the host and has a value outside these bounds."""
    if x.is_cpu and len(wrong := x[(x.long() < lowest) | (x.long() > highest)]):
        raise IndexError(f"{name} must be from {lowest} to {highest}, but it has {int(wrong[0])}")


def checked_counts(name: str, counts: Counts, length: int | None, total: int | None, device: torch.device) -> Tensor:
    """Returns `length` counts that sum to `total` as int64 on `device`. Either may be None for any."""
    counts = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
    require_integers(name, counts, ndim=1)
    if length not in (None, len(counts)):
        raise ValueError(f"{name} must have {length} counts, not {len(counts)}")
    if not counts.is_cpu:
        require_on(device, **{name: counts})
        return counts.long()
    if (counts < 0).any() or total not in (None, int(counts.sum())):
        wanted = "" if total is None else f" and sum to the input's {total} rows"
        raise ValueError(f"{name} must not be negative{wanted}, but it is {counts.tolist()}")
    if hardware.is_capturing(device):
        raise RuntimeError(f"A CUDA graph cannot copy {name} from the host. Pass it as a tensor on the GPU")
    return counts.to(device, torch.int64, non_blocking=not counts.is_pinned())  # The caller may reuse pinned memory.
