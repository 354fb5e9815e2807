"""Sizes that several layers must agree on, and arithmetic on sizes."""

from torch import Tensor

ALIGNMENT = 16  # FP8 GEMMs need K and N to be multiples of this.
SMALL_M = 64  # Up to this many tokens, a GEMM takes as long as reading its weight does.
STRIP, PART = 16, 128  # A warp of the streamed GEMM takes this many rows of a weight at a time, and this much of each.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(count: int) -> int:
    """Returns a positive `count` rounded up to a power of two."""
    return 1 << (count - 1).bit_length()


def aligned(count: int) -> int:
    """Returns `count` rounded up to a multiple of `ALIGNMENT`."""
    return ceil_div(count, ALIGNMENT) * ALIGNMENT


def span(x: Tensor) -> int:
    """Returns the number of elements of memory from the first element of `x` to its last."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
