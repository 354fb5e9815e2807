"""When our own GEMM kernels apply, which of the two runs, and with which tiles."""

import functools
from typing import NamedTuple

import torch
import triton
from triton.experimental.gluon.language import NVMMASharedLayout

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.gemm import gemm_kernel
from ottava._kernels.launch import Const, Count, Options, Tiles
from ottava._kernels.sink import Sink
from ottava._records import ALIGNMENT, STASH_GROUP, Accumulate, Matrix, ceil_div

# Gluon is experimental and changes with each Triton release, so it is used only with those that it has run under.
OVERLAPPED = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "8"])

# A tensor core sums FP8 products in about 14 bits, so its error grows with the depth of the sum. Up to FAST_DEPTH it
# stays under 0.4% on data with a mean. A deeper sum that must be bounded is made in chunks, or promoted by cuBLAS.
FAST_DEPTH = 4608
_STAGE_BYTES = 128  # Each stage holds this much of each row: one swizzled line of shared memory.
_CHUNK = Const(4096 // _STAGE_BYTES)
_ROWS = 128
MODE = Const(int(__import__("os").environ.get("MODE", 1)))


class Tiling(NamedTuple):
    columns: Const
    stages: Const
    cost: float  # The time of one tile, where a wide one takes 1.


WIDE, NARROW = Tiling(Const(256), Const(3), 1.0), Tiling(Const(128), Const(5), 0.6)


def sum_rows() -> int:
    """The tokens in each row of partial sums."""
    return 64 if OVERLAPPED else _ROWS


def is_deep(a: Matrix, accumulate: Accumulate) -> bool:
    """Whether the tensor cores may not make the whole sum by themselves."""
    return accumulate == "promoted" or (accumulate == "bounded" and a.data.shape[1] > FAST_DEPTH)


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate) -> bool:
    if _device.chip(a.data.get_device()).capability != 90 or dtype == torch.float32 or a.block:
        return False
    if a.scales is not None:
        return not is_deep(a, accumulate) or (accumulate == "bounded" and OVERLAPPED and dtype == torch.bfloat16)
    width, depth = b.data.shape
    return a.data.is_contiguous() and not (width | depth | a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT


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


def run_gemm(a: Matrix, b: Matrix, accumulate: Accumulate, steps: Epilogue, sink: Sink) -> None:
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

    if OVERLAPPED:
        from ottava._kernels.overlapped_gemm import SLICE, overlapped_gemm_kernel

        operands = (
            Tiles(a.data, (SLICE, step), _swizzled(itemsize, 2)),
            Tiles(right, box, _swizzled(itemsize, len(box))),
        )
        chunk = _CHUNK if a.scales is not None and is_deep(a, accumulate) else None
        overlapped_gemm_kernel(device, programs, Options(gluon=True), *operands, *shared, stages, chunk, MODE)
    else:
        operands = Tiles(a.data, (_ROWS, step)), Tiles(right, box)
        gemm_kernel(device, programs, Options(8, +stages), *operands, *shared, Const(STASH_GROUP))


@functools.cache
def _swizzled(itemsize: int, rank: int) -> str:
    return repr(NVMMASharedLayout(_STAGE_BYTES, 8 * itemsize, rank))
