"""When the GEMM for few rows applies, and with which tiles."""

from typing import NamedTuple

import torch

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.few_rows import few_rows_kernel
from ottava._kernels.launch import Const, Count, Options, can_start_early
from ottava._kernels.sink import Sink
from ottava._ops.fused.weights import reads_fp8
from ottava._records import FEW_ROWS, Chip, Matrix, ceil_div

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
    (tokens, depth), halves, device = a.data.shape, 1 + (steps.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, halves, b.data.itemsize, _device.chip(device))
    options = Options(tile.parts if tile.parts > 1 else 4, tile.stages)
    sizes = Count(tokens), width, depth, *map(Const, tile[:4])
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    few_rows_kernel(device, programs, options, a.data, b.data, b.scales, steps, sink, *sizes, can_start_early(device))


def _tile(tokens: int, width: int, halves: int, itemsize: int, chip: Chip) -> _Tile:
    """Memory is kept busy by long loads if programs are few. If they are many, short ones let all run at once.

    Widening FP8 takes so many instructions that it needs more warps, with less of the input for each to read.
    """
    crowd = ceil_div(ceil_div(width, _COLUMNS), chip.processors)
    if itemsize == 2 or tokens > _ROWS:
        rows, length = (2 * _ROWS, 256) if tokens > _ROWS else (_ROWS, 512 if crowd <= 2 else 256)
        return _Tile(rows, _COLUMNS, length // (itemsize * halves))
    if tokens <= 8:
        return _Tile(8, 16, 512, parts=4) if crowd <= 2 else _Tile(8, 16, 256, parts=2, stages=3)
    parts = 8 if crowd == 1 and chip.capability == 90 else 4 if crowd <= 3 else 2  # Eight take 128 KiB.
    return _Tile(_ROWS, _COLUMNS, 128 * parts // halves, parts, stages=3)
