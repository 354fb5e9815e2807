"""A GEMM of a few 16-bit rows as in decoding, whose weight may be FP8. Its time is that of reading the weight."""

import triton
import triton.language as tl

from ottava._kernels.early import await_previous, prefetch_rows
from ottava._kernels.epilogue import Epilogue, fetch, finish
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, no_peaks, open_sink
from ottava._kernels.window import Window, widened, window_at


@triton.jit
def _summed(parts: tl.tensor) -> tl.tensor:
    """Over the last axis. Splitting it takes one trip through shared memory, and `tl.sum` a shuffle for each part."""
    if parts.shape[2] == 1:
        return tl.reshape(parts, (parts.shape[0], parts.shape[1]))
    else:
        even, odd = tl.split(tl.reshape(parts, (parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2)))
        return _summed(even + odd)


@triton.jit
def _products(
    a: tl.tensor, weights: tl.tuple, at: Window, depth: tl.tensor, STEP: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """One for each of `weights`, which share the loads of `a`.

    Each warp sums one of `PARTS` of a step. The weight is the left operand, so that 8 rows fill the right.
    """
    ks = tl.arange(0, PARTS)[:, None] * (STEP // PARTS) + tl.arange(0, STEP // PARTS)[None, :]
    left_ks, right_ks = ks[:, :, None], ks[:, None, :]
    rows, columns = at.rows[None, None, :], at.columns[None, :, None]
    left, right = a + rows * depth + left_ks, columns.to(tl.int64) * depth + right_ks
    totals = (tl.zeros((PARTS, at.columns.shape[0], at.rows.shape[0]), tl.float32),) * len(weights)
    for k in range(0, depth, STEP):
        x = tl.load(left + k, (rows < at.row_end) & (left_ks < depth - k), other=0.0)
        inside, before, totals = (columns < at.column_end) & (right_ks < depth - k), totals, ()
        for index in tl.static_range(len(weights)):
            weight = widened(tl.load(weights[index] + right + k, inside, other=0.0), x.dtype)
            totals = totals + (tl.dot(weight, x, before[index]),)
    return [_summed(tl.permute(parts, (2, 1, 0))) for parts in totals]


@Kernel
def few_rows_kernel(
    a: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    steps: Epilogue,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`a [tokens, depth]` times `b [width, depth]` transposed. For `gate`, `width` is that of one half of `b`.

    The first `ahead` elements of each row of `b` are prefetched.
    """
    down = tl.cdiv(tokens, ROWS)
    at = window_at(tl.program_id(0) % down * ROWS, tl.program_id(0) // down * COLUMNS, tokens, width, ROWS, COLUMNS)
    weights = (b,)
    if steps.kind == "gate":
        weights = (b, b + width.to(tl.int64) * depth)
    if EARLY is not None:
        for index in tl.static_range(len(weights)):
            prefetch_rows(weights[index] + at.columns.to(tl.int64) * depth, ahead, at.columns < width)
    await_previous(EARLY)
    descale, fetched = 1.0 if b_scales is None else tl.load(b_scales), fetch(steps, at)
    tiles = [product * descale for product in _products(a, weights, at, depth, STEP, PARTS)]
    close_sink(sink, finish(steps, sink, at, tiles, fetched, open_sink(sink), no_peaks(at)))
