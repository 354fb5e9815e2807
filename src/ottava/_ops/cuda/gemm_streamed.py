"""Decides when the GEMM for a few tokens streams its weight, and launches it."""

import functools
from typing import NamedTuple

from torch import Tensor

from ottava._core.operands import Operand
from ottava._core.sizes import ALIGNMENT, PART, STRIP, ceil_div
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._ops.cuda.gemm_sm90 import swizzled
from ottava._runtime import hardware, launch
from ottava._runtime.driver import RESERVED_SHARED_BYTES
from ottava._runtime.launch import Const, Count, Options, Tiles, pdl_mode

_MOST_ROWS = 16
_RING_BYTES = 225 * 1024  # On each SM. That leaves room for a norm's program.
_PREFETCHED = 2048
_BYTES_IN_FLIGHT = 6 * 2**20  # Enough to keep memory busy.


class _Tile(NamedTuple):
    options: Options
    rows: int
    strips: int
    input_slots: int
    weight_slots: int
    in_flight: int


def serves(a: Operand, b: Operand, epilogue: Epilogue, out: QuantOutput) -> bool:
    """Returns whether a GEMM that `gemm_small_m` serves should take the streaming kernel."""
    (tokens, depth), chip = a.data.shape, hardware.chip(a.data.get_device())
    if not launch.GLUON or chip.capability != 90 or not b.is_stored or tokens > _MOST_ROWS or depth % PART:
        return False
    is_plain = out.scaling == "none" and out.sums is None and epilogue.preact.scales is None
    is_aligned = not (a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT
    return is_plain and is_aligned and _gains(len(b.data), depth, epilogue.residual is not None, chip.num_sms)


def _gains(height: int, depth: int, closes_a_block: bool, num_sms: int) -> bool:
    """Returns whether streaming is faster for a weight of this size.

    A small weight does not repay the rings' start, unless that is hidden behind another kernel of its block. A tile of
    one strip would read more of the input than of the weight, and one of many needs too many registers.
    """
    is_large = height * depth > num_sms * _RING_BYTES // (2 if closes_a_block else 1)
    return is_large and num_sms < ceil_div(height, STRIP) <= 16 * num_sms


def run_gemm(a: Operand, b: Operand, epilogue: Epilogue, out: QuantOutput) -> None:
    from ottava._kernels.gemm.streamed import gemm_streamed_kernel

    (tokens, depth), halves, device = a.data.shape, 1 + (epilogue.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, depth, halves, hardware.chip(device).num_sms)
    parts, programs = tile.options.num_warps, ceil_div(width, tile.strips * STRIP)
    operands = _in_parts(a.data, parts, tile.rows), _in_parts(b.data, parts, STRIP), b.data, b.scales
    sizes = Count(tokens), width, depth, Count(min(depth, _PREFETCHED)), Count(tile.in_flight)
    constants = *map(Const, (tile.strips, tile.input_slots, tile.weight_slots)), pdl_mode(device, "trigger_after_wait")
    gemm_streamed_kernel(device, programs, tile.options, *operands, epilogue, out, *sizes, *constants)


def _in_parts(x: Tensor, parts: int, rows: int) -> Tiles:
    return Tiles(x.view(len(x), -1, PART).transpose(0, 1), (parts, rows, PART), swizzled(x.itemsize, 3))


@functools.cache
def _tile(tokens: int, width: int, depth: int, halves: int, num_sms: int) -> _Tile:
    """Returns the tile for this shape.

    An SM holds one program, or if its share is wide, two of half the size, which end at different times.
    """
    rows, across = 8 if tokens <= 8 else _MOST_ROWS, ceil_div(width, STRIP)
    programs_per_sm = 1 if halves * across <= 4 * num_sms else 2
    # A narrow tile uses up a step of the input sooner. The registers too leave room for a norm's program.
    parts, input_slots, registers = (8, 2, 128) if programs_per_sm == 1 else (4, 1, 96)
    strips, box = ceil_div(across, programs_per_sm * num_sms), parts * STRIP * PART
    weight_slots = (
        _RING_BYTES // programs_per_sm - RESERVED_SHARED_BYTES - input_slots * parts * rows * PART * 2
    ) // box
    # Much of a short weight is read out of turn, and so should give way to the kernels whose turn it is.
    is_short = halves * width * depth <= 2 * num_sms * _RING_BYTES
    in_flight = round(_BYTES_IN_FLIGHT / (ceil_div(across, strips) * box)) - is_short
    options = Options(parts, gluon=True, registers=registers)
    return _Tile(options, rows, strips, input_slots, weight_slots, min(max(2, in_flight), weight_slots))
