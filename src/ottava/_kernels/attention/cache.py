"""Writing new keys and values into the KV cache."""

import triton
import triton.language as tl

from ottava._kernels.attention.rotary import load_rotated
from ottava._kernels.attention.scores import Broadcast, cell_pointers
from ottava._kernels.attention.sequences import Layout, Rows, Span, find_tile, load_rows, span_of, store_rows
from ottava._kernels.common.output import scale_rows
from ottava._kernels.heads import Rotation
from ottava._runtime.launch import Kernel


@triton.jit
def count_past(new: Layout, cache: Span, sequence: tl.tensor) -> tl.tensor:
    """Returns the number of tokens before this step's.

    The new ones count as the cache was told, though their span may be cut to the input.
    """
    return cache.end - (tl.load(new.cu_seqlens + sequence + 1) - tl.load(new.cu_seqlens + sequence))


@triton.jit
def store_cached(
    x: Rows, scales: Broadcast, span: Span, group: tl.tensor, start: tl.tensor, rows: tl.tensor, tile: tl.tensor
) -> None:
    """Stores keys or values in the cache, in FP8 if it has scales."""
    if scales is not None:
        tile, inverses = scale_rows(tile.to(tl.float32))
        tl.store(cell_pointers(scales, span.row, group, 0, start + tl.arange(0, rows.shape[0])), inverses, rows)
    store_rows(x, span, group, start, rows, tile)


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
    group_size: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Rotates new queries and keys, and appends the keys and values to the cache.

    Each program takes some new tokens of one head. `group_step` and `member_step` say where the heads of `query` lie.
    """
    turn, member = tl.program_id(0) // (group_size + 2), tl.program_id(0) % (group_size + 2)
    group = turn % groups
    sequence, start = find_tile(new, turn // groups, sequences, ROWS)
    span, cache = span_of(new, sequence, sequences), span_of(cached, sequence, sequences)
    past, index = count_past(new, cache, sequence), start + tl.arange(0, ROWS)
    real = (index < span.end) & (past >= 0)
    position = tl.minimum(past + index, positions - 1).to(tl.int64)
    if member < group_size:
        head = group * group_step + member * member_step
        query_tile = load_rotated(query, span, head, start, real, position, rotation, KEYS=False)
        store_rows(new_query, span, group * group_size + member, start, real, query_tile)
    elif member == group_size:
        key_tile = load_rotated(key, span, group, start, real, position, rotation, KEYS=True)
        store_cached(key_cache, key_scales, cache, group, past + start, real, key_tile)
    else:
        store_cached(
            value_cache, value_scales, cache, group, past + start, real, load_rows(value, span, group, start, real)
        )
