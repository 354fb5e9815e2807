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
from ottava._ops.fused.weights import reads_fp8
from ottava._records import ALIGNMENT, FEW_ROWS, Matrix, ceil_div

_MOST_TILE_ROWS = 32
_SHARED_BYTES = 99 * 1024  # Of the smallest chips.
_PREFETCHED_BYTES = 10 * 2**20  # A few microseconds of reading. More would hold up the loads that are due.


class _Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    parts: int
    stages: int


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
    """It gains by its epilogue and its early start. But it cannot split a deep sum as cuBLAS can, and with more rows
    than a tile has it reads the weight twice, which pays only if a large GEMM's tiles would leave most processors idle.
    """
    width, depth = b.shape
    if len(a) > _MOST_TILE_ROWS and width > 32 * _device.chip(a.get_device()).processors:
        return False
    return a.is_contiguous() and b.is_contiguous() and (has_steps or (width >= depth and depth % ALIGNMENT == 0))


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    (tokens, depth), halves, device = a.data.shape, 1 + (steps.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, halves, b.data.itemsize, _device.chip(device).processors)
    ahead = min(depth // 4, _PREFETCHED_BYTES // (len(b.data) * b.data.itemsize))
    sizes = Count(tokens), width, depth, Count(ahead), *map(Const, tile[:4]), early_start(device, "long")
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    few_rows_kernel(device, programs, Options(tile.parts, tile.stages), a.data, b.data, b.scales, steps, sink, *sizes)


@functools.cache
def _tile(tokens: int, width: int, halves: int, itemsize: int, processors: int) -> _Tile:
    """Each program reads all of its rows of the input, so with more rows it takes more columns, if enough are left."""
    rows = 8 if tokens <= 8 else 16 if tokens <= 16 else _MOST_TILE_ROWS
    is_slim = rows == 8 and (halves == 2 or width < 48 * processors)
    columns = 16 if is_slim or width < 24 * processors else 32
    crowd = ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), processors)
    if (rows, itemsize, crowd) == (16, 1, 4):  # With long steps a processor holds three, and one would run alone.
        return _Tile(rows, columns, 256, parts=2, stages=3)
    depth_that_fits = _SHARED_BYTES // (2 * rows + halves * columns * itemsize)  # One stage is in registers.
    step = 512 if depth_that_fits >= 2 * 512 else 256
    loads_further = (is_slim or crowd == 1) and halves == 1 and depth_that_fits >= 3 * step
    return _Tile(rows, columns, step, parts=4, stages=3 + loads_further)
