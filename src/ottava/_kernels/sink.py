"""Where every kernel's result goes: scaled, cast, transposed, summed and measured while the tile is in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava import _records
from ottava._kernels.window import Window, get, put, transposed

_BLOCK = tl.constexpr(_records.BLOCK)
_STASH_GROUP = tl.constexpr(_records.STASH_GROUP)
_FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
_E4M3_MAX = tl.constexpr(448.0)


class Rule(NamedTuple):
    """How an amax becomes a scale."""

    limit: float
    epsilon: float
    power_of_two: bool


class Sink(NamedTuple):
    """The outputs of a kernel. Each may be None, and `rows` and `columns` may be TMA descriptors.

    `scaling` is one of:
        none      no scale
        given     `source` points to the scale
        found     `source` points to the amax that an earlier pass found
        strips    a scale for each 1x128 strip of `rows`, and of `columns`
        squares   a scale for each 128x128 square, which must be the size of a tile
    """

    rows: Any = None
    columns: Any = None
    sums: Any = None
    amax: Any = None
    scaling: str = "none"
    source: Any = None
    rule: Any = None
    row_scales: Any = None  # Under `given` and `found`, it serves the columns too.
    column_scales: Any = None


@triton.jit
def scale_for(amax: tl.tensor, limit: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    scale = tl.minimum(tl.div_rn(tl.cast(limit, tl.float32), amax), _FLOAT_MAX)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(amax > 0, scale, 1.0)


@triton.jit
def _scale_by(rule: Rule, amax: tl.tensor) -> tl.tensor:
    return scale_for(tl.maximum(amax, rule.epsilon), rule.limit, rule.power_of_two)


@triton.jit
def _inverse(scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.cast(1.0, tl.float32), scale)


@triton.jit
def _infinity_to_nan(tile: tl.tensor) -> tl.tensor:
    """A cast saturates infinity but keeps NaN, and a maximum drops NaN. So this one FMA serves both."""
    return tl.fma(tile, 0.0, tile)


@triton.jit
def open_sink(sink: Sink) -> tl.tensor:
    """Return the tensor's scale, and leave a copy with the result."""
    scale = tl.cast(1.0, tl.float32)
    if sink.source is not None:
        scale = tl.load(sink.source)
        if sink.scaling == "found":
            scale = _scale_by(sink.rule, scale)
        if tl.program_id(0) == 0:
            tl.store(sink.row_scales, _inverse(scale))
            tl.store(sink.row_scales + 1, scale)
    return scale


@triton.jit
def emit(sink: Sink, at: Window, tile: tl.tensor, scale: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """Write an FP32 tile, which must be zero outside its window. Returns `peaks`, an amax for each row, updated."""
    if sink.sums is not None:
        columns = at.column + tl.arange(0, tile.shape[1])
        part = (at.row // tile.shape[0]).to(tl.int64)
        tl.store(sink.sums + part * at.stride + columns, tl.sum(tile, 0), columns < at.column_end)
    finite = _infinity_to_nan(tile)
    if sink.amax is not None:
        peaks = tl.maximum(peaks, tl.max(tl.abs(finite), 1))
    if sink.scaling == "none":
        if sink.rows is not None:
            put(sink.rows, at, tile)
    else:
        if sink.scaling == "squares":
            scale = _scale_by(sink.rule, tl.max(tl.abs(finite)))
        if sink.rows is not None:
            _put_scaled(sink, sink.rows, sink.row_scales, at, finite, scale)
        if sink.columns is not None:
            _put_scaled(sink, sink.columns, sink.column_scales, transposed(at), tl.trans(finite), scale)
    return peaks


@triton.jit
def close_sink(sink: Sink, peaks: tl.tensor) -> None:
    if sink.amax is not None:
        # Floats that are not negative are ordered as their bits are.
        bits = tl.max(peaks).to(tl.int32, bitcast=True)
        tl.atomic_max(sink.amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _put_scaled(sink: Sink, data: tl.tensor, scales: tl.tensor, at: Window, tile: tl.tensor, scale: tl.tensor) -> None:
    if sink.scaling == "strips":
        groups = tl.reshape(tile, (tile.shape[0], tile.shape[1] // _BLOCK, _BLOCK))
        _put_groups(data, scales, at, groups, _scale_by(sink.rule, tl.max(tl.abs(groups), 2)))
    else:
        put(data, at, tile * scale)
        if sink.scaling == "squares":
            tl.store(scales + at.row // _BLOCK * tl.cdiv(at.stride, _BLOCK) + at.column // _BLOCK, _inverse(scale))


@triton.jit
def _group_scales(scales: tl.tensor, at: Window, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the scales of a tile `[rows, groups, size]`, and their mask."""
    rows = at.row + tl.arange(0, groups.shape[0])[:, None]
    starts = at.column + tl.arange(0, groups.shape[1])[None, :] * groups.shape[2]
    index = tl.cdiv(starts, groups.shape[2]).to(tl.int64)
    return scales + index * at.pitch + rows, (rows < at.row_end) & (starts < at.column_end)


@triton.jit
def _put_groups(data: tl.tensor, scales: tl.tensor, at: Window, groups: tl.tensor, scale: tl.tensor) -> None:
    put(data, at, tl.reshape(groups * scale[:, :, None], (groups.shape[0], groups.shape[1] * groups.shape[2])))
    pointers, inside = _group_scales(scales, at, groups)
    tl.store(pointers, _inverse(scale), inside)


@triton.jit
def put_stash(stash: _records.Stash, at: Window, tile: tl.tensor) -> None:
    if stash.scales is None:
        put(stash.data, at, tile)
    else:
        groups = tl.reshape(_infinity_to_nan(tile), (tile.shape[0], tile.shape[1] // _STASH_GROUP, _STASH_GROUP))
        _put_groups(stash.data, stash.scales, at, groups, scale_for(tl.max(tl.abs(groups), 2), _E4M3_MAX, False))


@triton.jit
def get_stash(stash: _records.Stash, at: Window, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    tile = get(stash.data, at, ROWS, COLUMNS)
    if stash.scales is not None:
        groups = tl.reshape(tile, (ROWS, COLUMNS // _STASH_GROUP, _STASH_GROUP))
        pointers, inside = _group_scales(stash.scales, at, groups)
        tile = tl.reshape(groups * tl.load(pointers, inside, other=0.0)[:, :, None], (ROWS, COLUMNS))
    return tile
