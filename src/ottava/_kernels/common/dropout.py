"""Dropout whose mask is a hash of the seed, row and column: any tiling makes the same one, and none is stored."""

import triton
import triton.language as tl

from ottava._core.specs import Dropout
from ottava._kernels.common.tile import TileCoords


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """Returns a 32-bit xorshift-multiply hash, with the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def random_bits(seed: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Returns 32 random bits for each element of a tile. `seed` points to an int64."""
    key = tl.load(seed)
    row_keys = _mix(_mix(coords.rows.to(tl.uint32)) ^ key.to(tl.uint32))
    column_keys = _mix(coords.columns.to(tl.uint32) ^ (key >> 32).to(tl.uint32))
    return _mix(row_keys[:, None] + column_keys[None, :])


@triton.jit
def drop(dropout: Dropout, coords: TileCoords, tile: tl.tensor) -> tl.tensor:
    """Returns the tile after dropout."""
    draws = random_bits(dropout.seed, coords) >> 8
    kept = draws >= tl.cast(dropout.rate * 16777216.0, tl.uint32)
    return tile * tl.where(kept, 1.0 / (1.0 - dropout.rate), 0.0)
