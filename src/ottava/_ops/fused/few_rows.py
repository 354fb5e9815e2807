"""When the GEMM for few rows applies, and with which tiles."""

import functools
from typing import NamedTuple

import torch

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.few_rows import few_rows_kernel
from ottava._kernels.launch import Const, Count, Options, early_start
from ottava._kernels.sink import Sink
from ottava._ops.fused.weights import reads_fp8
from ottava._records import ALIGNMENT, FEW_ROWS, Matrix, ceil_div

_SHARED_BYTES = 99 * 1024  # Of the smallest chips.
_PREFETCHED_BYTES = 10 * 2**20  # A few microseconds of reading. More would hold up the loads that are due.


class _Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    parts: int
    stages: int


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, has_steps: bool) -> bool:
    """With a 16-bit weight it gains on cuBLAS by its epilogue and its early start, but it cannot split a deep sum."""
    tokens, (width, depth) = a.data.shape[0], b.data.shape
    if a.scales is not None or tokens > FEW_ROWS:
        return False
    if b.scales is None:
        fits = dtype.itemsize == 2 and a.data.is_contiguous() and b.data.is_contiguous()
        return fits and (has_steps or (width >= depth and depth % ALIGNMENT == 0))
    if b.block or dtype.itemsize != 2:
        _device.warn_once("Decoding with FP8 weights is fast only with 16-bit inputs and one scale for each weight.")
        return False
    return reads_fp8(b.data)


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
    rows = 8 if tokens <= 8 else 16 if tokens <= 16 else 32
    columns = 16 if rows == 8 or width < 24 * processors else 32
    crowd = ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), processors)
    if (rows, itemsize, crowd) == (16, 1, 4):  # With long steps a processor holds three, and one would run alone.
        return _Tile(rows, columns, 256, parts=2, stages=3)
    depth_that_fits = _SHARED_BYTES // (2 * rows + halves * columns * itemsize)  # One stage is in registers.
    step = 512 if depth_that_fits >= 2 * 512 else 256
    has_room = depth_that_fits >= 3 * step and halves == 1
    return _Tile(rows, columns, step, parts=4, stages=4 if has_room and (rows == 8 or crowd == 1) else 3)
