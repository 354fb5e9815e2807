"""When the Triton GEMM applies, and with which tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.gemm import gemm_kernel
from ottava._kernels.launch import Const, Count, Options, Tiles
from ottava._kernels.sink import Sink
from ottava._ops.fused.outputs import TILE_ROWS
from ottava._records import ALIGNMENT, STASH_GROUP, Matrix, Stash, ceil_div

_DEPTH_BYTES = 128  # One swizzled row of shared memory.
_SLICE = Const(STASH_GROUP)
_SLICE_BOX, _TRANSPOSED_BOX = (TILE_ROWS, STASH_GROUP), (STASH_GROUP, TILE_ROWS)


class Tiling(NamedTuple):
    columns: Const
    options: Options
    cost: float  # The time of one tile, where a wide one takes 1.


WIDE = Tiling(Const(256), Options(num_warps=8, num_stages=3), 1.0)
NARROW = Tiling(Const(128), Options(num_warps=8, num_stages=4), 0.6)


def serves(a: Matrix, b: Matrix, dtype: torch.dtype, promote: bool, half_width: int = 0) -> bool:
    """`half_width` is that of each half of a gated activation's input, which no slice may straddle."""
    if _device.chip(a.data.get_device()).capability != 90 or dtype == torch.float32 or half_width % _SLICE:
        return False
    if a.scales is not None:
        return not (promote or a.block)
    width, depth = b.data.shape
    return a.data.is_contiguous() and not (width | depth | a.data.data_ptr() | b.data.data_ptr()) % ALIGNMENT


def choose_tiling(tokens: int, width: int, processors: int) -> Tiling:
    """Wide tiles do more work for each byte loaded. Narrow ones waste less of the last wave."""
    down = ceil_div(tokens, TILE_ROWS)
    wide_waves = ceil_div(down * ceil_div(width, WIDE.columns), processors)
    narrow_waves = ceil_div(down * ceil_div(width, NARROW.columns), processors)
    return WIDE if wide_waves * WIDE.cost <= narrow_waves * NARROW.cost else NARROW


def run_gemm(a: Matrix, b: Matrix, steps: Epilogue, sink: Sink) -> None:
    (tokens, depth), width = a.data.shape, b.data.shape[0]
    device = a.data.get_device()
    processors = _device.chip(device).processors
    columns, options, _ = choose_tiling(tokens, width, processors)
    step, depth_major = _DEPTH_BYTES // a.data.itemsize, b.data.stride(1) == 1
    across = ceil_div(width, columns)
    if steps.kind == "gate":
        width //= 2
        right = Tiles(b.data.view(2, width, depth), (2, columns // 2, step))
    else:
        right = Tiles(b.data, (+columns, step)) if depth_major else Tiles(b.data.t(), (step, +columns))

    if steps.stash.data is not None:
        steps = steps._replace(stash=Stash(_sliced(steps.stash.data), steps.stash.scales))
    elif steps.residual is not None and steps.residual.data_ptr() % ALIGNMENT == 0:
        steps = steps._replace(residual=_sliced(steps.residual))
    sink = Sink(_sliced(sink.rows), _sliced(sink.columns, _TRANSPOSED_BOX), *sink[2:])
    programs = min(processors, ceil_div(tokens, TILE_ROWS) * across)
    operands = Tiles(a.data, (TILE_ROWS, step)), right, a.scales, b.scales
    sizes = Count(tokens), width, depth
    gemm_kernel(device, programs, options, *operands, steps, sink, *sizes, depth_major, columns, _SLICE)


def _sliced(matrix: Tensor | None, box: tuple[int, int] = _SLICE_BOX) -> Tiles | None:
    return None if matrix is None else Tiles(matrix, box)
