"""When the GEMM for few rows streams its weight, and with which tiles."""

import functools
from typing import NamedTuple

from torch import Tensor

from ottava import _device
from ottava._kernels import launch
from ottava._kernels.driver import RESERVED_SHARED_BYTES
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.launch import Const, Count, Options, Tiles, early_start
from ottava._kernels.sink import Sink
from ottava._ops.fused.hopper import swizzled
from ottava._records import ALIGNMENT, PART, STRIP, Matrix, ceil_div

_MOST_ROWS = 16
_RING_BYTES = 225 * 1024  # On each processor. That leaves room for a norm's program.
_PREFETCHED = 2048
_BYTES_IN_FLIGHT = 6 * 2**20  # Enough to keep memory busy.


class _Tile(NamedTuple):
    options: Options
    rows: int
    strips: int
    input_slots: int
    weight_slots: int
    in_flight: int


def serves(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> bool:
    """Of the GEMMs for few rows."""
    (tokens, depth), chip = a.data.shape, _device.chip(a.data.get_device())
    if not launch.GLUON or chip.capability != 90 or not b.is_stored or tokens > _MOST_ROWS or depth % PART:
        return False
    is_plain = sink.scaling == "none" and sink.sums is None and steps.stash.scales is None
    is_aligned = not (a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT
    return is_plain and is_aligned and _gains(len(b.data), depth, steps.residual is not None, chip.processors)


def _gains(height: int, depth: int, closes_a_block: bool, processors: int) -> bool:
    """A small weight does not repay the rings' start, unless that is hidden behind another kernel of its block.

    A tile of one strip would read more of the input than of the weight, and one of many needs too many registers.
    """
    is_large = height * depth > processors * _RING_BYTES // (2 if closes_a_block else 1)
    return is_large and processors < ceil_div(height, STRIP) <= 16 * processors


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    from ottava._kernels.streamed_gemm import streamed_gemm_kernel

    (tokens, depth), halves, device = a.data.shape, 1 + (steps.kind == "gate"), a.data.get_device()
    width = len(b.data) // halves
    tile = _tile(tokens, width, depth, halves, _device.chip(device).processors)
    parts, programs = tile.options.num_warps, ceil_div(width, tile.strips * STRIP)
    operands = _in_parts(a.data, parts, tile.rows), _in_parts(b.data, parts, STRIP), b.data, b.scales
    sizes = Count(tokens), width, depth, Count(min(depth, _PREFETCHED)), Count(tile.in_flight)
    constants = *map(Const, (tile.strips, tile.input_slots, tile.weight_slots)), early_start(device, "long")
    streamed_gemm_kernel(device, programs, tile.options, *operands, steps, sink, *sizes, *constants)


def _in_parts(x: Tensor, parts: int, rows: int) -> Tiles:
    return Tiles(x.view(len(x), -1, PART).transpose(0, 1), (parts, rows, PART), swizzled(x.itemsize, 3))


@functools.cache
def _tile(tokens: int, width: int, depth: int, halves: int, processors: int) -> _Tile:
    """A processor holds one program, or if its share is wide, two of half the size, which end at different times."""
    rows, across = 8 if tokens <= 8 else _MOST_ROWS, ceil_div(width, STRIP)
    crowd = 1 if halves * across <= 4 * processors else 2
    # A narrow tile uses up a step of the input sooner. The registers too leave room for a norm's program.
    parts, input_slots, registers = (8, 2, 128) if crowd == 1 else (4, 1, 96)
    strips, box = ceil_div(across, crowd * processors), parts * STRIP * PART
    weight_slots = (_RING_BYTES // crowd - RESERVED_SHARED_BYTES - input_slots * parts * rows * PART * 2) // box
    # Much of a short weight is read out of turn, and so should give way to the kernels whose turn it is.
    is_short = halves * width * depth <= 2 * processors * _RING_BYTES
    in_flight = round(_BYTES_IN_FLIGHT / (ceil_div(across, strips) * box)) - is_short
    options = Options(parts, gluon=True, registers=registers)
    return _Tile(options, rows, strips, input_slots, weight_slots, min(max(2, in_flight), weight_slots))
