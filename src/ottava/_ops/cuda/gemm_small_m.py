"""Decides when the GEMM for a few tokens applies, and launches it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.operands import Operand
from ottava._core.sizes import ALIGNMENT, SMALL_M, ceil_div
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.gemm.small_m import gemm_small_m_kernel
from ottava._ops.cuda import gemm_streamed
from ottava._ops.cuda.weights import reads_fp8
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._runtime.launch import Const, Count, Options, pdl_mode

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


def serves(a: Operand, b: Operand, dtype: torch.dtype, has_epilogue: bool) -> bool:
    """Returns whether this GEMM should take the kernel for a few tokens."""
    if a.scales is not None or len(a.data) > SMALL_M:
        return False
    if b.scales is None:
        return dtype.itemsize == 2 and _gains_in_16_bits(a.data, b.data, has_epilogue)
    if b.block or dtype.itemsize != 2:
        warn_once("Decoding with FP8 weights is fast only with 16-bit inputs and one scale for each weight.")
        return False
    return reads_fp8(b.data)


def _gains_in_16_bits(a: Tensor, b: Tensor, has_epilogue: bool) -> bool:
    """Returns whether the kernel beats cuBLAS on a 16-bit weight.

    It saves the epilogue's launch, and from Hopper on it has PDL, but it has no split-K.
    """
    (width, depth), chip = b.shape, hardware.chip(a.get_device())
    if not (a.is_contiguous() and b.is_contiguous()):
        return False
    if chip.capability < 90 or depth % ALIGNMENT:
        return has_epilogue and len(a) <= _PLAIN_TILE.rows
    if len(a) > _MOST_TILE_ROWS and width > _WIDE * chip.num_sms:
        return False  # It would read the weight twice, and a large GEMM has tiles enough.
    return has_epilogue or width >= depth


def run_gemm(a: Operand, b: Operand, epilogue: Epilogue, out: QuantOutput) -> None:
    if gemm_streamed.serves(a, b, epilogue, out):
        return gemm_streamed.run_gemm(a, b, epilogue, out)
    (tokens, depth), halves, device = a.data.shape, 1 + (epilogue.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, halves, b.data.itemsize, hardware.chip(device))
    ahead = min(depth // 4, _PREFETCHED_BYTES // (len(b.data) * b.data.itemsize))
    sizes = Count(tokens), width, depth, Count(ahead), *map(Const, tile[:4]), pdl_mode(device, "trigger_after_wait")
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    gemm_small_m_kernel(
        device, programs, Options(tile.parts, tile.stages), a.data, b.data, b.scales, epilogue, out, *sizes
    )


@functools.cache
def _tile(tokens: int, width: int, halves: int, itemsize: int, chip: Chip) -> _Tile:
    """Returns the tile for this shape.

    Each program reads all its rows of the input, so a wide tile reads less, but a narrow one gives more programs.
    """
    if itemsize == 2 and chip.capability < 90:
        return _PLAIN_TILE
    rows, share = 8 if tokens <= 8 else 16 if tokens <= 16 else _MOST_TILE_ROWS, width / chip.num_sms
    # With 8 rows the input is little, and a gate's two halves share it. With more, only idle SMs are a reason.
    is_narrow = (halves == 2 or share < 1.5 * _WIDE) if rows == 8 else share < 0.75 * _WIDE
    columns = _NARROW if is_narrow else _WIDE
    programs_per_sm = ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), chip.num_sms)
    if (rows, itemsize, programs_per_sm) == (16, 1, 4):  # With long steps an SM holds three, and one would run alone.
        return _Tile(rows, columns, 256, parts=2, stages=3)

    def fits(step: int, stages: int) -> bool:
        return (stages - 1) * step * (2 * rows + halves * columns * itemsize) <= _SHARED_BYTES

    step = 512 if fits(512, 3) else 256
    needs_more_loads = halves == 1 and ((rows, columns) == (8, _NARROW) or (itemsize, programs_per_sm) == (1, 1))
    return _Tile(rows, columns, step, parts=4, stages=4 if needs_more_loads and fits(step, 4) else 3)
