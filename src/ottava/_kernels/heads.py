"""Gathers queries, keys and values from any layout into one packed matrix, rotating them on the way."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._kernels.common.output import QuantOutput, load_scale, store_amax, write_output, zero_amax
from ottava._kernels.common.tile import laid_out_like, shifted, tile_at
from ottava._runtime.launch import Kernel

_TURN_HIGH = tl.constexpr(6.2831854820251465)  # 2 pi in two parts.
_TURN_LOW = tl.constexpr(-1.7484555314695172e-07)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Floats of this size have no fraction.


class Strided(NamedTuple):
    """A tensor `[outer, inner, group, member, pipeline]` with contiguous channels. Keys and values have one member."""

    data: Any
    outer: int
    inner: int
    group: int
    member: int


class Rotation(NamedTuple):
    """A `Rotary` as the kernels take it."""

    query: Any  # Angles `[positions, channels]`.
    key: Any
    channels: int
    interleaved: bool
    backward: bool
    by_inner: bool  # Whether a token's position is its inner index or its outer one.


@triton.jit
def _within_a_turn(angle: tl.tensor) -> tl.tensor:
    """Returns the angle reduced to between -pi and pi.

    There the hardware's sine is good to 2^-21, and the library's exact one is ten times the work.
    """
    turns = tl.fma(angle, -1 / _TURN_HIGH, _ROUNDER) - _ROUNDER
    return tl.fma(turns, _TURN_LOW, tl.fma(turns, _TURN_HIGH, angle))


@triton.jit
def _partners(starts: tl.tensor, channels: tl.tensor, inside: tl.tensor, rotation: Rotation) -> tl.tensor:
    """Loads, for each channel, the value of the channel that it rotates with.

    A remainder would be narrowed to pairs of 16-bit integers, and ptxas can lose a constant that is added to those.
    """
    if rotation.interleaved:
        own = tl.load(starts + channels, inside, other=0.0)
        even, odd = tl.split(tl.reshape(own, (own.shape[0], own.shape[1] // 2, 2)))
        partners = laid_out_like(tl.reshape(tl.join(odd, even), own.shape), own)
    else:
        HALF: tl.constexpr = rotation.channels // 2
        partners = tl.load(starts + tl.where(channels < HALF, channels + HALF, channels - HALF), inside, other=0.0)
    return partners.to(tl.float32)


@triton.jit
def rotated(
    tile: tl.tensor, starts: tl.tensor, angles: tl.tensor, channels: tl.tensor, rows: tl.tensor, rotation: Rotation
) -> tl.tensor:
    """Returns a tile after the rotary embedding or its adjoint. `starts` points to its rows in memory."""
    inside = rows & (channels < rotation.channels)
    angle = _within_a_turn(tl.load(angles + channels, inside, other=0.0))
    cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, is_pure=True, pack=1)
    if rotation.backward:
        angle = -_within_a_turn(_partners(angles, channels, inside, rotation))
    sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, is_pure=True, pack=1)
    leads = channels % 2 == 0 if rotation.interleaved else channels < rotation.channels // 2
    return tile * cos + _partners(starts, channels, inside, rotation) * tl.where(leads, -sin, sin)


@Kernel
def pack_heads_kernel(
    query: Strided,
    key: Strided,
    value: Strided,
    rotation: Rotation,
    out: QuantOutput,
    tokens: tl.tensor,
    inner_size: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Writes queries, keys and values as one matrix. Each program takes some channels of one head."""
    CHUNKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    slots = groups * (group_size + 2)
    chunk, slot = tl.program_id(0) % CHUNKS, tl.program_id(0) // CHUNKS % slots
    row = tl.program_id(0) // (CHUNKS * slots) * ROWS
    group, member = slot // (group_size + 2), slot % (group_size + 2)
    if not INTERLEAVED:
        slot = tl.where(member < group_size, group * group_size + member, member * groups + group)

    coords = tile_at(row, chunk * COLUMNS, tokens, DIM, ROWS, COLUMNS, WARPS)
    rows, channels = coords.rows[:, None], coords.columns[None, :]
    outer, inner = rows // inner_size, rows % inner_size
    source = query
    if member == group_size:
        source = key
    if member > group_size:
        source = value
    head = source.data + group * source.group + member * source.member
    starts = head + outer * source.outer + inner * source.inner
    tile = tl.load(starts + channels, (rows < tokens) & (channels < DIM), other=0.0).to(tl.float32)

    if rotation is not None:
        if member <= group_size:
            angles = rotation.query if member < group_size else rotation.key
            angles += (inner if rotation.by_inner else outer).to(tl.int64) * rotation.channels
            tile = rotated(tile, starts, angles, channels, rows < tokens, rotation)
    coords = shifted(coords, slot * DIM, slots * DIM)
    store_amax(out, write_output(out, coords, tile, load_scale(out), zero_amax(coords)))
