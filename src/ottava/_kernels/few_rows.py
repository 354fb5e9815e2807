"""A GEMM of a few 16-bit rows as in decoding, whose weight may be FP8. Its time is that of reading the weight."""

import triton
import triton.language as tl

from ottava._kernels.epilogue import Epilogue, fetch, finish
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, no_peaks, open_sink
from ottava._kernels.window import Window, half, window_at


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, at: Window, depth: tl.tensor, SLICES: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """So small a tile cannot be shared out among the warps, so they share out the sum: each takes its own slices."""
    ks = tl.arange(0, SLICES)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
    rows, columns = at.rows[None, :, None], at.columns[None, :, None]
    left, right = a + rows * depth + ks, b + columns.to(tl.int64) * depth + ks
    total = tl.zeros((SLICES, at.columns.shape[0], at.rows.shape[0]), tl.float32)
    for k in range(0, depth, SLICES * STEP):
        x = tl.load(left + k, (rows < at.row_end) & (ks < depth - k), other=0.0)
        weight = tl.load(right + k, (columns < at.column_end) & (ks < depth - k), other=0.0)
        total = tl.dot(weight.to(x.dtype), tl.permute(x, (0, 2, 1)), total)
    return tl.trans(tl.sum(total, 0))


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`a [tokens, depth]` times `b [width, depth]` transposed. For `gate`, `width` is that of one half of `b`."""
    down = tl.cdiv(tokens, ROWS)
    at = window_at(tl.program_id(0) % down * ROWS, tl.program_id(0) // down * COLUMNS, tokens, width, ROWS, COLUMNS)
    descale, fetched = 1.0 if b_scales is None else tl.load(b_scales), fetch(steps, at)
    tiles = (_product(a, b, at, depth, SLICES, STEP) * descale,)
    if steps.kind == "gate":
        tiles = tiles + (_product(a, b, half(at, 1), depth, SLICES, STEP) * descale,)
    close_sink(sink, finish(steps, sink, at, tiles, fetched, open_sink(sink), no_peaks(at)))
