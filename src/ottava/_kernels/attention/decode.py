"""A decoding step: each sequence adds one token to the cache, and attends to what is there."""

from typing import NamedTuple

import triton
import triton.language as tl

from ottava._kernels.attention.cache import count_past, store_cached
from ottava._kernels.attention.forward import LOWEST, attend, begin_softmax, finish_softmax
from ottava._kernels.attention.rotary import load_rotated
from ottava._kernels.attention.scores import INFINITY, Blocks, Pair, Problem, key_blocks, pair_of
from ottava._kernels.attention.sequences import Rows, Span, clamp, is_real, load_rows, store_rows
from ottava._kernels.common.pdl import pdl_wait, prefetch_once, prefetch_rows
from ottava._kernels.heads import Rotation
from ottava._runtime.launch import Kernel

_KEYS_AHEAD = tl.constexpr(16)


class NewToken(NamedTuple):
    key: Rows
    value: Rows
    positions: int  # The rows of the angles.
    rotation: Rotation | None


@triton.jit
def _prefetch_first_keys(p: Problem, row: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> None:
    """Prefetches the first keys and values.

    The lengths cannot be read yet, so this helps only a program that starts at the first key.
    """
    tokens = tl.arange(0, _KEYS_AHEAD)
    for index in tl.static_range(2):
        x = (p.key, p.value)[index]
        starts = x.data + row * x.batch + group * x.head + tokens * x.token
        prefetch_rows(starts, x.channels, wanted & (tokens < p.keys.size))


@triton.jit
def _take_new_token(p: Problem, new: NewToken, pair: Pair, group: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    """Stores the new token's key and value in the cache, and returns its queries.

    Only the stores wait for the lengths.
    """
    past, one = count_past(p.queries, pair.keys, pair.sequence), tl.full((1,), True, tl.int1)
    position = tl.full((1,), clamp(past, 0, new.positions - 1), tl.int64)
    query = load_rotated(p.query, pair.queries, group, 0, group_size < p.group_size, position, new.rotation, KEYS=False)
    key = load_rotated(new.key, pair.queries, group, 0, one, position, new.rotation, KEYS=True)
    value, real = load_rows(new.value, pair.queries, group, 0, one), one & (pair.queries.end > 0) & (past >= 0)
    store_cached(p.key, p.key_scales, pair.keys, group, past, real, key)
    store_cached(p.value, p.value_scales, pair.keys, group, past, real, value)
    tl.debug_barrier()
    return query


@Kernel
def decode_kernel(
    p: Problem,
    new: NewToken,
    output: Rows,
    lse: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends from one new token of each sequence. A tile's rows are the heads of a group, which `p.query` has as its
    tokens.

    Each of `splits` programs takes a share of the keys. `output` is `[sequences * splits, groups, group_size,
    channels]`. With several splits, it and `lse` are for `combine_kernel`. All splits store the same new key and value,
    so that none has to wait for another.
    """
    groups = p.heads // p.group_size
    group, part = tl.program_id(0) % groups, tl.program_id(0) // groups
    if PDL is not None:
        _prefetch_first_keys(p, part, group, (splits == 1) & (p.window_left >= p.keys.size))
        prefetch_once(p.queries.cu_seqlens, p.sequences + 1)
        prefetch_once(p.keys.cu_seqlens, p.sequences + 1)
    pdl_wait(PDL)
    pair, split, group_size = pair_of(p, part // splits), part % splits, tl.arange(0, ROWS)
    queries, head = tl.zeros_like(group_size), group * p.group_size + tl.minimum(group_size, p.group_size - 1)
    real = is_real(p.queries, pair.queries, queries) & (group_size < p.group_size)

    # With so few rows the masks cost nothing, and one loop fills its pipeline once. So every block counts as an edge.
    blocks = key_blocks(p, pair, 0, 1, STEP)
    share = tl.cdiv(blocks.stop - blocks.start, splits)
    start = blocks.start + split * share
    blocks = Blocks(start, start, start, clamp(blocks.stop, start, start + share))
    query, softmax = _take_new_token(p, new, pair, group, group_size), begin_softmax(p, head, real & (split == 0), ROWS)
    softmax = attend(p, pair, blocks, softmax, query, group, head[:, None], queries, real, STEP)
    result, row_lse = finish_softmax(softmax)
    store_rows(output, Span(part, 0, 0, 0, 0, False), group, 0, group_size < p.group_size, result)
    if lse is not None:
        tl.store(lse + part.to(tl.int64) * p.heads + head, row_lse, group_size < p.group_size)


@Kernel
def combine_kernel(
    parts: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges one head's `parts` `[sequences, splits, heads, channels]`, each weighted by its softmax's denominator."""
    pdl_wait(PDL)
    program, split, channels = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    rows = (program // heads * splits + split) * heads + program % heads
    row_lse = tl.load(lse + rows, split < splits, other=-INFINITY)
    inside = (split < splits)[:, None] & (channels < CHANNELS)[None, :]
    values = tl.load(parts + rows[:, None] * CHANNELS + channels[None, :], inside, other=0.0)
    weights = tl.exp2(row_lse - tl.maximum(tl.max(row_lse), LOWEST))
    total = tl.maximum(tl.sum(weights), 1.0)  # The largest weight is 1, if any is.
    mean = tl.sum(values * weights[:, None], 0) / total
    tl.store(output + program * CHANNELS + channels, mean.to(output.dtype.element_ty), channels < CHANNELS)
