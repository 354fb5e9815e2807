"""Writing new keys and values into the KV cache."""

import triton
import triton.language as tl

from ottava._kernels.attention.rotary import get_rotated
from ottava._kernels.attention.scores import Broadcast, cell_pointers
from ottava._kernels.attention.sequences import Layout, Rows, Span, find_tile, get, put, span_of
from ottava._kernels.heads import Rotation
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import scale_rows


@triton.jit
def count_past(new: Layout, cache: Span, sequence: tl.tensor) -> tl.tensor:
    """The tokens before this step's. Those count as the cache was told, though their span may be cut to the input."""
    return cache.end - (tl.load(new.totals + sequence + 1) - tl.load(new.totals + sequence))


@triton.jit
def put_cached(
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
) -> None:
    """Each program takes some new tokens of one head. The two steps say where the heads of `query` lie."""
    turn, member = tl.program_id(0) // (members + 2), tl.program_id(0) % (members + 2)
    group = turn % groups
    sequence, start = find_tile(new, turn // groups, sequences, ROWS)
    span, cache = span_of(new, sequence, sequences), span_of(cached, sequence, sequences)
    past, index = count_past(new, cache, sequence), start + tl.arange(0, ROWS)
    real = (index < span.end) & (past >= 0)
    position = tl.minimum(past + index, positions - 1).to(tl.int64)
    if member < members:
        head = group * group_step + member * member_step
        query_tile = get_rotated(query, span, head, start, real, position, rotation, KEYS=False)
        put(new_query, span, group * members + member, start, real, query_tile)
    elif member == members:
        key_tile = get_rotated(key, span, group, start, real, position, rotation, KEYS=True)
        put_cached(key_cache, key_scales, cache, group, past + start, real, key_tile)
    else:
        put_cached(value_cache, value_scales, cache, group, past + start, real, get(value, span, group, start, real))
