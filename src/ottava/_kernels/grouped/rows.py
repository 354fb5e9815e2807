"""The kernels that make a grouped matrix in one pass, with a scale and an amax for each group."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._core.groups import GROUP_ROWS, Groups
from ottava._core.operands import SavedPreact
from ottava._core.specs import Activation
from ottava._kernels.common.activations import activate, activate_backward, gate, gate_backward
from ottava._kernels.common.amax import fold_amaxes, store_scale
from ottava._kernels.common.output import (
    QuantOutput,
    expand,
    load_preact,
    scale_by,
    store_preact,
    write_output,
    zero_amax,
)
from ottava._kernels.common.tile import TileCoords, half, load_tile, matrix_offset, program_tile, tile_at
from ottava._kernels.gemm.persistent import tile_position
from ottava._runtime.launch import Kernel

_GROUP_ROWS, _BAND_COLUMNS = tl.constexpr(GROUP_ROWS), tl.constexpr(256)


class GroupScales(NamedTuple):
    """How a `QuantOutput` serves groups. Its `source`, `amax` and `tensor_scales` have an entry for each.

    A group whose `delayed` scale is 1 has no history, and takes its scale from its amax in `source`.
    """

    num_groups: int
    amax_stride: int
    delayed_stride: int
    delayed: Any


@triton.jit
def _is_idle(out: QuantOutput, scales: GroupScales, group: tl.tensor) -> tl.tensor:
    """Returns whether a tile lies after the last group, or would only find an amax that its group has no use for."""
    idle = group >= scales.num_groups
    if out.scaling == "none" and scales.delayed is not None:
        idle = tl.load(scales.delayed + group * scales.delayed_stride, ~idle, other=0.0) != 1
    return idle


@triton.jit
def _write(out: QuantOutput, scales: GroupScales, group: tl.tensor, coords: TileCoords, tile: tl.tensor) -> None:
    """Writes an FP32 tile to every output, with the scale of its group."""
    scale = tl.cast(1.0, tl.float32)
    if out.source is not None:
        scale = scale_by(out.rule, tl.load(out.source + group))
        if scales.delayed is not None:
            delayed = tl.load(scales.delayed + group * scales.delayed_stride)
            scale = tl.where(delayed != 1, delayed, scale)
        if coords.column == 0:
            store_scale(out.tensor_scales + 2 * group, scale)
    row_amax = write_output(out, coords, tile, scale, zero_amax(coords), group)
    if out.amax is not None:
        fold_amaxes(out.amax + group * scales.amax_stride, tl.max(row_amax, 0), None)


@Kernel
def gather_kernel(
    x: tl.tensor,
    groups: Groups,
    choices: tl.tensor,
    out: QuantOutput,
    scales: GroupScales,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Makes the grouped matrix in which each row is its token's row of `x`.

    If several groups read a token, the tiles go down one band of columns after another, so that it stays in L2.
    """
    across = tl.cdiv(width, COLUMNS)
    band = tl.where(choices > 1, _BAND_COLUMNS // COLUMNS, across)
    j, i = tile_position(tl.program_id(0), across, tl.cdiv(height, ROWS), band)
    coords = tile_at(i * ROWS, j * COLUMNS, height, width, ROWS, COLUMNS)
    group = tl.load(groups.owners + coords.row // _GROUP_ROWS)
    if _is_idle(out, scales, group):
        return
    sources = tl.load(groups.sources + coords.rows)
    pointers = x + (sources // choices).to(tl.int64)[:, None] * width + coords.columns[None, :]
    tile = tl.load(pointers, (sources >= 0)[:, None] & (coords.columns < width)[None, :], other=0.0)
    _write(out, scales, group, coords, tile.to(tl.float32))


@Kernel
def cast_groups_kernel(
    first: tl.tensor,
    offsets: tl.tensor,
    rows_each: tl.tensor,
    out: QuantOutput,
    scales: GroupScales,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Makes the grouped matrix of equal matrices. They lie at these `offsets` from the first, or one below another."""
    coords, padded = program_tile(height, width, ROWS, COLUMNS, None), height // scales.num_groups
    group = coords.row // padded
    if _is_idle(out, scales, group):
        return
    matrix = first + matrix_offset(offsets, group, rows_each, width)
    tile = load_tile(matrix, tile_at(coords.row % padded, coords.column, rows_each, width, ROWS, COLUMNS))
    _write(out, scales, group, coords, tile.to(tl.float32))


@triton.jit
def _row_weights(weights: tl.tensor, groups: Groups, coords: TileCoords) -> tl.tensor:
    """Returns the router's weight for each row as `[ROWS, 1]`. It is zero for padding, which cancels a bias there."""
    sources = tl.load(groups.sources + coords.rows)
    return tl.load(weights + sources, sources >= 0, other=0.0)[:, None]


@triton.jit
def _pairs(coords: TileCoords) -> TileCoords:
    """Returns the coordinates of the tile that has two neighbours for each element of this one."""
    ROWS: tl.constexpr = coords.rows.shape[0]
    COLUMNS: tl.constexpr = 2 * coords.columns.shape[0]
    return tile_at(coords.row, 2 * coords.column, coords.row_end, 2 * coords.stride, ROWS, COLUMNS)


@triton.jit
def _read(preact: SavedPreact, copy: SavedPreact, coords: TileCoords) -> tl.tensor:
    """Returns a tile of `preact` in FP32, and stores it in `copy` if there is one."""
    tile = expand(load_preact(preact, coords))
    if copy is not None:
        store_preact(copy, coords, tile)
    return tile


@triton.jit
def _gate_inputs(
    preact: SavedPreact, copy: SavedPreact, coords: TileCoords, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the two inputs of a gated activation, for this tile of its result."""
    if INTERLEAVED:
        tile = _read(preact, copy, _pairs(coords))
        return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    else:
        return _read(preact, copy, half(coords, 0)), _read(preact, copy, half(coords, 1))


@Kernel
def weighted_activation_kernel(
    preact: SavedPreact,
    copy: SavedPreact,
    f: Activation,
    INTERLEAVED: tl.constexpr,
    COARSE: tl.constexpr,
    weights: tl.tensor,
    groups: Groups,
    out: QuantOutput,
    scales: GroupScales,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Makes `weight * f(preact)`, and compresses `preact` into `copy` if there is one."""
    coords = program_tile(height, width, ROWS, COLUMNS, None)
    group = tl.load(groups.owners + coords.row // _GROUP_ROWS)
    if _is_idle(out, scales, group):
        return
    if f.gated:
        a, b = _gate_inputs(preact, copy, coords, INTERLEAVED)
        tile = gate(f, a, b, COARSE)
    else:
        tile = activate(f, _read(preact, copy, coords), COARSE)
    tile = tl.where((coords.columns < width)[None, :], tile, 0.0)  # A sigmoid is not zero at zero.
    _write(out, scales, group, coords, tile * _row_weights(weights, groups, coords))


@Kernel
def weighted_activation_backward_kernel(
    grad: tl.tensor,
    preact: SavedPreact,
    f: Activation,
    INTERLEAVED: tl.constexpr,
    COARSE: tl.constexpr,
    weights: tl.tensor,
    weight_sums: tl.tensor,
    groups: Groups,
    out: QuantOutput,
    scales: GroupScales,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Makes the gradient of `preact`, and partial sums `[tiles across, height]` of that of each row's weight."""
    coords = program_tile(height, width, ROWS, COLUMNS, None)
    group = tl.load(groups.owners + coords.row // _GROUP_ROWS)
    if _is_idle(out, scales, group):
        return
    tile = load_tile(grad, coords).to(tl.float32)
    weighted = tile * _row_weights(weights, groups, coords)
    if f.gated:
        a, b = _gate_inputs(preact, None, coords, INTERLEAVED)
        value = gate(f, a, b, COARSE)
        grad_a, grad_b = gate_backward(f, a, b, weighted, COARSE)
        if INTERLEAVED:
            _write(out, scales, group, _pairs(coords), tl.reshape(tl.join(grad_a, grad_b), (ROWS, 2 * COLUMNS)))
        else:
            _write(out, scales, group, half(coords, 0), grad_a)
            _write(out, scales, group, half(coords, 1), grad_b)
    else:
        x = _read(preact, None, coords)
        value = activate(f, x, COARSE)
        _write(out, scales, group, coords, activate_backward(f, x, weighted, COARSE))
    if weight_sums is not None:
        tl.store(weight_sums + (coords.column // COLUMNS).to(tl.int64) * height + coords.rows, tl.sum(tile * value, 1))
