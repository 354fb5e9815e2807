"""The rotary embedding of heads that have been split."""

import triton
import triton.language as tl

from ottava._kernels.attention.sequences import (
    Layout,
    Rows,
    Span,
    find_tile,
    load_rows,
    row_starts,
    span_of,
    store_rows,
)
from ottava._kernels.heads import Rotation, rotated
from ottava._runtime.launch import Kernel


@triton.jit
def load_rotated(
    x: Rows,
    span: Span,
    head: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    position: tl.tensor,
    rotation: Rotation,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of tokens after the rotary embedding, if there is one.

    `position` is each token's row of the angles.
    """
    tile = load_rows(x, span, head, start, rows)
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
    """Applies the rotary embedding.

    Token i of row b takes its angles from row `b * batch_stride + i` of `rotation.query`.
    """
    head = tl.program_id(0) % heads
    row, start = find_tile(layout, tl.program_id(0) // heads, 0, ROWS)
    span, index = span_of(layout, row, 0), start + tl.arange(0, ROWS)
    position, inside = row.to(tl.int64) * batch_stride + index, index < layout.size
    tile = load_rotated(source, span, head, start, inside, position, rotation, KEYS=False)
    store_rows(target, span, head, start, inside, tile)
