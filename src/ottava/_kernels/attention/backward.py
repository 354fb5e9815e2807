"""The backward pass. Each kernel makes the weights again and owns the gradient that it sums, so the order is fixed."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._kernels.attention.scores import (
    INFINITY,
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
    query_blocks,
    scores_of,
    unit,
)
from ottava._kernels.attention.sequences import Rows, first_slot, flat_index, is_real, load_rows, store_real_rows
from ottava._runtime.launch import Kernel


class Upstream(NamedTuple):
    """The output's gradient, and what `query_gradient_kernel` leaves for the other kernels.

    `stats` is FP32 `[heads, slots, rows, 2]`, by that kernel's tiles. For each query it has the logarithm of the
    softmax's denominator, and the weighted mean of the weights' gradients. Every tile is whole and aligned, so they are
    loaded as vectors with no mask, which spares the registers that `key_gradient_kernel` is short of.
    """

    grad: Rows
    stats: Any
    slots: int
    rows: int


class Counts(NamedTuple):
    sequences: int
    heads: int
    query_tiles: int
    key_tiles: int


class Queries(NamedTuple):
    """A tile of queries, with their part of `Upstream`."""

    head: tl.tensor
    index: tl.tensor
    real: tl.tensor
    query: tl.tensor
    grad: tl.tensor
    row_lse: tl.tensor
    mean: tl.tensor


class Keys(NamedTuple):
    index: tl.tensor
    real: tl.tensor
    key: tl.tensor
    value: tl.tensor


@triton.jit
def _stats_at(
    p: Problem, pair: Pair, up: Upstream, head: tl.tensor, start: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    slot = head.to(tl.int64) * up.slots + first_slot(p.queries, pair.sequence, up.rows)
    return up.stats + 2 * (slot * up.rows + start) + tl.arange(0, 2 * COUNT)


@triton.jit
def _queries(p: Problem, pair: Pair, up: Upstream, head: tl.tensor, start: tl.tensor, real: tl.tensor) -> Queries:
    query, grad = (
        load_rows(p.query, pair.queries, head, start, real),
        load_rows(up.grad, pair.queries, head, start, real),
    )
    row_lse, mean = tl.split(tl.load(_stats_at(p, pair, up, head, start, real.shape[0])).reshape(real.shape[0], 2))
    return Queries(head, start + tl.arange(0, real.shape[0]), real, query, grad, row_lse, mean)


@triton.jit
def _keys(p: Problem, pair: Pair, group: tl.tensor, start: tl.tensor, real: tl.tensor) -> Keys:
    key, value = load_rows(p.key, pair.keys, group, start, real), load_rows(p.value, pair.keys, group, start, real)
    return Keys(start + tl.arange(0, real.shape[0]), real, key, value)


@triton.jit
def _gradients(
    p: Problem, pair: Pair, q: Queries, k: Keys, EDGE: tl.constexpr, KEY_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the weights after dropout, and the gradients of the scores after and before the softcap.

    The tile has the side that the program owns in its rows, so that it feeds the next product from registers.
    """
    Q: tl.constexpr = 0 if KEY_ROWS else 1  # The axis along which what belongs to a query is repeated.
    if KEY_ROWS:
        products, weight_grad = dot(k.key, tl.trans(q.query)), dot(k.value, tl.trans(q.grad))
    else:
        products, weight_grad = dot(q.query, tl.trans(k.key)), dot(q.grad, tl.trans(k.value))
    queries, keys = tl.expand_dims(q.index, Q), tl.expand_dims(k.index, 1 - Q)
    real_queries, real_keys = tl.expand_dims(q.real, Q), tl.expand_dims(k.real, 1 - Q)
    scores, cap_slope = scores_of(p, pair, products, q.head, queries, keys, real_queries, real_keys, EDGE)
    weights = tl.exp2(scores * unit(p) - tl.expand_dims(q.row_lse, Q))
    kept = weights
    if p.dropout is not None:
        factors = dropout_factors(p, pair, q.head, q.index, k.index)
        factors = tl.trans(factors) if KEY_ROWS else factors
        kept, weight_grad = weights * factors, weight_grad * factors
    score_grad = weights * (weight_grad - tl.expand_dims(q.mean, Q))
    return kept, score_grad, score_grad * cap_slope


