"""A GEMM of a few 16-bit rows as in decoding, whose weight may be FP8. Its time is that of reading the weight."""

import triton
import triton.language as tl

from ottava._kernels.epilogue import Epilogue, fetch, finish
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, no_peaks, open_sink
from ottava._kernels.window import Window, half, window_at


@triton.jit
def _widened(weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """FP8 fits in the top half of a float. Taking that half, and not rounding to it, saves a sixth of the kernel."""
    if weight.dtype.is_fp8() and DTYPE.is_bf16():
        bits = weight.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        weight = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return weight.to(DTYPE)


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, at: Window, depth: tl.tensor, STEP: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """With several `PARTS` each warp sums one, and the weight is the left operand, so that 8 rows fill the right."""
    if PARTS == 1:
        ks, rows, columns = tl.arange(0, STEP)[None, :], at.rows[:, None], at.columns[:, None]
        left_ks, right_ks = ks, ks
        total = tl.zeros((at.rows.shape[0], at.columns.shape[0]), tl.float32)
    else:
        ks = tl.arange(0, PARTS)[:, None] * (STEP // PARTS) + tl.arange(0, STEP // PARTS)[None, :]
        left_ks, right_ks, rows, columns = (
            ks[:, :, None],
            ks[:, None, :],
            at.rows[None, None, :],
            at.columns[None, :, None],
        )
        total = tl.zeros((PARTS, at.columns.shape[0], at.rows.shape[0]), tl.float32)
    left, right = a + rows * depth + left_ks, b + columns.to(tl.int64) * depth + right_ks
    for k in range(0, depth, STEP):
        x = tl.load(left + k, (rows < at.row_end) & (left_ks < depth - k), other=0.0)
        weight = _widened(tl.load(right + k, (columns < at.column_end) & (right_ks < depth - k), other=0.0), x.dtype)
        total = tl.dot(x, weight.T, total) if PARTS == 1 else tl.dot(weight, x, total)
    return total if PARTS == 1 else tl.sum(total, 0).T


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
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`a [tokens, depth]` times `b [width, depth]` transposed. For `gate`, `width` is that of one half of `b`."""
    down = tl.cdiv(tokens, ROWS)
    at = window_at(tl.program_id(0) % down * ROWS, tl.program_id(0) // down * COLUMNS, tokens, width, ROWS, COLUMNS)
    descale, fetched = 1.0 if b_scales is None else tl.load(b_scales), fetch(steps, at)
    tiles = (_product(a, b, at, depth, STEP, PARTS) * descale,)
    if steps.kind == "gate":
        tiles = tiles + (_product(a, b, half(at, 1), depth, STEP, PARTS) * descale,)
    close_sink(sink, finish(steps, sink, at, tiles, fetched, open_sink(sink), no_peaks(at)))
