"""A GEMM for a few 16-bit rows, as in decoding, whose weight may be FP8. It takes as long as reading the weight."""

import triton
import triton.language as tl

from ottava._kernels.common.epilogue import Epilogue, apply_epilogue, load_inputs
from ottava._kernels.common.output import QuantOutput, load_scale, store_amax, zero_amax
from ottava._kernels.common.pdl import pdl_wait, prefetch_rows
from ottava._kernels.common.tile import TileCoords, tile_at, widened
from ottava._runtime.launch import Kernel


@triton.jit
def _summed(parts: tl.tensor) -> tl.tensor:
    """Returns the sum over the last axis.

    Splitting takes one trip through shared memory, where `tl.sum` takes a shuffle for each part.
    """
    if parts.shape[2] == 1:
        return tl.reshape(parts, (parts.shape[0], parts.shape[1]))
    else:
        even, odd = tl.split(tl.reshape(parts, (parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2)))
        return _summed(even + odd)


@triton.jit
def _products(
    a: tl.tensor, weights: tl.tuple, coords: TileCoords, depth: tl.tensor, STEP: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Returns the product of `a` with each of `weights`, which share the loads of `a`.

    Each warp sums one of `PARTS` of a step. The weight is the left operand, so that 8 rows fill the right.
    """
    ks = tl.arange(0, PARTS)[:, None] * (STEP // PARTS) + tl.arange(0, STEP // PARTS)[None, :]
    left_ks, right_ks = ks[:, :, None], ks[:, None, :]
    rows, columns = coords.rows[None, None, :], coords.columns[None, :, None]
    left, right = a + rows * depth + left_ks, columns.to(tl.int64) * depth + right_ks
    totals = (tl.zeros((PARTS, coords.columns.shape[0], coords.rows.shape[0]), tl.float32),) * len(weights)
    for k in range(0, depth, STEP):
        x = tl.load(left + k, (rows < coords.row_end) & (left_ks < depth - k), other=0.0)
        inside, before, totals = (columns < coords.column_end) & (right_ks < depth - k), totals, ()
        for index in tl.static_range(len(weights)):
            weight = widened(tl.load(weights[index] + right + k, inside, other=0.0), x.dtype)
            totals = totals + (tl.dot(weight, x, before[index]),)
    return [_summed(tl.permute(parts, (2, 1, 0))) for parts in totals]


@Kernel
def gemm_small_m_kernel(
    a: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies `a [tokens, depth]` by `b [width, depth]` transposed. For `gate`, `width` is that of one half of `b`.

    The first `ahead` elements of each row of `b` are prefetched.
    """
    down = tl.cdiv(tokens, ROWS)
    coords = tile_at(tl.program_id(0) % down * ROWS, tl.program_id(0) // down * COLUMNS, tokens, width, ROWS, COLUMNS)
    weights = (b,)
    if epilogue.kind == "gate":
        weights = (b, b + width.to(tl.int64) * depth)
    if PDL is not None:
        for index in tl.static_range(len(weights)):
            prefetch_rows(weights[index] + coords.columns.to(tl.int64) * depth, ahead, coords.columns < width)
    pdl_wait(PDL)
    descale, inputs = 1.0 if b_scales is None else tl.load(b_scales), load_inputs(epilogue, coords)
    tiles = [product * descale for product in _products(a, weights, coords, depth, STEP, PARTS)]
    store_amax(out, apply_epilogue(epilogue, out, coords, tiles, inputs, load_scale(out), zero_amax(coords)))
