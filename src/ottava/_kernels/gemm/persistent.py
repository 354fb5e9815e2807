"""A persistent GEMM for Hopper in plain Triton, in FP8 or 16 bits. The tensor cores idle during its epilogue."""

import triton
import triton.language as tl

from ottava._kernels.common.epilogue import Epilogue, apply_epilogue, load_inputs
from ottava._kernels.common.output import QuantOutput, load_scale, store_amax
from ottava._kernels.common.tile import tile_at
from ottava._runtime.launch import Kernel

_BAND = tl.constexpr(16)


@triton.jit
def tile_position(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor = _BAND
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and the column of a tile, counted in tiles.

    Tiles go down a band of rows before they go across, so that those in flight share their operands in L2.
    """
    top = tile // (across * band) * band
    height = tl.minimum(down - top, band)
    within = tile % (across * band)
    return top + within % height, within // height


@triton.jit
def _split(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the left and right halves of a tile. In an accumulator's layout this moves no data."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def slices_of(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a tile cut into slices of `WIDTH` columns."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = _split(tile)
        return slices_of(left, WIDTH) + slices_of(right, WIDTH)


@triton.jit
def tensor_descale(a_scales: tl.tensor, b_scales: tl.tensor) -> tl.tensor:
    """Returns the product of the inverse scales of those operands that have one for the whole tensor."""
    return tl.load(b_scales) if a_scales is None else tl.load(a_scales) * tl.load(b_scales)


@Kernel
def gemm_persistent_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_scales: tl.tensor,
    a_row_scales: tl.tensor,
    b_scales: tl.tensor,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    B_IS_K_MAJOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Multiplies `a [tokens, depth]` by `b [width, depth]` transposed, or by `b [depth, width]`.

    In FP8, `a` has either one scale or one for each row. The epilogue runs on slices of the tile, one after another,
    which keeps it within the registers.
    """
    ROWS: tl.constexpr = a.block_shape[0]
    DEPTH: tl.constexpr = a.block_shape[1]
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    scale, row_amax = load_scale(out), tl.zeros((ROWS,), tl.float32)
    if b_scales is not None:
        descale = tensor_descale(a_scales, b_scales)

    # The epilogue counts tiles for itself. That frees the pipeliner to load the next tile's operands meanwhile.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tile_position(tile, down, across)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(depth, DEPTH)):
            right = b.load([j * COLUMNS, k * DEPTH]).T if B_IS_K_MAJOR else b.load([k * DEPTH, j * COLUMNS])
            total = tl.dot(a.load([i * ROWS, k * DEPTH]), right, total)

        i, j = tile_position(finished, down, across)
        finished += tl.num_programs(0)
        if a_row_scales is not None:
            rows = i * ROWS + tl.arange(0, ROWS)
            total *= (tl.load(a_row_scales + rows, rows < tokens, other=0.0) * descale)[:, None]
        elif b_scales is not None:
            total *= descale
        slices = slices_of(total, SLICE)
        for s in tl.static_range(COLUMNS // SLICE):
            coords = tile_at(i * ROWS, j * COLUMNS + s * SLICE, tokens, width, ROWS, SLICE)
            row_amax = apply_epilogue(
                epilogue, out, coords, (slices[s],), load_inputs(epilogue, coords), scale, row_amax
            )
    store_amax(out, row_amax)
