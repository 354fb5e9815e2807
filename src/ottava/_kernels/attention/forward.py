"""The forward pass: for a tile of queries, or for the one query of a decoding step."""

from typing import NamedTuple

import triton
import triton.language as tl

from ottava._kernels.attention.scores import (
    INFINITY,
    LOG2_E,
    Blocks,
    Broadcast,
    Pair,
    Problem,
    block_at,
    cell_pointers,
    count_of,
    dot,
    dropout_factors,
    key_blocks,
    own_tile,
    pair_of,
    scores_of,
    unit,
)
from ottava._kernels.attention.sequences import Rows, Span, clamp, flat_index, get, is_real, put, put_real
from ottava._kernels.early import await_previous, prefetch_rows
from ottava._kernels.launch import Kernel
from ottava._kernels.window import widened

_LOWEST = tl.constexpr(-3e38)  # A finite peak lets a row in which all is hidden pass without a NaN.
_KEYS_AHEAD = tl.constexpr(16)


class Softmax(NamedTuple):
    """For each row so far: its largest score in base 2, and the sums of its weights and of its weighted values."""

    peak: tl.tensor
    total: tl.tensor
    weighted: tl.tensor


@triton.jit
def _begin(p: Problem, head: tl.tensor, has_offset: tl.tensor, ROWS: tl.constexpr) -> Softmax:
    peak, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    if p.offsets is not None:
        peak = tl.where(has_offset, tl.maximum(tl.load(p.offsets + head) * LOG2_E, peak), peak)
        total = tl.where(has_offset, 1.0, total)
    return Softmax(peak, total, tl.zeros((ROWS, p.value.width), tl.float32))


