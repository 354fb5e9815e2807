"""Amaxes, and the scales that follow from them."""

import triton
import triton.language as tl

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def scale_for(amax: tl.tensor, limit: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """Returns the scale that takes `amax` to `limit`, or 1 if `amax` is zero."""
    scale = tl.minimum(tl.div_rn(tl.cast(limit, tl.float32), amax), FLOAT_MAX)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(amax > 0, scale, 1.0)


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.cast(1.0, tl.float32), scale)


@triton.jit
def infinity_to_nan(tile: tl.tensor) -> tl.tensor:
    """Returns the tile with NaN for infinity.

    A cast would saturate infinity, but it keeps NaN, and a maximum drops NaN.
    """
    return tl.fma(tile, 0.0, tile)


@triton.jit
def store_scale(pair: tl.tensor, scale: tl.tensor) -> None:
    """Stores a tensor's scale, after its inverse."""
    tl.store(pair, inverse(scale))
    tl.store(pair + 1, scale)


@triton.jit
def fold_amaxes(pointers: tl.tensor, amaxes: tl.tensor, mask: tl.tensor) -> None:
    """Raises the amaxes in memory to these. Floats that are not negative are ordered as their bits are."""
    tl.atomic_max(pointers.to(tl.pointer_type(tl.int32)), amaxes.to(tl.int32, bitcast=True), mask, sem="relaxed")
