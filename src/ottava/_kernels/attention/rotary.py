"""The rotary embedding of heads that have been split."""

import triton
import triton.language as tl

from ottava._kernels.attention.sequences import Layout, Rows, Span, find_tile, get, put, row_starts, span_of
from ottava._kernels.heads import Rotation, rotated
from ottava._kernels.launch import Kernel


@triton.jit
def get_rotated(
    x: Rows,
    span: Span,
    head: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    position: tl.tensor,
    rotation: Rotation,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """`position` is each token's row of the angles."""
    tile = get(x, span, head, start, rows)
    if rotation is not None:
        starts, channels = row_starts(x, span, head, start, rows.shape[0]), tl.arange(0, x.width)[None, :]
        angles = (rotation.key if KEYS else rotation.query) + position[:, None] * rotation.channels
        tile = rotated(tile.to(tl.float32), starts, angles, channels, rows[:, None], rotation).to(tile.dtype)
    return tile


@Kernel
def rotate_kernel(
    source: Rows,
    target: Rows,
    layout: Layout,
    rotation: Rotation,
    batch_stride: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Token i of row b takes its angles from row `b * batch_stride + i` of `rotation.query`."""
    head = tl.program_id(0) % heads
    row, start = find_tile(layout, tl.program_id(0) // heads, 0, ROWS)
    span, index = span_of(layout, row, 0), start + tl.arange(0, ROWS)
    position, inside = row.to(tl.int64) * batch_stride + index, index < layout.size
    tile = get_rotated(source, span, head, start, inside, position, rotation, KEYS=False)
    put(target, span, head, start, inside, tile)
