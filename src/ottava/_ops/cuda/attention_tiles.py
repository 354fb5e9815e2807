"""The tiles of the attention kernels, by head size and chip."""

import functools
from typing import NamedTuple

from ottava._core.sizes import next_power_of_2
from ottava._runtime.launch import Const, Options


class Tile(NamedTuple):
    """The work of one program, which owns this many `rows` and takes the other side's tokens `step` at a time."""

    rows: Const
    step: Const
    options: Options


class Tiling(NamedTuple):
    forward: Tile
    query_gradient: Tile
    key_gradient: Tile  # Its step must divide the rows of `query_gradient`, whose statistics it reads.


def tile(rows: int, step: int, warps: int, stages: int) -> Tile:
    return Tile(Const(rows), Const(step), Options(warps, stages))


@functools.cache
def tiling(capability: int, width: int, itemsize: int, heavy_scores: bool) -> Tiling:
    """Returns the tiles of the three training kernels. `width` is the larger padded head size.

    Scores are heavy if each needs more than a scale: a bias or a mask takes shared memory, and dropout or a softcap
    takes registers.
    """
    if itemsize == 4:  # Each product takes three passes, and each operand is held in two parts.
        return Tiling(*[tile(32, 32, 4, 1) if width <= 64 else tile(16, 16, 4, 1)] * 3)
    if capability == 90:  # A group of 4 warps takes 64 rows.
        if width > 128:
            return Tiling(tile(128, 32 if heavy_scores else 64, 8, 2), tile(128, 32, 8, 2), tile(64, 32, 8, 2))
        step = 32 if heavy_scores else 64
        if width > 64:
            return Tiling(tile(128, 64, 8, 3), tile(128, step, 8, 3), tile(128, step, 8, 3))
        return Tiling(tile(64, 64, 4, 3), tile(64, step, 4, 3), tile(64, step, 4, 3))
    # These fit the 99 KiB of the smallest chips.
    if width > 128:
        return Tiling(tile(64, 16, 4, 2), tile(32, 16, 4, 2), tile(32, 16, 4, 2))
    step = 32 if heavy_scores or width > 64 else 64
    return Tiling(tile(128, step, 8, 2), tile(64, step, 4, 2), tile(64, step, 4, 2))


@functools.cache
def decode_tile(group_size: int, width: int, itemsize: int, is_fp8: bool, programs_per_sm: int) -> Tile:
    """Returns the tile of the decoding kernel.

    Blocks of 16 KiB of keys keep an SM's loads going, and the programs on an SM share that. Widening an FP8 cache takes
    so many instructions that each warp needs a block of its own.
    """
    rows = max(16, next_power_of_2(group_size))
    if is_fp8 and itemsize == 2:
        warps = max(4 if programs_per_sm <= 2 else 1, rows * width // 2048)  # Or else the sums would spill.
        return tile(rows, warps * min(32, 4096 // width), warps, 3)
    block = 16384 if programs_per_sm == 1 else 8192 if programs_per_sm == 2 else 4096
    step = min(64, max(16, block // (width * itemsize)))
    return tile(rows, step, 4 if programs_per_sm == 1 else 2, 3 if itemsize == 2 else 1)
