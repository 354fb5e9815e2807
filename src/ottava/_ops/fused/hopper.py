"""When our own GEMM kernels apply, which of the two runs, and with which tiles."""

import functools
from typing import NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout

from ottava import _device
from ottava._kernels import launch
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.gemm import gemm_kernel
from ottava._kernels.launch import Const, Count, Options, Tiles
from ottava._kernels.sink import Sink
from ottava._records import ALIGNMENT, STASH_GROUP, Accumulate, Matrix, ceil_div

# A tensor core sums FP8 products in about 14 bits, so its error grows with the depth of the sum.
FAST_DEPTH = 4096
SUM_ROWS = 64  # The finisher's slice.
_STAGE_BYTES = 128  # Each stage holds this much of each row: one swizzled line of shared memory.
_ROWS = 128


class Tiling(NamedTuple):
    columns: Const
    stages: Const
    cost: float  # The time of one tile, where a wide one takes 1.


WIDE, NARROW = Tiling(Const(256), Const(3), 1.0), Tiling(Const(128), Const(5), 0.6)


def promotes(a: Matrix, accumulate: Accumulate) -> bool:
    return accumulate == "promoted" or (accumulate == "bounded" and a.data.shape[1] > FAST_DEPTH)


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate) -> bool:
    if _device.chip(a.data.get_device()).capability != 90 or dtype == torch.float32 or a.block:
        return False
    if a.scales is not None:
        return not promotes(a, accumulate)
    width, depth = b.data.shape
    return a.data.is_contiguous() and not (width | depth | a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT


def serves_activation(a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate) -> bool:
    """So long an epilogue pays only if it is overlapped. Otherwise cuBLAS and a second pass are faster."""
    return launch.GLUON and serves(a, b, dtype, accumulate)


def waves(tokens: int, width: int, tiling: Tiling, processors: int) -> int:
    return ceil_div(ceil_div(tokens, _ROWS) * ceil_div(width, tiling.columns), processors)


@functools.lru_cache(maxsize=1024)
def choose_tiling(tokens: int, width: int, processors: int) -> Tiling:
    """Wide tiles do more work for each byte loaded. Narrow ones waste less of the last wave."""
    return min(WIDE, NARROW, key=lambda tiling: waves(tokens, width, tiling, processors) * tiling.cost)


def fills_the_chip(a: Matrix, b: Matrix) -> bool:
    """With few tiles cuBLAS wins, because it has smaller ones and can split the sum."""
    tokens, width, processors = a.data.shape[0], b.data.shape[0], _device.chip(a.data.get_device()).processors
    return 2 * ceil_div(tokens, _ROWS) * ceil_div(width, NARROW.columns) >= processors


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    (tokens, depth), width, device = a.data.shape, b.data.shape[0], a.data.get_device()
    processors = _device.chip(device).processors
    columns, stages, _ = choose_tiling(tokens, width, processors)
    itemsize, depth_major = a.data.itemsize, b.data.stride(1) == 1
    step = _STAGE_BYTES // itemsize
    box: tuple[int, ...]
    if steps.kind == "gate":
        width //= 2
        right, box, across = b.data.view(2, width, depth), (2, columns // 2, step), ceil_div(width, columns // 2)
    else:
        right, box = (b.data, (+columns, step)) if depth_major else (b.data.t(), (step, +columns))
        across = ceil_div(width, columns)
    programs = min(processors, ceil_div(tokens, _ROWS) * across)
    shared = a.scales, b.scales, steps, sink, Count(tokens), width, depth, depth_major, columns

    if launch.GLUON:
        from ottava._kernels.overlapped_gemm import SLICE, overlapped_gemm_kernel

        left = Tiles(a.data, (SLICE, step), swizzled(itemsize, 2))
        operands = left, Tiles(right, box, swizzled(itemsize, len(box)))
        overlapped_gemm_kernel(device, programs, Options(gluon=True), *operands, *shared, stages)
    else:
        operands = Tiles(a.data, (_ROWS, step)), Tiles(right, box)
        gemm_kernel(device, programs, Options(8, +stages), *operands, *shared, Const(STASH_GROUP))


@functools.cache
def swizzled(itemsize: int, rank: int) -> str:
    return repr(NVMMASharedLayout(_STAGE_BYTES, 8 * itemsize, rank))
