"""What every pass shares: the order of programs, the blocks that a tile can see, and the scores in one of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._kernels.attention.sequences import Layout, Rows, Span, clamp, find_tile, flat_index, is_real, span_of
from ottava._kernels.common.dropout import drop

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
_FAR = tl.constexpr(2**30)


class Broadcast(NamedTuple):
    """A tensor `[sequences, heads, queries, keys]`. The stride of a dimension that it lacks is 0."""

    data: Any
    sequence: int
    head: int
    query: int
    key: int  # Fixed at compile time, so that contiguous keys are loaded as vectors.


class Problem(NamedTuple):
    """One call of attention. An option that is not in use is None."""

    query: Rows
    key: Rows
    value: Rows
    key_scales: Broadcast | None  # Those of a `Cache` in FP8, as `[sequences, groups, 1, keys]`.
    value_scales: Broadcast | None
    queries: Layout
    keys: Layout
    sequences: int
    heads: int
    group_size: int  # The query heads that share a key head.
    window_left: int
    window_right: int
    scale: float
    softcap: float | None
    mask: Broadcast | None
    bias: Broadcast | None
    slopes: Broadcast | None
    offsets: Any
    dropout: Any
    bottom_right: bool
    by_index: bool
    pre_scale: bool
    is_plain: bool  # The scores are the products times a positive scale, which can then wait for the exponent's FMA.


class Pair(NamedTuple):
    """One sequence's queries and keys. Query i has its diagonal at key `i + diagonal`."""

    sequence: tl.tensor
    queries: Span
    keys: Span
    diagonal: tl.tensor


class Blocks(NamedTuple):
    """The blocks that a tile sees part of, and among them those that it sees all of."""

    start: tl.tensor
    inner_start: tl.tensor
    inner_stop: tl.tensor
    stop: tl.tensor


class _Cells(NamedTuple):
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def pair_of(p: Problem, sequence: tl.tensor) -> Pair:
    queries, keys = span_of(p.queries, sequence, p.sequences), span_of(p.keys, sequence, p.sequences)
    diagonal = keys.end - queries.end if p.bottom_right else keys.first - queries.first
    return Pair(sequence, queries, keys, tl.zeros_like(diagonal) if p.by_index else diagonal)


