"""A persistent GEMM for Hopper in plain Triton, in FP8 or 16 bits. The tensor cores idle during its epilogue."""

import triton
import triton.language as tl

from ottava._kernels.epilogue import Epilogue, fetch, finish
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, open_sink
from ottava._kernels.window import window_at

_BAND = tl.constexpr(16)


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down a band of rows before they go across, so that those in flight share their operands in L2."""
    top = tile // (across * _BAND) * _BAND
    height = tl.minimum(down - top, _BAND)
    within = tile % (across * _BAND)
    return top + within % height, within // height


@triton.jit
def _split(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right halves. In an accumulator's layout this moves no data."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def slices_of(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = _split(tile)
        return slices_of(left, WIDTH) + slices_of(right, WIDTH)


@Kernel
def gemm_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    steps: Epilogue,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    B_IS_DEPTH_MAJOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """`a [tokens, depth]` times `b [width, depth]` transposed, or times `b [depth, width]`.

    The epilogue runs on slices of the tile, one after another, which keeps it within the registers.
    """
    ROWS: tl.constexpr = a.block_shape[0]
    DEPTH: tl.constexpr = a.block_shape[1]
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    scale, peaks = open_sink(sink), tl.zeros((ROWS,), tl.float32)
    if a_scales is not None:
        descale = tl.load(a_scales) * tl.load(b_scales)

    # The epilogue counts tiles for itself. That frees the pipeliner to load the next tile's operands meanwhile.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = place(tile, down, across)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(depth, DEPTH)):
            right = b.load([j * COLUMNS, k * DEPTH]).T if B_IS_DEPTH_MAJOR else b.load([k * DEPTH, j * COLUMNS])
            total = tl.dot(a.load([i * ROWS, k * DEPTH]), right, total)

        i, j = place(finished, down, across)
        finished += tl.num_programs(0)
        if a_scales is not None:
            total *= descale
        slices = slices_of(total, SLICE)
        for s in tl.static_range(COLUMNS // SLICE):
            at = window_at(i * ROWS, j * COLUMNS + s * SLICE, tokens, width, ROWS, SLICE)
            peaks = finish(steps, sink, at, (slices[s],), fetch(steps, at), scale, peaks)
    close_sink(sink, peaks)
