"""The last step of every kernel: scale, round, transpose and sum a tile, and take its amax, all in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._core.formats import BLOCK
from ottava._core.operands import PREACT_GROUP, SavedPreact
from ottava._kernels.common.amax import fold_amaxes, infinity_to_nan, inverse, scale_for, store_scale
from ottava._kernels.common.microscaling import write_microscaled
from ottava._kernels.common.tile import TileCoords, by_row, load_tile, row_amaxes, store_tile, store_vector, transposed

_BLOCK = tl.constexpr(BLOCK)
_PREACT_GROUP = tl.constexpr(PREACT_GROUP)
_E4M3_MAX = tl.constexpr(448.0)


class ScaleRule(NamedTuple):
    """How an amax becomes a scale."""

    limit: float
    epsilon: float
    power_of_two: bool


class QuantOutput(NamedTuple):
    """Where a kernel's result goes, and how it is scaled on the way. Each output may be None.

    `scaling` is one of:
        none      The result stays in high precision.
        scale     `source` points to the tensor's scale.
        amax      `source` points to the tensor's amax, which an earlier pass found.
        row       Each row of `rowwise` has its own scale, from `row_amaxes`, or without those from the tile, which must
                  then hold whole rows. `columnwise` is scaled as under `amax`.
        1x128     Each such block of `rowwise`, and of `columnwise`, has its own scale.
        128x128   Each such block has its own scale. A tile must be one block.
        micro     MXFP8 or NVFP4, as `microscaling` says.
    """

    rowwise: Any = None
    columnwise: Any = None
    sums: Any = None
    amax: Any = None
    source: Any = None
    rule: Any = None
    tensor_scales: Any = None  # Where the tensor's one scale goes, after its inverse.
    rowwise_scales: Any = None
    columnwise_scales: Any = None
    row_amaxes: Any = None  # A pass with no scaling folds each row's amax into these, and one with `row` reads them.
    microscaling: Any = None
    scaling: str = "none"


@triton.jit
def scale_by(rule: ScaleRule, amax: tl.tensor) -> tl.tensor:
    """Returns the scale that `rule` gives to `amax`."""
    return scale_for(tl.maximum(amax, rule.epsilon), rule.limit, rule.power_of_two)


@triton.jit
def scale_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns an FP32 tile with each row scaled to the range of E4M3, and the inverses of those scales."""
    tile = infinity_to_nan(tile)
    scale = scale_for(tl.max(tl.abs(tile), 1), _E4M3_MAX, False)
    return tile * scale[:, None], inverse(scale)


@triton.jit
def load_scale(out: QuantOutput) -> tl.tensor:
    """Returns the tensor's scale. The first program also stores it, with its inverse, beside the result."""
    scale = tl.cast(1.0, tl.float32)
    if out.source is not None:
        scale = tl.load(out.source)
        if out.scaling != "scale":
            scale = scale_by(out.rule, scale)
        if tl.program_id(0) == 0:
            store_scale(out.tensor_scales, scale)
    return scale


@triton.jit
def zero_amax(coords: TileCoords) -> tl.tensor:
    """Returns the starting value of the amax of each row, which stays in registers until `store_amax`."""
    return (coords.rows * 0).to(tl.float32)


