"""When the GEMM for few rows applies, and with which tiles."""

from typing import NamedTuple

import torch

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.few_rows import few_rows_kernel
from ottava._kernels.launch import Const, Count, Options
from ottava._kernels.sink import Sink
from ottava._ops.fused.weights import reads_fp8
from ottava._records import FEW_ROWS, Matrix, ceil_div

_ROWS, _COLUMNS = 16, 32


class _Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    parts: int = 1
    stages: int = 4


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, has_steps: bool) -> bool:
    """With a 16-bit weight it is level with cuBLAS, so it runs only to spare the epilogue a launch."""
    tokens = a.data.shape[0]
    if a.scales is not None or tokens > FEW_ROWS:
        return False
    if b.scales is None:
        return has_steps and tokens <= _ROWS and dtype.itemsize == 2 and b.data.is_contiguous()
    if b.block or dtype.itemsize != 2:
        _device.warn_once("Decoding with FP8 weights is fast only with 16-bit inputs and one scale for each weight.")
        return False
    return reads_fp8(b.data)


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    (tokens, depth), width, device = a.data.shape, len(b.data) // (1 + (steps.kind == "gate")), a.data.get_device()
    tile = _tile(tokens, width, b.data.itemsize, _device.chip(device).processors)
    options = Options(tile.parts if tile.parts > 1 else 4, tile.stages)
    sizes = Count(tokens), width, depth, *map(Const, tile[:4])
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    few_rows_kernel(device, programs, options, a.data, b.data, b.scales, steps, sink, *sizes)


def _tile(tokens: int, width: int, itemsize: int, processors: int) -> _Tile:
    """Memory is kept busy by long loads if programs are few. If they are many, short ones let all run at once.

    Widening FP8 takes so many instructions that it needs more warps, with less of the input for each to read.
    """
    if tokens > _ROWS:
        return _Tile(2 * _ROWS, _COLUMNS, 256 // itemsize)
    is_narrow, rows = ceil_div(width, _COLUMNS) <= 2 * processors, 8 if tokens <= 8 else _ROWS
    if itemsize == 1 and is_narrow:
        return _Tile(rows, 16, 512, parts=4)
    if itemsize == 1 and rows == 8:
        return _Tile(rows, 16, 256, parts=2, stages=3)
    return _Tile(_ROWS, _COLUMNS, (512 if is_narrow else 256) // itemsize)
