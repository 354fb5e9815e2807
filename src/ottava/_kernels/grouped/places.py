"""The kernels that work out which row goes where. Each spares the host a dozen or more of PyTorch's operators."""

import triton
import triton.language as tl

from ottava._core.groups import Groups
from ottava._runtime.launch import Kernel


@triton.jit
def _lengths(given: tl.tensor, index: tl.tensor, count: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Returns `given[index]` in int64, clamped to between zero and `most`. It is zero for an index out of range."""
    lengths = tl.load(given + index, (index >= 0) & (index < count), other=0).to(tl.int64)
    return tl.minimum(tl.maximum(lengths, 0), most)


@triton.jit
def _sum_where(mask: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0), 0)


@Kernel
def lay_out_kernel(
    counts: tl.tensor,
    order: tl.tensor,
    groups: Groups,
    num_groups: tl.tensor,
    choices: tl.tensor,
    height: tl.tensor,
    alignment: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes one group's entries in `groups`. One more program takes the choices and the rows after the last group."""
    group, each = tl.program_id(0), tl.arange(0, GROUPS)
    given = _lengths(counts, each, num_groups, choices)
    ends = tl.cumsum(given, 0)
    sizes = (tl.minimum(ends, choices) - tl.minimum(ends - given, choices)).to(tl.int32)
    padded = tl.cdiv(sizes, alignment) * alignment
    size, first = _sum_where(each == group, sizes), _sum_where(each < group, sizes)
    start = _sum_where(each < group, padded)
    rank = _sum_where((sizes > size) | ((sizes == size) & (each < group)), 1)
    is_real = group < num_groups
    tl.store(groups.counts + group, size, is_real)
    tl.store(groups.largest_first + rank, group, is_real)
    tl.store(groups.starts + group, start)
    tl.store(groups.firsts + group, first)

    members = tl.where(is_real, size, choices - first)
    rows = tl.where(is_real, _sum_where(each == group, padded), height - start)
    for offset in range(0, tl.maximum(members, rows), ROWS):
        within = offset + tl.arange(0, ROWS)
        row, choice = start + within, first + within
        if order is not None:
            choice = tl.load(order + choice, within < members, other=0).to(tl.int32)
        tl.store(groups.places + choice, tl.where(is_real, row, -1), within < members)
        tl.store(groups.sources + row, tl.where(within < size, choice, -1), within < rows)
        tl.store(groups.owners + row // alignment, group, (within < rows) & (within % alignment == 0))


@Kernel
def reorder_kernel(
    sizes: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes where the rows of one reordered chunk come from."""
    place, each = tl.program_id(0), tl.arange(0, CHUNKS)
    reordered = _lengths(sizes, tl.load(order + each, each < count, other=-1), count, height)
    start = _sum_where(each < place, reordered)
    rows = tl.minimum(_sum_where(each == place, reordered), tl.maximum(height - start, 0)).to(tl.int32)
    source = _sum_where(each < tl.load(order + place), _lengths(sizes, each, count, height))
    for offset in range(0, rows, ROWS):
        within = offset + tl.arange(0, ROWS)
        tl.store(sources + start + within, tl.minimum(source + within, height).to(tl.int32), within < rows)


@Kernel
def invert_kernel(
    places: tl.tensor, sources: tl.tensor, count: tl.tensor, height: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Writes the index of each place into the entry of `sources` that it names."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(places + index, index < count, other=-1)
    tl.store(sources + rows, index, (rows >= 0) & (rows < height))
