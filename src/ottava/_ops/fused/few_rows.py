"""When the GEMM for few rows applies, and with which tiles."""

import torch
from torch import Tensor

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.few_rows import few_rows_kernel
from ottava._kernels.launch import Const, Count, Options, starts_early
from ottava._kernels.sink import Sink
from ottava._ops.fused.weights import reads_fp8
from ottava._records import ALIGNMENT, FEW_ROWS, Matrix, ceil_div

_ROWS, _COLUMNS = 16, Const(32)
_AHEAD_BYTES = 16 * 2**20  # What memory can deliver in the gap between two kernels.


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
    rows = _ROWS if tokens <= _ROWS else 2 * _ROWS
    programs = ceil_div(tokens, rows) * ceil_div(width, _COLUMNS)
    # Memory is kept busy by long loads if programs are few. If they are many, short ones let all run at once.
    few = programs <= 2 * _device.chip(device).processors and rows == _ROWS
    tile = Const(rows), _COLUMNS, Const((512 if few else 256) // b.data.itemsize)
    early, sizes = starts_early(device), (Count(tokens), width, depth, _ahead(b.data))
    few_rows_kernel(
        device,
        programs,
        Options(num_stages=4, early=early),
        a.data,
        b.data,
        b.scales,
        steps,
        sink,
        *sizes,
        *tile,
        early,
    )


def _ahead(weight: Tensor) -> Count:
    """How much of each row to read while the kernel waits for its turn: four parts, each of whole 16 bytes."""
    height, depth = weight.shape
    if (weight.data_ptr() | depth * weight.itemsize) % ALIGNMENT:
        return Count(0)
    return Count(min(depth, _AHEAD_BYTES // (height * weight.itemsize)) // (4 * ALIGNMENT) * 4 * ALIGNMENT)
