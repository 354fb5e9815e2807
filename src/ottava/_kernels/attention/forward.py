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
from ottava._kernels.attention.sequences import Rows, flat_index, is_real, load_rows, store_real_rows
from ottava._kernels.common.tile import widened
from ottava._runtime.launch import Kernel

LOWEST = tl.constexpr(-3e38)  # A finite maximum lets a row in which all is hidden pass without a NaN.


class Softmax(NamedTuple):
    """The state of an online softmax: each row's largest score in base 2, and its sums of weights and of weighted
    values.
    """

    row_max: tl.tensor
    total: tl.tensor
    acc: tl.tensor


@triton.jit
def begin_softmax(p: Problem, head: tl.tensor, has_offset: tl.tensor, ROWS: tl.constexpr) -> Softmax:
    row_max, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    if p.offsets is not None:
        row_max = tl.where(has_offset, tl.maximum(tl.load(p.offsets + head) * LOG2_E, row_max), row_max)
        total = tl.where(has_offset, 1.0, total)
    return Softmax(row_max, total, tl.zeros((ROWS, p.value.width), tl.float32))


@triton.jit
def _scaled(
    tile: tl.tensor, scales: Broadcast, pair: Pair, group: tl.tensor, keys: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Returns a tile of scores times an FP8 cache's scales. Its columns are fewer numbers than the keys or values."""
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
    """Folds these blocks of keys into the softmax, and returns it."""
    # Weights that carry the values' scales need more range than FP16 has.
    VALUES: tl.constexpr = tl.bfloat16 if p.value_scales is not None and query.dtype.is_fp16() else query.dtype
    row_max, total, acc = softmax
    for EDGE in tl.static_range(2):
        for turn in range(count_of(blocks, EDGE)):
            start, real_keys = block_at(p.keys, pair.keys, blocks, turn, STEP, EDGE)
            keys = start + tl.arange(0, STEP)
            products = dot(query, tl.trans(widened(load_rows(p.key, pair.keys, group, start, real_keys), query.dtype)))
            products = _scaled(products, p.key_scales, pair, group, keys, real_keys)
            scores = scores_of(
                p, pair, products, head, queries[:, None], keys[None, :], real[:, None], real_keys[None, :], EDGE
            )[0]
            new_max = tl.maximum(row_max, tl.max(scores, 1) * unit(p))
            weights, decay = tl.exp2(scores * unit(p) - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, total = new_max, total * decay + tl.sum(weights, 1)
            if p.dropout is not None:
                weights *= dropout_factors(p, pair, head, queries, keys)
            weights = _scaled(weights, p.value_scales, pair, group, keys, real_keys)
            values = widened(load_rows(p.value, pair.keys, group, start, real_keys), VALUES)
            acc = dot(weights, values, acc * decay[:, None])
    return Softmax(row_max, total, acc)


@triton.jit
def finish_softmax(softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """Returns the result and the log-sum-exp in base 2. A row that saw no key gives zeros."""
    row_max, total, acc = softmax
    return acc * tl.where(total == 0, 0.0, 1.0 / total)[:, None], row_max + tl.log2(total)


@Kernel
def attention_kernel(p: Problem, output: Rows, lse: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:
    """Computes attention for a tile of queries.

    A query that sees no key gets infinity in `lse`, from which backward makes its weights zero again.
    """
    pair, head, start = own_tile(p, p.queries, p.heads, ROWS, LAST_FIRST=True)
    queries = start + tl.arange(0, ROWS)
    real = is_real(p.queries, pair.queries, queries)
    query, blocks = load_rows(p.query, pair.queries, head, start, real), key_blocks(p, pair, start, ROWS, STEP)
    softmax = begin_softmax(p, head, real, ROWS)
    softmax = attend(p, pair, blocks, softmax, query, head // p.group_size, head, queries, real, STEP)
    result, row_lse = finish_softmax(softmax)
    store_real_rows(output, pair.queries, head, start, real, result)
    row_lse = tl.where(real & (softmax.total != 0), row_lse, INFINITY)
    tl.store(lse + flat_index(p.queries, pair.queries, head, p.heads, queries), row_lse, queries < pair.queries.size)
