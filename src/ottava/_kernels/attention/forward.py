"""The forward pass for a tile of queries."""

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
    scores_of,
    unit,
)
from ottava._kernels.attention.sequences import Rows, flat_index, get, is_real, put_real
from ottava._kernels.launch import Kernel
from ottava._kernels.window import widened

LOWEST = tl.constexpr(-3e38)  # A finite peak lets a row in which all is hidden pass without a NaN.


class Softmax(NamedTuple):
    """For each row so far: its largest score in base 2, and the sums of its weights and of its weighted values."""

    peak: tl.tensor
    total: tl.tensor
    weighted: tl.tensor


@triton.jit
def begin_softmax(p: Problem, head: tl.tensor, has_offset: tl.tensor, ROWS: tl.constexpr) -> Softmax:
    peak, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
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
def attend(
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
def finish_softmax(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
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
    softmax = begin_softmax(p, head, real, ROWS)
    softmax = attend(p, pair, blocks, softmax, query, head // p.members, head, queries, real, STEP)
    result, log_total = finish_softmax(softmax)
    put_real(output, pair.queries, head, start, real, result)
    log_total = tl.where(real & (softmax.total != 0), log_total, INFINITY)
    tl.store(
        log_totals + flat_index(p.queries, pair.queries, head, p.heads, queries), log_total, queries < pair.queries.size
    )
