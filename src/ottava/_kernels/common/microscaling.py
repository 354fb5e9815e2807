"""Rounds a tile to MXFP8 or NVFP4 and stores it, in the layout that `_core/microscaling.py` describes.

Elements and scales are encoded by integer arithmetic, and not by the conversions that only some chips have. So every
chip runs the same code, and gives the same bytes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._core import microscaling as layout
from ottava._kernels.common.amax import FLOAT_MAX, fold_amaxes, inverse, scale_for, store_scale
from ottava._kernels.common.dropout import random_bits
from ottava._kernels.common.tile import TileCoords, transposed

_K_ALIGNMENT, _NVFP4_LIMIT = tl.constexpr(layout.K_ALIGNMENT), tl.constexpr(layout.NVFP4_LIMIT)
_RUN, _SIGNS = tl.constexpr(layout.HADAMARD_SIZE), tl.constexpr(layout.HADAMARD_SIGNS)
# As bits of FP32: infinity, the mantissa's mask, and 2 ** -127.
_INFINITY, _MANTISSA, _SMALLEST_SCALE = tl.constexpr(0x7F800000), tl.constexpr(0x7FFFFF), tl.constexpr(0x400000)


class Minifloat(NamedTuple):
    """The type of the elements, and how many of them a stored scale serves. All are constants."""

    exponent_bits: Any
    mantissa_bits: Any
    max: Any
    span: Any


class Microscaling(NamedTuple):
    """How a `QuantOutput` is microscaled. NVFP4 takes two launches, of which the first only `measures`."""

    amaxes: Any  # NVFP4's `[groups, 2]`: of the matrix, and of its columnwise copy.
    tensor_scales: Any  # For each of those, the inverse of its scale and its scale.
    seed: Any
    element: Minifloat
    block_height: Any
    block_width: Any
    hadamard: bool
    measures: bool


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _encode(x: tl.tensor, noise: tl.tensor, E: tl.constexpr, M: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """Returns the codes of a type with `E` and `M` bits. It rounds to nearest, or down after adding `noise` steps."""
    LOWEST: tl.constexpr = 129 - 2 ** (E - 1)  # FP32's exponent field for the type's smallest normal number.
    magnitude = tl.minimum(tl.abs(x), MAX * 1.0)
    field = tl.maximum(_as_bits(magnitude) >> 23, LOWEST)
    if noise is None:
        magic = (field + (23 - M)) << 23  # Its last place is one step, so adding it rounds.
        steps = _as_bits(magnitude + _as_float(magic)) - magic
    else:
        steps = (magnitude * _as_float((-field + (254 + M)) << 23) + noise).to(tl.int32)
    return steps + ((field - LOWEST) << M) + ((_as_bits(x) >> 31 & 1) << (E + M))


@triton.jit
def decode(codes: tl.tensor, E: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """Returns the values of finite int32 codes of a type with `E` and `M` bits."""
    bits = (codes & (2 ** (E + M) - 1)) << (23 - M) | (codes >> (E + M)) << 31
    return _as_float(bits) * 2.0 ** (128 - 2 ** (E - 1))


@triton.jit
def power_of_two(codes: tl.tensor) -> tl.tensor:
    """Returns the values of finite int32 codes of E8M0. The smallest is subnormal in FP32."""
    return _as_float(tl.maximum(codes << 23, _SMALLEST_SCALE))


@triton.jit
def _hadamard(tile: tl.tensor) -> tl.tensor:
    """Returns the random Hadamard transform of each run of 16 in a row, from BF16 to BF16."""
    RUNS: tl.constexpr = tile.shape[0] * tile.shape[1] // _RUN
    signs = 1.0 - 2.0 * ((tl.full((_RUN,), _SIGNS, tl.int32) >> tl.arange(0, _RUN)) & 1)
    runs = tl.reshape(tile.to(tl.bfloat16).to(tl.float32), (RUNS, _RUN)) * signs[None, :]
    for _ in tl.static_range(4):
        even, odd = tl.split(tl.reshape(runs, (RUNS, _RUN // 2, 2)))
        runs = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (RUNS, _RUN))
    return (tl.reshape(runs, tile.shape) * 0.25).to(tl.bfloat16).to(tl.float32)


@triton.jit
def _block_amaxes(how: Microscaling, spans: tl.tensor) -> tl.tensor:
    """Returns the bits of the amax of each span's block. As integers, NaN lies above infinity and so is kept."""
    amaxes = tl.max(_as_bits(spans) & 0x7FFFFFFF, 2)
    HEIGHT: tl.constexpr = how.block_height
    SPANS: tl.constexpr = how.block_width // how.element.span
    if HEIGHT * SPANS > 1:
        blocks = tl.reshape(amaxes, (amaxes.shape[0] // HEIGHT, HEIGHT, amaxes.shape[1] // SPANS, SPANS))
        pooled = tl.max(tl.max(blocks, 3, keep_dims=True), 1, keep_dims=True)
        amaxes = tl.reshape(tl.broadcast_to(pooled, blocks.shape), amaxes.shape)
    return amaxes


@triton.jit
def scale_offsets(coords: TileCoords, SPAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns where the swizzled scales `[rows, spans]` of a tile lie, and their mask."""
    rows, spans = coords.rows[:, None], coords.column // SPAN + tl.arange(0, coords.columns.shape[0] // SPAN)[None, :]
    tile = (rows // 128).to(tl.int64) * tl.cdiv(_padded(coords.stride) // SPAN, 4) + spans // 4
    is_inside = (rows < coords.row_end) & (spans * SPAN < _padded(coords.column_end))
    in_tile = (rows & 31) << 4 | (rows >> 5 & 3) << 2 | spans & 3  # A sum would become one of 16-bit pairs.
    return tile * 512 + in_tile, is_inside


@triton.jit
def word_offsets(coords: TileCoords, PER_WORD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns where the 32-bit words of a tile's elements lie, and their mask."""
    rows = coords.rows[:, None]
    columns = coords.column // PER_WORD + tl.arange(0, coords.columns.shape[0] // PER_WORD)[None, :]
    is_inside = (rows < coords.row_end) & (columns < _padded(coords.column_end) // PER_WORD)
    return rows.to(tl.int64) * (_padded(coords.stride) // PER_WORD) + columns, is_inside


@triton.jit
def _padded(depth: tl.tensor) -> tl.tensor:
    return tl.cdiv(depth, _K_ALIGNMENT) * _K_ALIGNMENT


@triton.jit
def _store(
    how: Microscaling, data: tl.tensor, scales: tl.tensor, coords: TileCoords, tile: tl.tensor, tensor_scale: tl.tensor
) -> None:
    """Stores a tile with blocks along its rows. A block whose scale is NaN has elements of zero."""
    SPAN: tl.constexpr = how.element.span
    E: tl.constexpr = how.element.exponent_bits
    M: tl.constexpr = how.element.mantissa_bits
    MAX: tl.constexpr = how.element.max
    spans = tl.reshape(tile, (tile.shape[0], tile.shape[1] // SPAN, SPAN))
    amaxes = _block_amaxes(how, spans)
    if tensor_scale is None:
        bits = _as_bits(_as_float(amaxes) * (1.0 / MAX))
        is_nan = amaxes > _INFINITY
        exponents = tl.where(bits > _SMALLEST_SCALE, tl.minimum((bits + _MANTISSA) >> 23, 254), 0)  # Rounded up.
        factors = power_of_two(254 - exponents)
        codes = tl.where(is_nan, 0xFF, exponents)
    else:
        is_nan = amaxes >= _INFINITY
        rounded = _encode(_as_float(amaxes) * (tensor_scale * (1.0 / MAX)), None, 4, 3, 448)
        factors = tl.minimum(inverse(decode(rounded, 4, 3) * inverse(tensor_scale)), FLOAT_MAX)
        codes = tl.where(is_nan, 0x7F, rounded)
    offsets, mask = scale_offsets(coords, SPAN)
    tl.store(scales + offsets, codes.to(tl.uint8), mask)

    scaled = tl.reshape(tl.where(is_nan[:, :, None], 0.0, spans * factors[:, :, None]), tile.shape)
    noise = None if how.seed is None else (random_bits(how.seed, coords) >> 24).to(tl.float32) * (1.0 / 256)
    elements = _encode(scaled, noise, E, M, MAX)
    PER_WORD: tl.constexpr = 32 // (1 + E + M)
    fields = tl.reshape(elements, (tile.shape[0], tile.shape[1] // PER_WORD, PER_WORD))
    places, is_inside = word_offsets(coords, PER_WORD)
    words = tl.sum(fields << (tl.arange(0, PER_WORD) * (1 + E + M))[None, None, :], 2)
    tl.store(data.to(tl.pointer_type(tl.int32)) + places, words, is_inside)


@triton.jit
def _write(
    how: Microscaling,
    data: tl.tensor,
    scales: tl.tensor,
    coords: TileCoords,
    tile: tl.tensor,
    slot: tl.tensor,
    leads: tl.tensor,
) -> None:
    """Writes or measures one of the two operands. `slot` is its place among the amaxes and the tensors' scales."""
    if how.amaxes is None:
        _store(how, data, scales, coords, tile, None)
    elif how.measures:
        bits = _as_bits(tile) & 0x7FFFFFFF
        fold_amaxes(how.amaxes + slot, _as_float(tl.max(tl.max(tl.where(bits < _INFINITY, bits, 0), 1), 0)), None)
    else:
        tensor_scale = scale_for(tl.load(how.amaxes + slot), _NVFP4_LIMIT, False)
        if leads:
            store_scale(how.tensor_scales + 2 * slot, tensor_scale)
        _store(how, data, scales, coords, tile, tensor_scale)


@triton.jit
def write_microscaled(out: tl.tuple, coords: TileCoords, tile: tl.tensor, group: tl.tensor) -> None:
    """Writes an FP32 tile to the two operands of a `QuantOutput`. It must be zero outside the matrix."""
    leads = coords.column == 0
    if out.rowwise is not None:
        _write(out.microscaling, out.rowwise, out.rowwise_scales, coords, tile, 2 * group, leads)
    if out.columnwise is not None:
        coords, tile = transposed(coords, tile)
        if out.microscaling.hadamard:
            tile = _hadamard(tile)
        _write(out.microscaling, out.columnwise, out.columnwise_scales, coords, tile, 2 * group + 1, leads)
