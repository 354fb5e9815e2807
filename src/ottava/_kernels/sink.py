"""Where every kernel's result goes: scaled, cast, transposed, summed and measured while the tile is in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava import _records
from ottava._kernels.window import Window, by_row, get, put, put_vector, row_amaxes, transposed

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
    """The outputs of a kernel. Each may be None.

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
    source: Any = None
    rule: Any = None
    row_scales: Any = None  # Under `given` and `found`, it serves the columns too.
    column_scales: Any = None
    scaling: str = "none"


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
def scale_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row of an FP32 tile times a scale of its own for E4M3, and the inverses of those."""
    tile = _infinity_to_nan(tile)
    scale = scale_for(tl.max(tl.abs(tile), 1), _E4M3_MAX, False)
    return tile * scale[:, None], _inverse(scale)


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
def no_peaks(at: Window) -> tl.tensor:
    """Each row's amax so far. It stays in registers until `close_sink`."""
    return (at.rows * 0).to(tl.float32)


@triton.jit
def emit(sink: Sink, at: Window, tile: tl.tensor, scale: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """Write an FP32 tile, which must be zero outside its window. Returns `peaks`, updated."""
    if sink.sums is not None:
        if at.row < at.row_end:
            put_vector(sink.sums + (at.row // at.rows.shape[0]).to(tl.int64) * at.stride, at, tl.sum(tile, 0))
    finite = _infinity_to_nan(tile)
    if sink.amax is not None:
        peaks = tl.maximum(peaks, tl.max(tl.abs(finite), 1))
    if sink.scaling == "none":
        if sink.rows is not None:
            put(sink.rows, at, tile)
    else:
        if sink.scaling == "squares":
            scale = _scale_by(sink.rule, tl.max(tl.max(tl.abs(finite), 1), 0))
        if sink.scaling != "strips":
            finite *= scale
        if sink.rows is not None:
            _put_scaled(sink, sink.rows, sink.row_scales, at, finite, scale)
        if sink.columns is not None:
            at, finite = transposed(at, finite)
            _put_scaled(sink, sink.columns, sink.column_scales, at, finite, scale)
    return peaks


@triton.jit
def close_sink(sink: Sink, peaks: tl.tensor) -> None:
    if sink.amax is not None:
        # Floats that are not negative are ordered as their bits are.
        bits = tl.max(peaks, 0).to(tl.int32, bitcast=True)
        tl.atomic_max(sink.amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _put_scaled(sink: Sink, data: tl.tensor, scales: tl.tensor, at: Window, tile: tl.tensor, scale: tl.tensor) -> None:
    if sink.scaling == "strips" and tile.shape[1] == _BLOCK:
        spread, amaxes = row_amaxes(at, tile)
        scale = _scale_by(sink.rule, amaxes)
        put(data, at, tile * by_row(at, scale))
        _put_group_scales(scales, spread, scale[:, None])
    elif sink.scaling == "strips":
        _put_groups(data, scales, at, tile, _scale_by(sink.rule, _group_amaxes(tile, _BLOCK)))
    else:
        put(data, at, tile)
        if sink.scaling == "squares":
            tl.store(scales + at.row // _BLOCK * tl.cdiv(at.stride, _BLOCK) + at.column // _BLOCK, _inverse(scale))


@triton.jit
def _group_amaxes(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The amax of each run of `SIZE` elements in a row, as `[rows, groups]`."""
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
def _group_scales(scales: tl.tensor, at: Window, starts: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the scales of the groups that begin at these columns, and their mask."""
    rows, index = at.rows[:, None], tl.cast(tl.cdiv(starts, SIZE), tl.int64)
    return scales + index * at.pitch + rows, (rows < at.row_end) & (starts < at.column_end)


@triton.jit
def _put_group_scales(scales: tl.tensor, at: Window, scale: tl.tensor) -> None:
    SIZE: tl.constexpr = at.columns.shape[0] // scale.shape[1]
    starts = at.column
    if scale.shape[1] > 1:
        starts += tl.arange(0, scale.shape[1])[None, :] * SIZE
    pointers, mask = _group_scales(scales, at, starts, SIZE)
    tl.store(pointers, _inverse(scale), mask)


@triton.jit
def _put_groups(data: tl.tensor, scales: tl.tensor, at: Window, tile: tl.tensor, scale: tl.tensor) -> None:
    put(data, at, _times_groups(tile, scale))
    _put_group_scales(scales, at, scale)


@triton.jit
def put_stash(stash: _records.Stash, at: Window, tile: tl.tensor) -> None:
    if stash.scales is None:
        put(stash.data, at, tile)
    else:
        tile = _infinity_to_nan(tile)
        _put_groups(stash.data, stash.scales, at, tile, scale_for(_group_amaxes(tile, _STASH_GROUP), _E4M3_MAX, False))


@triton.jit
def get_stash(stash: _records.Stash, at: Window) -> tuple[tl.tensor, ...]:
    """Only start the loads. `expand` makes an FP32 tile of them."""
    if stash.scales is None:
        return (get(stash.data, at),)
    else:
        for start in tl.static_range(0, at.columns.shape[0], _STASH_GROUP):
            pointers, mask = _group_scales(stash.scales, at, at.column + start, _STASH_GROUP)
            if start == 0:
                scales = tl.load(pointers, mask, other=0.0)
            else:
                scales = tl.where(
                    (at.columns >= at.column + start)[None, :], tl.load(pointers, mask, other=0.0), scales
                )
        return get(stash.data, at), scales


@triton.jit
def expand(stored: tl.tuple) -> tl.tensor:
    tile = stored[0].to(tl.float32)
    if len(stored) == 2:
        tile *= stored[1]
    return tile
