"""The rotary embedding of heads that have been split: on its own, or on the way into a cache."""

import triton
import triton.language as tl

from ottava._kernels.attention.scores import Broadcast, cell_pointers
from ottava._kernels.attention.sequences import Layout, Rows, Span, find_tile, get, put, row_starts, span_of
from ottava._kernels.early import await_previous, prefetch_once
from ottava._kernels.heads import Rotation, rotated
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import scale_rows


@triton.jit
def _get_rotated(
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
        tile = rotated(tile.to(tl.float32), starts, angles, channels, rows[:, None], rotation)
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
    tile = _get_rotated(source, span, head, start, inside, position, rotation, KEYS=False)
    put(target, span, head, start, inside, tile)


@triton.jit
def _put_cached(
    x: Rows, scales: Broadcast, span: Span, group: tl.tensor, start: tl.tensor, rows: tl.tensor, tile: tl.tensor
) -> None:
    if scales is not None:
        tile, inverses = scale_rows(tile.to(tl.float32))
        tl.store(cell_pointers(scales, span.row, group, 0, start + tl.arange(0, rows.shape[0])), inverses, rows)
    put(x, span, group, start, rows, tile)


@Kernel
def append_kernel(
    query: Rows,
    key: Rows,
    value: Rows,
    new_query: Rows,
    key_cache: Rows,
    value_cache: Rows,
    key_scales: Broadcast,
    value_scales: Broadcast,
    new: Layout,
    cached: Layout,
    rotation: Rotation,
    group_step: tl.tensor,
    member_step: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    groups: tl.tensor,
    members: tl.tensor,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each program takes some new tokens of one head. The two steps say where the heads of `query` lie."""
    if EARLY is not None:
        prefetch_once(new.totals, sequences + 1)
        prefetch_once(cached.totals, sequences + 1)
    await_previous(EARLY)
    turn, member = tl.program_id(0) // (members + 2), tl.program_id(0) % (members + 2)
    group = turn % groups
    sequence, start = find_tile(new, turn // groups, sequences, ROWS)
    span, cache = span_of(new, sequence, sequences), span_of(cached, sequence, sequences)
    # This step's count as the cache was told it. `span` may have cut it to the size of the input.
    past = cache.end - (tl.load(new.totals + sequence + 1) - tl.load(new.totals + sequence))
    index = start + tl.arange(0, ROWS)
    real = (index < span.end) & (past >= 0)
    position = tl.minimum(past + index, positions - 1).to(tl.int64)
    if member < members:
        head = group * group_step + member * member_step
        query_tile = _get_rotated(query, span, head, start, real, position, rotation, KEYS=False)
        put(new_query, span, group * members + member, start, real, query_tile)
    elif member == members:
        key_tile = _get_rotated(key, span, group, start, real, position, rotation, KEYS=True)
        _put_cached(key_cache, key_scales, cache, group, past + start, real, key_tile.to(key.data.dtype.element_ty))
    else:
        _put_cached(value_cache, value_scales, cache, group, past + start, real, get(value, span, group, start, real))
