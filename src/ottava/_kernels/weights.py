"""Passes over weights that are not one matrix in high precision."""

import triton.language as tl

from ottava._core.formats import BLOCK
from ottava._kernels.common.output import QuantOutput, load_scale, store_amax, write_output, zero_amax
from ottava._kernels.common.tile import load_tile, program_tile, store_tile
from ottava._runtime.launch import Kernel

_BLOCK = tl.constexpr(BLOCK)


@Kernel
def widen_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_SCALED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Dequantizes a stored weight. A tile lies within one 128x128 block."""
    coords = program_tile(height, width, ROWS, COLUMNS, WARPS)
    if BLOCK_SCALED:
        scales += coords.row // _BLOCK * tl.cdiv(width, _BLOCK) + coords.column // _BLOCK
    store_tile(result, coords, load_tile(data, coords).to(tl.float32) * tl.load(scales))


@Kernel
def stack_kernel(
    parts: tl.tuple,
    scales: tl.tuple,
    starts: tl.tuple,
    out: QuantOutput,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Casts several matrices as if they were one, in which each begins at its row of `starts`.

    Matrices in FP8 come with their inverse `scales`. A tile lies within one matrix.
    """
    coords = program_tile(height, width, ROWS, COLUMNS, WARPS)
    source = parts[0]
    for index in tl.static_range(1, len(parts)):
        if coords.row >= starts[index]:
            source = parts[index] - starts[index].to(tl.int64) * width
    tile = load_tile(source, coords).to(tl.float32)
    if scales is not None:
        inverse = scales[0]
        for index in tl.static_range(1, len(parts)):
            if coords.row >= starts[index]:
                inverse = scales[index]
        tile *= tl.load(inverse)
    store_amax(out, write_output(out, coords, tile, load_scale(out), zero_amax(coords)))
