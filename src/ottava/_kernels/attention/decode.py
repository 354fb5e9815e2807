"""A decoding step: each sequence adds one token to the cache, and attends to what is there."""

from typing import NamedTuple

import triton
import triton.language as tl

from ottava._kernels.attention.cache import count_past, put_cached
from ottava._kernels.attention.forward import LOWEST, attend, begin_softmax, finish_softmax
from ottava._kernels.attention.rotary import get_rotated
from ottava._kernels.attention.scores import INFINITY, Blocks, Pair, Problem, key_blocks, pair_of
from ottava._kernels.attention.sequences import Rows, Span, clamp, get, is_real, put
from ottava._kernels.early import await_previous, prefetch_once, prefetch_rows
from ottava._kernels.heads import Rotation
from ottava._kernels.launch import Kernel

_KEYS_AHEAD = tl.constexpr(16)


class NewToken(NamedTuple):
    key: Rows
    value: Rows
    positions: int  # The rows of the angles.
    rotation: Rotation | None


@triton.jit
def _prefetch_first_keys(p: Problem, row: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> None:
    """And their values. The lengths cannot be read yet, so this is of use only if a program starts at the first key."""
    tokens = tl.arange(0, _KEYS_AHEAD)
    for index in tl.static_range(2):
        x = (p.key, p.value)[index]
        starts = x.data + row * x.batch + group * x.head + tokens * x.token
        prefetch_rows(starts, x.channels, wanted & (tokens < p.keys.size))


@triton.jit
def _take_new_token(p: Problem, new: NewToken, pair: Pair, group: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Put its key and value into the cache, and return its queries. Only the stores need the lengths first."""
    past, one = count_past(p.queries, pair.keys, pair.sequence), tl.full((1,), True, tl.int1)
    position = tl.full((1,), clamp(past, 0, new.positions - 1), tl.int64)
    query = get_rotated(p.query, pair.queries, group, 0, members < p.members, position, new.rotation, KEYS=False)
    key = get_rotated(new.key, pair.queries, group, 0, one, position, new.rotation, KEYS=True)
    value, real = get(new.value, pair.queries, group, 0, one), one & (pair.queries.end > 0) & (past >= 0)
    put_cached(p.key, p.key_scales, pair.keys, group, past, real, key)
    put_cached(p.value, p.value_scales, pair.keys, group, past, real, value)
    tl.debug_barrier()
    return query


@Kernel
def decode_kernel(
    p: Problem,
    new: NewToken,
    output: Rows,
    log_totals: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each sequence has one query, so a tile's rows are the heads of a group, and `p.query` has them as its tokens.

    Each of `splits` programs takes a share of the keys. `output` is `[sequences * splits, groups, members, channels]`.
    With several splits it and `log_totals` are for `combine_kernel`. All of them store the same new key and value, so
    that none has to wait for another.
    """
    groups = p.heads // p.members
    group, part = tl.program_id(0) % groups, tl.program_id(0) // groups
    if EARLY is not None:
        _prefetch_first_keys(p, part, group, (splits == 1) & (p.before >= p.keys.size))
        prefetch_once(p.queries.totals, p.sequences + 1)
        prefetch_once(p.keys.totals, p.sequences + 1)
    await_previous(EARLY)
    pair, split, members = pair_of(p, part // splits), part % splits, tl.arange(0, ROWS)
    queries, head = tl.zeros_like(members), group * p.members + tl.minimum(members, p.members - 1)
    real = is_real(p.queries, pair.queries, queries) & (members < p.members)

    # With so few rows the masks cost nothing, and one loop fills its pipeline once. So every block counts as an edge.
    blocks = key_blocks(p, pair, 0, 1, STEP)
    share = tl.cdiv(blocks.stop - blocks.start, splits)
    start = blocks.start + split * share
    blocks = Blocks(start, start, start, clamp(blocks.stop, start, start + share))
    query, softmax = _take_new_token(p, new, pair, group, members), begin_softmax(p, head, real & (split == 0), ROWS)
    softmax = attend(p, pair, blocks, softmax, query, group, head[:, None], queries, real, STEP)
    result, log_total = finish_softmax(softmax)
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
    weights = tl.exp2(log_total - tl.maximum(tl.max(log_total), LOWEST))
    total = tl.maximum(tl.sum(weights), 1.0)  # The largest weight is 1, if any is.
    mean = tl.sum(values * weights[:, None], 0) / total
    tl.store(output + program * CHANNELS + channels, mean.to(output.dtype.element_ty), channels < CHANNELS)
