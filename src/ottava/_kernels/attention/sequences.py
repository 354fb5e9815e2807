"""Where a sequence lies, which of its tiles a program owns, and reading and writing them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._runtime.launch import Kernel


class Rows(NamedTuple):
    """A tensor `[batch, heads, tokens, channels]` with contiguous channels."""

    data: Any
    batch: int
    head: int
    token: int
    channels: int
    width: int  # The power of two that a tile pads the channels to.


class Layout(NamedTuple):
    """The queries' or the keys' `Side`, for a tensor with `size` tokens in each row of its batch."""

    size: int
    cu_seqlens: Any
    cu_seqlens_padded: Any
    padding: Any  # Bytes.
    extents: Any  # What `measure_kernel` found in `padding`.


class Span(NamedTuple):
    """Where a sequence lies: it has room for `size` tokens from `base` on, in one `row`.

    Other indices count from `base`.
    """

    row: tl.tensor
    base: tl.tensor
    size: tl.tensor
    first: tl.tensor  # The real tokens are from here up to `end`.
    end: tl.tensor
    has_holes: tl.tensor


@Kernel
def measure_kernel(padding: tl.tensor, extents: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Finds, for each row of a padding mask, its first real token, the end of its last, and how many between are
    padding.
    """
    row = tl.program_id(0).to(tl.int64)
    first, end, count = size, 0, 0
    for start in range(0, size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        real = tl.load(padding + row * size + index, index < size, other=1) == 0
        first = tl.minimum(first, tl.min(tl.where(real, index, size)))
        end = tl.maximum(end, tl.max(tl.where(real, index + 1, 0)))
        count += tl.sum(real.to(tl.int32))
    first = tl.minimum(first, end)
    tl.store(extents + 3 * row, first)
    tl.store(extents + 3 * row + 1, end)
    tl.store(extents + 3 * row + 2, end - first - count)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _base(layout: Layout, sequence: tl.tensor) -> tl.tensor:
    """Returns where a packed sequence begins.

    The first takes any padding ahead of it, and each takes what follows it, to fill with zeros.
    """
    return tl.where(sequence > 0, clamp(tl.load(layout.cu_seqlens_padded + sequence), 0, layout.size), 0)


@triton.jit
def span_of(layout: Layout, sequence: tl.tensor, sequences: tl.tensor) -> Span:
    """Returns where a sequence lies.

    The host cannot check lengths without waiting for the device, so each is forced inside the tensor.
    """
    zero = tl.full((), 0, tl.int32)
    row, base, size, first, holes = sequence, zero, layout.size, zero, zero
    if layout.cu_seqlens_padded is not None:
        row, base = zero, _base(layout, sequence)
        size = tl.maximum(tl.where(sequence + 1 < sequences, _base(layout, sequence + 1), layout.size) - base, 0)
        first = clamp(tl.load(layout.cu_seqlens_padded + sequence) - base, 0, size)
    end = size
    if layout.cu_seqlens is not None:
        end = first + clamp(
            tl.load(layout.cu_seqlens + sequence + 1) - tl.load(layout.cu_seqlens + sequence), 0, size - first
        )
    if layout.extents is not None:
        extent = layout.extents + 3 * sequence
        first, end, holes = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
    return Span(row, base, size, first, end, holes > 0)


@triton.jit
def first_slot(layout: Layout, sequence: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the number of a sequence's first tile.

    Packed sequences get enough such slots for any lengths, with no table and a few to spare.
    """
    if layout.cu_seqlens_padded is None:
        return sequence * tl.cdiv(layout.size, ROWS)
    else:
        return sequence + _base(layout, sequence) // ROWS


@triton.jit
def find_tile(layout: Layout, slot: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sequence that has the tile in this `slot`, and the index of the tile's first token."""
    if layout.cu_seqlens_padded is None:
        sequence = slot // tl.cdiv(layout.size, ROWS)
    else:
        sequence, candidates = 0, sequences
        while candidates > 1:  # A search in which each lane of a warp makes one probe.
            candidates = tl.cdiv(candidates, 32)
            probes = sequence + (1 + tl.arange(0, 32)) * candidates
            has_begun = first_slot(layout, tl.minimum(probes, sequences), ROWS) <= slot
            sequence += tl.sum((has_begun & (probes < sequences)).to(tl.int32)) * candidates
    return sequence, tl.maximum(slot - first_slot(layout, sequence, ROWS), 0) * ROWS


@triton.jit
def is_real(layout: Layout, span: Span, index: tl.tensor) -> tl.tensor:
    real = (index >= span.first) & (index < span.end)
    if layout.padding is not None:
        real &= tl.load(layout.padding + span.row.to(tl.int64) * layout.size + index, real & span.has_holes, 0) == 0
    return real


@triton.jit
def flat_index(layout: Layout, span: Span, head: tl.tensor, heads: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns where tokens lie in a contiguous `[batch, heads, tokens]`."""
    return (span.row.to(tl.int64) * heads + head) * layout.size + span.base + index


@triton.jit
def row_starts(x: Rows, span: Span, head: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    first = x.data + span.row * x.batch + head * x.head + (span.base + start) * x.token
    return first + tl.arange(0, COUNT)[:, None] * x.token


@triton.jit
def _inside(x: Rows, rows: tl.tensor) -> tl.tensor:
    if x.channels == x.width:
        return rows[:, None]
    else:
        return rows[:, None] & (tl.arange(0, x.width) < x.channels)[None, :]


@triton.jit
def load_rows(x: Rows, span: Span, head: tl.tensor, start: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns the tokens from `start` on, with zeros where `rows` is false."""
    pointers = row_starts(x, span, head, start, rows.shape[0]) + tl.arange(0, x.width)[None, :]
    return tl.load(pointers, _inside(x, rows), other=0.0)


@triton.jit
def store_rows(x: Rows, span: Span, head: tl.tensor, start: tl.tensor, rows: tl.tensor, tile: tl.tensor) -> None:
    pointers = row_starts(x, span, head, start, rows.shape[0]) + tl.arange(0, x.width)[None, :]
    tl.store(pointers, tile.to(x.data.dtype.element_ty), _inside(x, rows))


@triton.jit
def store_real_rows(x: Rows, span: Span, head: tl.tensor, start: tl.tensor, real: tl.tensor, tile: tl.tensor) -> None:
    """Stores a tile's real tokens, and zeros for its padding."""
    store_rows(
        x, span, head, start, start + tl.arange(0, real.shape[0]) < span.size, tl.where(real[:, None], tile, 0.0)
    )