@triton.jit
def own_tile(
    p: Problem, layout: Layout, heads: tl.tensor, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tuple[Pair, tl.tensor, tl.tensor]:
    """Returns this program's sequence, head and first token, in a grid that has a program for each head and slot.

    Under a causal mask the last queries and the first keys have the most work, so they start first. Up to 8 heads run
    side by side: enough to even out the end of the grid, and few enough for what they read to stay in L2.
    """
    abreast, slots = tl.minimum(heads & -heads, 8), tl.num_programs(0) // heads
    lane, turn = tl.program_id(0) % abreast, tl.program_id(0) // abreast
    sequence, start = find_tile(layout, slots - 1 - turn % slots if LAST_FIRST else turn % slots, p.sequences, ROWS)
    return pair_of(p, sequence), turn // slots * abreast + lane, start


@triton.jit
def _blocks(
    own: Span, other: Span, start: tl.tensor, low: tl.tensor, high: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr
) -> Blocks:
    """Returns the blocks that a tile sees, when its token i meets the other side's from `i + low` to `i + high`."""
    first, last = tl.maximum(start, own.first), tl.minimum(start + ROWS, own.end) - 1
    some_start, some_stop = tl.maximum(first + low, other.first), tl.minimum(last + high + 1, other.end)
    all_start, all_stop = tl.maximum(last + low, other.first), clamp(first + high + 1, 0, other.end)
    begin = some_start // STEP
    stop = tl.where((first <= last) & (some_start < some_stop), tl.cdiv(some_stop, STEP), begin)
    inner_start = clamp(tl.cdiv(all_start, STEP), begin, stop)
    return Blocks(begin, inner_start, clamp(tl.where(other.has_holes, 0, all_stop // STEP), inner_start, stop), stop)


@triton.jit
def key_blocks(p: Problem, pair: Pair, start: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> Blocks:
    return _blocks(
        pair.queries, pair.keys, start, pair.diagonal - p.window_left, pair.diagonal + p.window_right, ROWS, STEP
    )


@triton.jit
def query_blocks(p: Problem, pair: Pair, start: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> Blocks:
    return _blocks(
        pair.keys, pair.queries, start, -pair.diagonal - p.window_right, p.window_left - pair.diagonal, ROWS, STEP
    )


@triton.jit
def count_of(blocks: Blocks, EDGE: tl.constexpr) -> tl.tensor:
    """Returns how many blocks are at the two edges, or else inside."""
    inner = blocks.inner_stop - blocks.inner_start
    return blocks.stop - blocks.start - inner if EDGE else inner


@triton.jit
def block_at(
    layout: Layout, span: Span, blocks: Blocks, turn: tl.tensor, STEP: tl.constexpr, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first token of one of those blocks, and which of its tokens are real."""
    if EDGE:
        block = blocks.start + turn
        start = tl.where(block < blocks.inner_start, block, block + count_of(blocks, False)) * STEP
        return start, is_real(layout, span, start + tl.arange(0, STEP))
    else:
        return (blocks.inner_start + turn) * STEP, tl.full((STEP,), True, tl.int1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Returns `a @ b + total`, with `a` rounded to the type of `b`.

    FP32 keeps its precision on the tensor cores by taking three passes.
    """
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3" if b.dtype.is_fp32() else None)


@triton.jit
def cell_pointers(x: Broadcast, sequence: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return x.data + sequence * x.sequence + head * x.head + queries * x.query + keys * x.key


@triton.jit
def unit(p: Problem) -> tl.tensor:
    """Returns the factor that takes the result of `scores_of` to base 2."""
    return p.scale * LOG2_E if p.is_plain else 1.0


@triton.jit
def scores_of(
    p: Problem,
    pair: Pair,
    products: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    real_queries: tl.tensor,
    real_keys: tl.tensor,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores, which are minus infinity where masked, and the softcap's derivative.

    The indices and their flags broadcast to the tile, so it may have queries in its rows or in its columns.
    """
    scores, cap_slope, diagonals, real = products, 1.0, queries + pair.diagonal, real_queries & real_keys
    if not p.is_plain:
        bias = 0.0
        if p.bias is not None:
            bias = tl.load(cell_pointers(p.bias, pair.sequence, head, queries, keys), real, other=0.0).to(tl.float32)
        scores = (scores + bias if p.pre_scale else scores) * p.scale
        if p.softcap is not None:
            tanh = 1.0 - 2.0 / (1.0 + tl.exp2(scores * (2.0 * LOG2_E / p.softcap)))
            scores, cap_slope = p.softcap * tanh, 1.0 - tanh * tanh
        if p.bias is not None and not p.pre_scale:
            scores += bias
        if p.slopes is not None:
            distance = tl.abs(keys.to(tl.float32) - diagonals.to(tl.float32))
            scores -= tl.load(cell_pointers(p.slopes, pair.sequence, head, 0, 0)) * distance
        scores *= LOG2_E
    if p.mask is not None:
        hidden = tl.load(cell_pointers(p.mask, pair.sequence, head, queries, keys), real, other=1)
        scores = tl.where(hidden == 0, scores, -INFINITY)
    if EDGE:
        # Padding is moved far out of the window, and then one unsigned comparison tests everything.
        into_window = tl.where(real_keys, keys, -_FAR) - tl.where(real_queries, diagonals - p.window_left, _FAR)
        scores = tl.where(
            into_window.to(tl.uint32) <= tl.cast(p.window_left + p.window_right, tl.uint32), scores, -INFINITY
        )
    return scores, cap_slope


@triton.jit
def dropout_factors(p: Problem, pair: Pair, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Returns the factors `[queries, keys]` that dropout gives a matrix with a row for each query of each head."""
    return drop(
        p.dropout, _Cells(flat_index(p.queries, pair.queries, head, p.heads, queries), pair.keys.base + keys), 1.0
    )
