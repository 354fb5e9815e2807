"""Passes over weights that are not one matrix in high precision."""

import triton.language as tl

from ottava import _records
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, emit, no_peaks, open_sink
from ottava._kernels.window import get, own_window, put

_BLOCK = tl.constexpr(_records.BLOCK)


@Kernel
def widen_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SQUARES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """From FP8 to high precision. A tile lies within one square."""
    at = own_window(height, width, ROWS, COLUMNS, WARPS)
    if SQUARES:
        scales += at.row // _BLOCK * tl.cdiv(width, _BLOCK) + at.column // _BLOCK
    put(result, at, get(data, at).to(tl.float32) * tl.load(scales))


@Kernel
def stack_kernel(
    parts: tl.tuple,
    starts: tl.tuple,
    sink: Sink,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Cast several matrices as if they were one, in which each has its `starts` row. A tile lies within one."""
    at = own_window(height, width, ROWS, COLUMNS, WARPS)
    source = parts[0]
    for index in tl.static_range(1, len(parts)):
        if at.row >= starts[index]:
            source = parts[index] - starts[index].to(tl.int64) * width
    close_sink(sink, emit(sink, at, get(source, at).to(tl.float32), open_sink(sink), no_peaks(at)))