@triton.jit
def write_output(
    out: QuantOutput, coords: TileCoords, tile: tl.tensor, scale: tl.tensor, row_amax: tl.tensor, group: tl.tensor = 0
) -> tl.tensor:
    """Writes an FP32 tile to every output, and returns `row_amax` updated. The tile must be zero outside the matrix."""
    if out.sums is not None:
        if coords.row < coords.row_end:
            store_vector(
                out.sums + (coords.row // coords.rows.shape[0]).to(tl.int64) * coords.stride, coords, tl.sum(tile, 0)
            )
    finite = infinity_to_nan(tile)
    if out.amax is not None:
        row_amax = tl.maximum(row_amax, tl.max(tl.abs(finite), 1))
    if out.scaling == "none":
        if out.row_amaxes is not None:
            fold_amaxes(out.row_amaxes + coords.rows, _row_amaxes(finite), coords.rows < coords.row_end)
        if out.rowwise is not None:
            store_tile(out.rowwise, coords, tile)
    elif out.scaling == "micro":
        write_microscaled(out, coords, tile, group)
    else:
        if out.scaling == "128x128":
            scale = scale_by(out.rule, tl.max(tl.max(tl.abs(finite), 1), 0))
        if out.scaling == "row":
            _store_rows(out, coords, finite)
        if out.scaling != "1x128":
            finite *= scale
        if out.rowwise is not None and out.scaling != "row":
            _store_scaled(out, out.rowwise, out.rowwise_scales, coords, finite, scale)
        if out.columnwise is not None:
            coords, finite = transposed(coords, finite)
            _store_scaled(out, out.columnwise, out.columnwise_scales, coords, finite, scale)
    return row_amax


@triton.jit
def store_amax(out: QuantOutput, row_amax: tl.tensor) -> None:
    """Folds this program's amax into the tensor's."""
    if out.amax is not None:
        fold_amaxes(out.amax, tl.max(row_amax, 0), None)


@triton.jit
def _row_amaxes(tile: tl.tensor) -> tl.tensor:
    """Returns the amax of each row, which is zero if the row has only NaN."""
    return tl.maximum(tl.max(tl.abs(tile), 1), 0.0)


@triton.jit
def _store_rows(out: QuantOutput, coords: TileCoords, tile: tl.tensor) -> None:
    """Stores the rowwise output with a scale for each row. The tile at the start of the rows stores those scales."""
    real = coords.rows < coords.row_end
    amaxes = _row_amaxes(tile) if out.row_amaxes is None else tl.load(out.row_amaxes + coords.rows, real, other=0.0)
    scales = scale_by(out.rule, amaxes)
    store_tile(out.rowwise, coords, tile * scales[:, None])
    if coords.column == 0:
        tl.store(out.rowwise_scales + coords.rows, inverse(scales), real)


@triton.jit
def _store_scaled(
    out: QuantOutput, data: tl.tensor, scales: tl.tensor, coords: TileCoords, tile: tl.tensor, scale: tl.tensor
) -> None:
    """Stores one of the two quantized outputs of a tile, with its block scales if it has them."""
    if out.scaling == "1x128" and tile.shape[1] == _BLOCK:
        spread, amaxes = row_amaxes(coords, tile)
        scale = scale_by(out.rule, amaxes)
        store_tile(data, coords, tile * by_row(coords, scale))
        _store_group_scales(scales, spread, scale[:, None])
    elif out.scaling == "1x128":
        _store_groups(data, scales, coords, tile, scale_by(out.rule, _group_amaxes(tile, _BLOCK)))
    else:
        store_tile(data, coords, tile)
        if out.scaling == "128x128":
            tl.store(
                scales + coords.row // _BLOCK * tl.cdiv(coords.stride, _BLOCK) + coords.column // _BLOCK,
                inverse(scale),
            )


@triton.jit
def _group_amaxes(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the amax of each run of `SIZE` elements in a row, as `[rows, groups]`."""
    if tile.shape[1] == SIZE:
        return tl.max(tl.abs(tile), 1)[:, None]
    else:
        return tl.max(tl.abs(tl.reshape(tile, (tile.shape[0], tile.shape[1] // SIZE, SIZE))), 2)


@triton.jit
def _times_groups(tile: tl.tensor, factors: tl.tensor) -> tl.tensor:
    if factors.shape[1] == 1:
        return tile * factors
    else:
        groups = tl.reshape(tile, (tile.shape[0], factors.shape[1], tile.shape[1] // factors.shape[1]))
        return tl.reshape(groups * factors[:, :, None], tile.shape)


@triton.jit
def _group_scales(
    scales: tl.tensor, coords: TileCoords, starts: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns pointers to the scales of the groups that begin at these columns, and their mask."""
    rows, index = coords.rows[:, None], tl.cast(tl.cdiv(starts, SIZE), tl.int64)
    return scales + index * coords.pitch + rows, (rows < coords.row_end) & (starts < coords.column_end)


@triton.jit
def _store_group_scales(scales: tl.tensor, coords: TileCoords, scale: tl.tensor) -> None:
    SIZE: tl.constexpr = coords.columns.shape[0] // scale.shape[1]
    starts = coords.column
    if scale.shape[1] > 1:
        starts += tl.arange(0, scale.shape[1])[None, :] * SIZE
    pointers, mask = _group_scales(scales, coords, starts, SIZE)
    tl.store(pointers, inverse(scale), mask)


@triton.jit
def _store_groups(data: tl.tensor, scales: tl.tensor, coords: TileCoords, tile: tl.tensor, scale: tl.tensor) -> None:
    store_tile(data, coords, _times_groups(tile, scale))
    _store_group_scales(scales, coords, scale)


@triton.jit
def store_preact(preact: SavedPreact, coords: TileCoords, tile: tl.tensor) -> None:
    """Stores a tile of an activation's input, compressed if `preact` has scales."""
    if preact.scales is None:
        store_tile(preact.data, coords, tile)
    else:
        tile = infinity_to_nan(tile)
        _store_groups(
            preact.data, preact.scales, coords, tile, scale_for(_group_amaxes(tile, _PREACT_GROUP), _E4M3_MAX, False)
        )


@triton.jit
def load_preact(preact: SavedPreact, coords: TileCoords) -> tuple[tl.tensor, ...]:
    """Starts the loads of a tile of `preact`, of which `expand` makes an FP32 tile."""
    if preact.scales is None:
        return (load_tile(preact.data, coords),)
    else:
        for start in tl.static_range(0, coords.columns.shape[0], _PREACT_GROUP):
            pointers, mask = _group_scales(preact.scales, coords, coords.column + start, _PREACT_GROUP)
            if start == 0:
                scales = tl.load(pointers, mask, other=0.0)
            else:
                scales = tl.where(
                    (coords.columns >= coords.column + start)[None, :], tl.load(pointers, mask, other=0.0), scales
                )
        return load_tile(preact.data, coords), scales


@triton.jit
def expand(stored: tl.tuple) -> tl.tensor:
    """Returns the FP32 tile that the result of `load_preact` stands for."""
    tile = stored[0].to(tl.float32)
    if len(stored) == 2:
        tile *= stored[1]
    return tile
