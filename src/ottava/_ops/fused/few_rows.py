"""When the GEMM for few rows applies, and with which tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.few_rows import few_rows_kernel
from ottava._kernels.launch import Const, Count, Options, early_start
from ottava._kernels.sink import Sink
from ottava._ops.fused import streamed
from ottava._ops.fused.weights import reads_fp8
from ottava._records import ALIGNMENT, FEW_ROWS, Chip, Matrix, ceil_div

_MOST_TILE_ROWS = 32
_NARROW, _WIDE = 16, 32  # The columns of a tile.
_SHARED_BYTES = 99 * 1024  # Of the smallest chips.
_PREFETCHED_BYTES = 10 * 2**20  # A few microseconds of reading. More would hold up the loads that are due.


class _Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    parts: int
    stages: int


_PLAIN_TILE = _Tile(16, _WIDE, 256, parts=4, stages=3)  # The only one for a 16-bit weight before Hopper.


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, has_steps: bool) -> bool:
    if a.scales is not None or len(a.data) > FEW_ROWS:
        return False
    if b.scales is None:
        return dtype.itemsize == 2 and _gains_in_16_bits(a.data, b.data, has_steps)
    if b.block or dtype.itemsize != 2:
        _device.warn_once("Decoding with FP8 weights is fast only with 16-bit inputs and one scale for each weight.")
        return False
    return reads_fp8(b.data)


def _gains_in_16_bits(a: Tensor, b: Tensor, has_steps: bool) -> bool:
    """Over cuBLAS it gains the epilogue's launch, and from Hopper on an early start. It cannot split a deep sum."""
    (width, depth), chip = b.shape, _device.chip(a.get_device())
    if not (a.is_contiguous() and b.is_contiguous()):
        return False
    if chip.capability < 90 or depth % ALIGNMENT:
        return has_steps and len(a) <= _PLAIN_TILE.rows
    if len(a) > _MOST_TILE_ROWS and width > _WIDE * chip.processors:
        return False  # It would read the weight twice, and a large GEMM has tiles enough.
    return has_steps or width >= depth


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    if streamed.serves(a, b, steps, sink):
        return streamed.run_gemm(a, b, steps, sink)
    (tokens, depth), halves, device = a.data.shape, 1 + (steps.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, halves, b.data.itemsize, _device.chip(device))
    ahead = min(depth // 4, _PREFETCHED_BYTES // (len(b.data) * b.data.itemsize))
    sizes = Count(tokens), width, depth, Count(ahead), *map(Const, tile[:4]), early_start(device, "long")
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    few_rows_kernel(device, programs, Options(tile.parts, tile.stages), a.data, b.data, b.scales, steps, sink, *sizes)


@functools.cache
def _tile(tokens: int, width: int, halves: int, itemsize: int, chip: Chip) -> _Tile:
    """Each program reads all its rows of the input, so a wide tile reads less. A narrow one gives more programs."""
    if itemsize == 2 and chip.capability < 90:
        return _PLAIN_TILE
    rows, share = 8 if tokens <= 8 else 16 if tokens <= 16 else _MOST_TILE_ROWS, width / chip.processors
    # With 8 rows the input is little, and a gate's two halves share it. With more, only idle processors are a reason.
    is_narrow = (halves == 2 or share < 1.5 * _WIDE) if rows == 8 else share < 0.75 * _WIDE
    columns = _NARROW if is_narrow else _WIDE
    crowd = ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), chip.processors)
    if (rows, itemsize, crowd) == (16, 1, 4):  # With long steps a processor holds three, and one would run alone.
        return _Tile(rows, columns, 256, parts=2, stages=3)

    def fits(step: int, stages: int) -> bool:
        return (stages - 1) * step * (2 * rows + halves * columns * itemsize) <= _SHARED_BYTES

    step = 512 if fits(512, 3) else 256
    needs_more_loads = halves == 1 and ((rows, columns) == (8, _NARROW) or (itemsize, crowd) == (1, 1))
    return _Tile(rows, columns, step, parts=4, stages=4 if needs_more_loads and fits(step, 4) else 3)
