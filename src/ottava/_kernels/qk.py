"""QK norm and the rotary embedding from tables, in one pass each way.

A job is some tokens of one group: each of its query heads in turn, then its key and its value. So the cosines
and sines are read once for them all.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._core.specs import QKNorm, RotaryTables
from ottava._kernels.common.output import QuantOutput, store_amax, write_output, zero_amax
from ottava._kernels.common.tile import TileCoords, inside, shifted, store_tile, store_vector, tile_at
from ottava._kernels.heads import Strided
from ottava._runtime.launch import Kernel


class HeadSizes(NamedTuple):
    tokens: int
    sequence: int
    table_rows: int  # Token i has row `i % table_rows` of the tables.
    groups: int
    group_size: int
    dim: int
    rotated: int  # The leading channels of a head that rotate.


class Turn(NamedTuple):
    """A tile's rotation: each channel becomes itself times `cos`, plus the channel `partners` times `sin`."""

    cos: Any
    sin: Any
    partners: Any


@triton.jit
def _job(job: tl.tensor, sizes: HeadSizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[TileCoords, tl.tensor]:
    """Returns a job's tile within one head, and its group."""
    return tile_at(job // sizes.groups * ROWS, 0, sizes.tokens, sizes.dim, ROWS, COLUMNS), job % sizes.groups


@triton.jit
def _turn(tables: RotaryTables, sizes: HeadSizes, coords: TileCoords, BACKWARD: tl.constexpr) -> Turn:
    """Returns the rotation of a tile, or its adjoint. Without tables, every channel stays as it is."""
    HALF: tl.constexpr = sizes.rotated // 2
    channels = coords.columns[None, :]
    if tables is None:
        return Turn(1.0, 0.0, channels)
    else:
        partners = tl.where(channels < HALF, channels + HALF, channels - HALF)
        starts, turns = (coords.rows % sizes.table_rows).to(tl.int64)[:, None] * sizes.rotated, channels < sizes.rotated
        cos = tl.load(tables.cos + starts + channels, turns, other=1.0).to(tl.float32)
        sin = tl.load(tables.sin + starts + (partners if BACKWARD else channels), turns, other=0.0).to(tl.float32)
        return Turn(cos, tl.where((channels < HALF) == BACKWARD, sin, -sin), partners)


@triton.jit
def _load(starts: tl.tensor, channels: tl.tensor, coords: TileCoords) -> tl.tensor:
    return tl.load(starts + channels, inside(coords), other=0.0).to(tl.float32)


@triton.jit
def _partners(starts: tl.tensor, turn: Turn, coords: TileCoords, ROTATED: tl.constexpr) -> tl.tensor:
    """Returns, for each channel that rotates, the value of its partner, and zeros for the others."""
    turns = inside(coords) & (coords.columns < ROTATED)[None, :]
    return tl.load(starts + turn.partners, turns, other=0.0).to(tl.float32)


@triton.jit
def _gain(norm: QKNorm, weight: tl.tensor, channels: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Returns the gains of these channels as a whole tile. A single row would be loaded in another layout."""
    gain = _load(weight + tl.zeros_like(coords.rows)[:, None], channels, coords)
    return gain + 1.0 if norm.zero_centered_gamma else gain


@triton.jit
def _reciprocal_rms(norm: QKNorm, x: tl.tensor, coords: TileCoords, DIM: tl.constexpr) -> tl.tensor:
    return tl.where(coords.rows < coords.row_end, tl.rsqrt(tl.sum(x * x, 1) / DIM + norm.eps), 0.0)[:, None]


@triton.jit
def _packed_starts(packed: tl.tensor, sizes: HeadSizes, coords: TileCoords, head: tl.tensor) -> tl.tensor:
    """Returns where each token has this head, counting the queries' heads, then the keys', and then the values'."""
    return packed + (coords.rows.to(tl.int64)[:, None] * (sizes.groups * (sizes.group_size + 2)) + head) * sizes.dim


@triton.jit
def _prepared(
    starts: tl.tensor, norm: QKNorm, turn: Turn, sizes: HeadSizes, coords: TileCoords, KEY: tl.constexpr
) -> tl.tensor:
    """Returns a tile of one head after its norm and its rotation."""
    channels = coords.columns[None, :]
    x, partners = _load(starts, channels, coords), _partners(starts, turn, coords, sizes.rotated)
    if norm is not None:
        weight, reciprocal = norm.key if KEY else norm.query, _reciprocal_rms(norm, x, coords, sizes.dim)
        x *= reciprocal * _gain(norm, weight, channels, coords)
        partners *= reciprocal * _gain(norm, weight, turn.partners, coords)
    return x * turn.cos + partners * turn.sin


@Kernel
def prepare_qk_kernel(
    packed: tl.tensor,
    result: tl.tensor,
    norm: QKNorm,
    tables: RotaryTables,
    sizes: HeadSizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the prepared queries and keys side by side, and without a norm the values too.

    A norm's backward keeps `packed`, so the values can stay there.
    """
    coords, group = _job(tl.program_id(0), sizes, ROWS, COLUMNS)
    turn, queries = _turn(tables, sizes, coords, False), sizes.groups * sizes.group_size
    width = (queries + (2 if norm is None else 1) * sizes.groups) * sizes.dim
    for member in range(sizes.group_size):
        head = group * sizes.group_size + member
        tile = _prepared(_packed_starts(packed, sizes, coords, head), norm, turn, sizes, coords, False)
        store_tile(result, shifted(coords, head * sizes.dim, width), tile)
    key = queries + group
    tile = _prepared(_packed_starts(packed, sizes, coords, key), norm, turn, sizes, coords, True)
    store_tile(result, shifted(coords, key * sizes.dim, width), tile)
    if norm is None:
        tile = _load(_packed_starts(packed, sizes, coords, key + sizes.groups), coords.columns[None, :], coords)
        store_tile(result, shifted(coords, (key + sizes.groups) * sizes.dim, width), tile)


@triton.jit
def _strided_starts(x: Strided, sizes: HeadSizes, coords: TileCoords, group: tl.tensor, member: tl.tensor) -> tl.tensor:
    rows = coords.rows[:, None]
    return (
        x.data
        + group * x.group
        + member * x.member
        + rows // sizes.sequence * x.outer
        + rows % sizes.sequence * x.inner
    )


@triton.jit
def _gradients(
    starts: tl.tensor,
    packed: tl.tensor,
    head: tl.tensor,
    norm: QKNorm,
    turn: Turn,
    sizes: HeadSizes,
    coords: TileCoords,
    KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the gradient of a tile of one head, and the terms of that of its norm's weight."""
    channels = coords.columns[None, :]
    grad = _load(starts, channels, coords) * turn.cos + _partners(starts, turn, coords, sizes.rotated) * turn.sin
    if norm is None:
        return grad, grad
    else:
        x = _load(_packed_starts(packed, sizes, coords, head), channels, coords)
        reciprocal = _reciprocal_rms(norm, x, coords, sizes.dim)
        unit, scaled = x * reciprocal, grad * _gain(norm, norm.key if KEY else norm.query, channels, coords)
        return (scaled - unit * (tl.sum(scaled * unit, 1) / sizes.dim)[:, None]) * reciprocal, grad * unit


@Kernel
def prepare_qk_backward_kernel(
    query: Strided,
    key: Strided,
    value: Strided,
    packed: tl.tensor,
    norm: QKNorm,
    tables: RotaryTables,
    out: QuantOutput,
    query_sums: tl.tensor,
    key_sums: tl.tensor,
    sizes: HeadSizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the gradient of the packed projection in high precision. Each program also leaves partial sums."""
    first, queries = tile_at(0, 0, sizes.tokens, sizes.dim, ROWS, COLUMNS), sizes.groups * sizes.group_size
    width, row_amax = (queries + 2 * sizes.groups) * sizes.dim, zero_amax(first)
    query_terms, key_terms = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for job in range(tl.program_id(0), tl.cdiv(sizes.tokens, ROWS) * sizes.groups, tl.num_programs(0)):
        coords, group = _job(job, sizes, ROWS, COLUMNS)
        turn = _turn(tables, sizes, coords, True)
        for member in range(sizes.group_size):
            head, starts = group * sizes.group_size + member, _strided_starts(query, sizes, coords, group, member)
            tile, terms = _gradients(starts, packed, head, norm, turn, sizes, coords, False)
            row_amax = write_output(out, shifted(coords, head * sizes.dim, width), tile, 1.0, row_amax)
            query_terms += terms
        slot, starts = queries + group, _strided_starts(key, sizes, coords, group, 0)
        values = _load(_strided_starts(value, sizes, coords, group, 0), coords.columns[None, :], coords)
        tile, terms = _gradients(starts, packed, slot, norm, turn, sizes, coords, True)
        row_amax = write_output(out, shifted(coords, slot * sizes.dim, width), tile, 1.0, row_amax)
        row_amax = write_output(out, shifted(coords, (slot + sizes.groups) * sizes.dim, width), values, 1.0, row_amax)
        key_terms += terms
    store_amax(out, row_amax)
    if norm is not None:
        store_vector(query_sums + tl.program_id(0) * sizes.dim, first, tl.sum(query_terms, 0))
        store_vector(key_sums + tl.program_id(0) * sizes.dim, first, tl.sum(key_terms, 0))