@triton.jit
def _scaled(
    tile: tl.tensor, scales: Broadcast, pair: Pair, group: tl.tensor, keys: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """An FP8 cache's scales go on the columns of the scores, which are fewer numbers than its keys or values."""
    if scales is not None:
        tile *= tl.load(cell_pointers(scales, pair.sequence, group, 0, keys), real, other=0.0)[None, :]
    return tile


@triton.jit
def _attend(
    p: Problem,
    pair: Pair,
    blocks: Blocks,
    softmax: Softmax,
    query: tl.tensor,
    group: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    real: tl.tensor,
    STEP: tl.constexpr,
) -> Softmax:
    """Fold these blocks of keys into the softmax."""
    # Weights that carry the values' scales need more range than FP16 has.
    VALUES: tl.constexpr = tl.bfloat16 if p.value_scales is not None and query.dtype.is_fp16() else query.dtype
    peak, total, weighted = softmax
    for EDGE in tl.static_range(2):
        for turn in range(count_of(blocks, EDGE)):
            start, real_keys = block_at(p.keys, pair.keys, blocks, turn, STEP, EDGE)
            keys = start + tl.arange(0, STEP)
            products = dot(query, tl.trans(widened(get(p.key, pair.keys, group, start, real_keys), query.dtype)))
            products = _scaled(products, p.key_scales, pair, group, keys, real_keys)
            scores = scores_of(
                p, pair, products, head, queries[:, None], keys[None, :], real[:, None], real_keys[None, :], EDGE
            )[0]
            higher = tl.maximum(peak, tl.max(scores, 1) * unit(p))
            weights, decay = tl.exp2(scores * unit(p) - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if p.dropout is not None:
                weights *= dropout_factors(p, pair, head, queries, keys)
            weights = _scaled(weights, p.value_scales, pair, group, keys, real_keys)
            values = widened(get(p.value, pair.keys, group, start, real_keys), VALUES)
            weighted = dot(weights, values, weighted * decay[:, None])
    return Softmax(peak, total, weighted)


@triton.jit
def _finish(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The result, and the base-2 logarithm of the softmax's denominator. A row that saw nothing gives zeros."""
    peak, total, weighted = softmax
    return weighted * tl.where(total == 0, 0.0, 1.0 / total)[:, None], peak + tl.log2(total)


@Kernel
def attention_kernel(p: Problem, output: Rows, log_totals: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:
    """A query without weights gets infinity in `log_totals`, from which backward makes its weights zero again."""
    pair, head, start = own_tile(p, p.queries, p.heads, ROWS, LAST_FIRST=True)
    queries = start + tl.arange(0, ROWS)
    real = is_real(p.queries, pair.queries, queries)
    query, blocks = get(p.query, pair.queries, head, start, real), key_blocks(p, pair, start, ROWS, STEP)
    softmax = _attend(p, pair, blocks, _begin(p, head, real, ROWS), query, head // p.members, head, queries, real, STEP)
    result, log_total = _finish(softmax)
    put_real(output, pair.queries, head, start, real, result)
    log_total = tl.where(real & (softmax.total != 0), log_total, INFINITY)
    tl.store(
        log_totals + flat_index(p.queries, pair.queries, head, p.heads, queries), log_total, queries < pair.queries.size
    )


@triton.jit
def _prefetch_first_keys(p: Problem, row: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> None:
    """And their values. The lengths cannot be read yet, so this is of use only if a program starts at the first key."""
    tokens = tl.arange(0, _KEYS_AHEAD)
    for index in tl.static_range(2):
        x = (p.key, p.value)[index]
        starts = x.data + row * x.batch + group * x.head + tokens * x.token
        prefetch_rows(starts, x.channels, wanted & (tokens < p.keys.size))


@Kernel
def decode_kernel(
    p: Problem,
    output: Rows,
    log_totals: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each sequence has one query, so a tile's rows are the heads of a group, and `p.query` has them as its tokens.

    Each of `splits` programs takes a share of the keys. `output` is `[sequences * splits, groups, members, channels]`.
    With several splits it and `log_totals` are for `combine_kernel`.
    """
    groups = p.heads // p.members
    group, part = tl.program_id(0) % groups, tl.program_id(0) // groups
    if EARLY is not None:
        _prefetch_first_keys(p, part, group, (splits == 1) & (p.before >= p.keys.size))
    await_previous(EARLY)
    pair, split, members = pair_of(p, part // splits), part % splits, tl.arange(0, ROWS)
    queries, head = tl.zeros_like(members), group * p.members + tl.minimum(members, p.members - 1)
    real = is_real(p.queries, pair.queries, queries) & (members < p.members)

    # With so few rows the masks cost nothing, and one loop fills its pipeline once. So every block counts as an edge.
    blocks = key_blocks(p, pair, 0, 1, STEP)
    share = tl.cdiv(blocks.stop - blocks.start, splits)
    start = blocks.start + split * share
    blocks = Blocks(start, start, start, clamp(blocks.stop, start, start + share))
    query, softmax = get(p.query, pair.queries, group, 0, real), _begin(p, head, real & (split == 0), ROWS)
    result, log_total = _finish(_attend(p, pair, blocks, softmax, query, group, head[:, None], queries, real, STEP))
    put(output, Span(part, 0, 0, 0, 0, False), group, 0, members < p.members, result)
    if log_totals is not None:
        tl.store(log_totals + part.to(tl.int64) * p.heads + head, log_total, members < p.members)


@Kernel
def combine_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The mean of one head's `parts` `[sequences, splits, heads, channels]`, each weighted by its softmax's total."""
    await_previous(EARLY)
    program, split, channels = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    rows = (program // heads * splits + split) * heads + program % heads
    log_total = tl.load(log_totals + rows, split < splits, other=-INFINITY)
    inside = (split < splits)[:, None] & (channels < CHANNELS)[None, :]
    values = tl.load(parts + rows[:, None] * CHANNELS + channels[None, :], inside, other=0.0)
    weights = tl.exp2(log_total - tl.maximum(tl.max(log_total), _LOWEST))
    total = tl.maximum(tl.sum(weights), 1.0)  # The largest weight is 1, if any is.
    mean = tl.sum(values * weights[:, None], 0) / total
    tl.store(output + program * CHANNELS + channels, mean.to(output.dtype.element_ty), channels < CHANNELS)