@Kernel
def query_gradient_kernel(
    p: Problem, up: Upstream, output: Rows, lse: tl.tensor, query_grad: Rows, STEP: tl.constexpr
) -> None:
    """Computes the gradient of a tile of queries, and leaves their statistics in `up.stats`."""
    ROWS: tl.constexpr = up.rows
    pair, head, start = own_tile(p, p.queries, p.heads, ROWS, LAST_FIRST=True)
    index = start + tl.arange(0, ROWS)
    own = is_real(p.queries, pair.queries, index)
    query, grad = load_rows(p.query, pair.queries, head, start, own), load_rows(up.grad, pair.queries, head, start, own)
    row_lse = tl.load(lse + flat_index(p.queries, pair.queries, head, p.heads, index), own, other=INFINITY)
    mean = tl.sum(grad.to(tl.float32) * load_rows(output, pair.queries, head, start, own).to(tl.float32), 1)
    tl.store(_stats_at(p, pair, up, head, start, ROWS), tl.interleave(row_lse, mean))

    q = Queries(head, index, own, query, grad, row_lse, mean)
    blocks, total = key_blocks(p, pair, start, ROWS, STEP), tl.zeros((ROWS, p.query.width), tl.float32)
    for EDGE in tl.static_range(2):
        for turn in range(count_of(blocks, EDGE)):
            at, real = block_at(p.keys, pair.keys, blocks, turn, STEP, EDGE)
            k = _keys(p, pair, head // p.group_size, at, real)
            total = dot(_gradients(p, pair, q, k, EDGE, KEY_ROWS=False)[2], k.key, total)
    store_real_rows(query_grad, pair.queries, head, start, q.real, total * p.scale)


@Kernel
def key_gradient_kernel(
    p: Problem, up: Upstream, key_grad: Rows, value_grad: Rows, ROWS: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Computes the gradients of a tile of keys and values, summed over the heads that share them."""
    pair, group, start = own_tile(p, p.keys, p.heads // p.group_size, ROWS, LAST_FIRST=False)
    k = _keys(p, pair, group, start, is_real(p.keys, pair.keys, start + tl.arange(0, ROWS)))
    blocks = query_blocks(p, pair, start, ROWS, STEP)
    key_total, value_total = tl.zeros((ROWS, p.key.width), tl.float32), tl.zeros((ROWS, p.value.width), tl.float32)
    for EDGE in tl.static_range(2):
        # One loop, so that one pipeline serves all the heads.
        for turn in range(count_of(blocks, EDGE) * p.group_size):
            at, real = block_at(p.queries, pair.queries, blocks, turn // p.group_size, STEP, EDGE)
            q = _queries(p, pair, up, group * p.group_size + turn % p.group_size, at, real)
            tiles = _gradients(p, pair, q, k, EDGE, KEY_ROWS=True)
            value_total, key_total = dot(tiles[0], q.grad, value_total), dot(tiles[2], q.query, key_total)
    store_real_rows(key_grad, pair.keys, group, start, k.real, key_total * p.scale)
    store_real_rows(value_grad, pair.keys, group, start, k.real, value_total)


@triton.jit
def _unravel(index: tl.tensor, sizes: Counts) -> tuple[Any, ...]:
    rest = index // sizes[3]
    return rest // sizes[2] // sizes[1], rest // sizes[2] % sizes[1], rest % sizes[2], index % sizes[3]


@Kernel
def bias_gradient_kernel(
    p: Problem,
    up: Upstream,
    bias_grad: Broadcast,
    owned: Counts,
    summed: Counts,
    TILE: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
) -> None:
    """Computes the gradient of a tile of the bias, as a sum over the tiles of the scores that it was broadcast to.

    Along each dimension, either `owned` or `summed` is 1.
    """
    own, cells = _unravel(tl.program_id(0), owned), tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for turn in range(summed[0] * summed[1] * summed[2] * summed[3]):
        at = _unravel(turn, summed)
        pair, head = pair_of(p, own[0] + at[0]), own[1] + at[1]
        query_start, key_start = (own[2] + at[2]) * TILE, (own[3] + at[3]) * TILE
        blocks = key_blocks(p, pair, query_start, TILE, TILE)
        if (key_start >= blocks.start * TILE) & (key_start < blocks.stop * TILE):
            q = _queries(p, pair, up, head, query_start, is_real(p.queries, pair.queries, query_start + cells))
            k = _keys(p, pair, head // p.group_size, key_start, is_real(p.keys, pair.keys, key_start + cells))
            tiles = _gradients(p, pair, q, k, EDGE=True, KEY_ROWS=False)
            total += tiles[2] * p.scale if p.pre_scale else tiles[1]

    queries, keys = (own[2] * TILE + cells)[:, None], (own[3] * TILE + cells)[None, :]
    if SUM_QUERIES:
        total, queries = tl.sum(total, 0, keep_dims=True), tl.zeros((1, 1), tl.int32)
    if SUM_KEYS:
        total, keys = tl.sum(total, 1, keep_dims=True), tl.zeros((1, 1), tl.int32)
    inside = (queries < p.queries.size) & (keys < p.keys.size)
    tl.store(cell_pointers(bias_grad, own[0], own[1], queries, keys), total.to(bias_grad.data.dtype.element_ty), inside)
