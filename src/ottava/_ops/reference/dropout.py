"""The kernels' dropout mask, bit for bit, in 64-bit integers."""

import torch
from torch import Tensor

from ottava._core.specs import Dropout

_LOW_32 = 0xFFFFFFFF


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _LOW_32
    bits = (bits ^ (bits >> 15)) * (0x846CA68B - 2**32) & _LOW_32  # The same modulo 2^32, and cannot overflow.
    return bits ^ (bits >> 16)


def random_bits(seed: Tensor, height: int, width: int) -> Tensor:
    """Returns 32 random bits for each element of a matrix."""
    rows, columns = (torch.arange(size, device=seed.device) for size in (height, width))
    row_keys, column_keys = _mix(_mix(rows) ^ seed), _mix(columns ^ (seed >> 32))
    return _mix(row_keys[:, None] + column_keys)


def drop(x: Tensor, dropout: Dropout) -> Tensor:
    draws = random_bits(dropout.seed, *x.shape) >> 8
    rate = torch.tensor(dropout.rate, dtype=torch.float32, device="cpu")
    return x * torch.where(draws >= int(rate * 2**24), float(1 / (1 - rate)), 0.0)
