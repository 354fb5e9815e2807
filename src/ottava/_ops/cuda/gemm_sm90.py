"""Decides when our own Hopper GEMM kernels apply, and launches one of the two."""

import functools
from typing import NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout

from ottava._core.operands import PREACT_GROUP, Accumulate, Operand
from ottava._core.sizes import ALIGNMENT, ceil_div
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.gemm.persistent import gemm_persistent_kernel
from ottava._runtime import hardware, launch
from ottava._runtime.launch import Const, Count, Options, Tiles

# A tensor core sums FP8 products in about 14 bits, so its error grows with the depth of the sum.
FAST_DEPTH = 4096
SUM_ROWS = 64  # The rows that the epilogue warpgroup takes at a time.
_STAGE_BYTES = 128  # Each stage holds this much of each row: one swizzled line of shared memory.
_ROWS = 128


class Tiling(NamedTuple):
    columns: Const
    stages: Const
    cost: float  # The time of one tile, where a wide one takes 1.


WIDE, NARROW = Tiling(Const(256), Const(3), 1.0), Tiling(Const(128), Const(5), 0.6)


def promotes(a: Operand, accumulate: Accumulate) -> bool:
    """Returns whether a GEMM of `a` must promote its partial sums to FP32, which only cuBLAS does."""
    return accumulate == "promoted" or (accumulate == "bounded" and a.data.shape[1] > FAST_DEPTH)


def serves(a: Operand, b: Operand, dtype: torch.dtype, accumulate: Accumulate) -> bool:
    """Returns whether our kernels can run this GEMM."""
    if hardware.chip(a.data.get_device()).capability != 90 or dtype == torch.float32 or a.block:
        return False
    if a.scales is not None:
        return not promotes(a, accumulate)
    width, depth = b.data.shape
    return a.data.is_contiguous() and not (width | depth | a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT


def serves_activation(a: Operand, b: Operand, dtype: torch.dtype, accumulate: Accumulate) -> bool:
    """Returns whether our kernel should run this GEMM with an activation.

    So long an epilogue pays only if it is overlapped. Otherwise cuBLAS and a second pass are faster.
    """
    return launch.GLUON and serves(a, b, dtype, accumulate)


def waves(tokens: int, width: int, tiling: Tiling, num_sms: int) -> int:
    return ceil_div(ceil_div(tokens, _ROWS) * ceil_div(width, tiling.columns), num_sms)


@functools.lru_cache(maxsize=1024)
def choose_tiling(tokens: int, width: int, num_sms: int) -> Tiling:
    """Returns the faster tiling.

    Wide tiles do more work for each byte loaded, and narrow ones waste less of the last wave.
    """
    return min(WIDE, NARROW, key=lambda tiling: waves(tokens, width, tiling, num_sms) * tiling.cost)


def fills_the_chip(a: Operand, b: Operand) -> bool:
    """Returns whether a GEMM has tiles enough for our kernel.

    With few, cuBLAS wins by its smaller tiles and split-K.
    """
    tokens, width, num_sms = a.data.shape[0], b.data.shape[0], hardware.chip(a.data.get_device()).num_sms
    return 2 * ceil_div(tokens, _ROWS) * ceil_div(width, NARROW.columns) >= num_sms


def run_gemm(a: Operand, b: Operand, epilogue: Epilogue, out: QuantOutput) -> None:
    (tokens, depth), width, device = a.data.shape, b.data.shape[0], a.data.get_device()
    num_sms = hardware.chip(device).num_sms
    columns, stages, _ = choose_tiling(tokens, width, num_sms)
    itemsize, k_major = a.data.itemsize, b.data.stride(1) == 1
    step = _STAGE_BYTES // itemsize
    box: tuple[int, ...]
    if epilogue.kind == "gate":
        width //= 2
        right, box, across = b.data.view(2, width, depth), (2, columns // 2, step), ceil_div(width, columns // 2)
    else:
        right, box = (b.data, (+columns, step)) if k_major else (b.data.t(), (step, +columns))
        across = ceil_div(width, columns)
    programs = min(num_sms, ceil_div(tokens, _ROWS) * across)
    scales = (None, a.scales) if a.per_row else (a.scales, None)
    shared = *scales, b.scales, epilogue, out, Count(tokens), width, depth, k_major, columns

    if launch.GLUON:
        from ottava._kernels.gemm.sm90 import SLICE, gemm_sm90_kernel

        left = Tiles(a.data, (SLICE, step), swizzled(itemsize, 2))
        operands = left, Tiles(right, box, swizzled(itemsize, len(box)))
        gemm_sm90_kernel(device, programs, Options(gluon=True), *operands, *shared, stages)
    else:
        operands = Tiles(a.data, (_ROWS, step)), Tiles(right, box)
        gemm_persistent_kernel(device, programs, Options(8, +stages), *operands, *shared, Const(PREACT_GROUP))


@functools.cache
def swizzled(itemsize: int, rank: int) -> str:
    """Returns the `repr` of the shared-memory layout of a TMA box."""
    return repr(NVMMASharedLayout(_STAGE_BYTES, 8 * itemsize, rank))
