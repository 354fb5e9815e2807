"""LayerNorm and RMSNorm. `stats` is FP32 `[2, pitch]`: each row's reciprocal deviation, then its mean."""

import triton
import triton.language as tl

from ottava._kernels.early import await_previous, prefetch_once
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, emit, no_peaks, open_sink
from ottava._kernels.sums import add_up
from ottava._kernels.window import Window, get, get_vector, own_window, put, put_vector, window_at, zero_below
from ottava._records import Norm


@triton.jit
def _gain(norm: Norm, weight: tl.tensor) -> tl.tensor:
    gain = weight.to(tl.float32)
    if norm.zero_centered_gamma:
        gain += 1.0
    return gain


@triton.jit
def _parameters(norm: Norm, at: Window) -> tl.tuple:
    """Only start the loads, so that they need not wait for a sum over the row."""
    if norm.bias is None:
        return (get_vector(norm.weight, at),)
    else:
        return get_vector(norm.weight, at), get_vector(norm.bias, at)


@triton.jit
def _affine(norm: Norm, at: Window, unit: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    y = unit * _gain(norm, parameters[0])
    if norm.bias is not None:
        y = zero_below(at, y + parameters[1].to(tl.float32))
    return y


@triton.jit
def _minus(x: tl.tensor, mean: tl.tensor, at: Window) -> tl.tensor:
    return tl.where((at.columns < at.column_end)[None, :], x - mean[:, None], 0.0)


@triton.jit
def _standardized(norm: Norm, stats: tl.tensor, at: Window, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile before its gain and bias, and the reciprocal deviations, from saved statistics."""
    rows = at.rows
    if norm.centered:
        x = _minus(x, tl.load(stats + at.pitch + rows, rows < at.row_end, other=0.0), at)
    reciprocal = tl.load(stats + rows, rows < at.row_end, other=0.0)[:, None]
    return x * reciprocal, reciprocal


@Kernel
def normalize_kernel(
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each program holds whole rows, too few to transpose well; `renormalize_kernel` makes the columns."""
    if EARLY is not None:
        prefetch_once(norm.weight, width)
        if norm.bias is not None:
            prefetch_once(norm.bias, width)
    await_previous(EARLY)
    at = window_at(tl.program_id(0) * ROWS, 0, tokens, width, ROWS, COLUMNS)
    rows = at.rows
    x, parameters = get(source, at).to(tl.float32), _parameters(norm, at)
    scale = open_sink(sink)
    if norm.centered:
        mean = tl.sum(x, 1) / width
        tl.store(stats + at.pitch + rows, mean, rows < tokens)
        x = _minus(x, mean, at)
    reciprocal = tl.where(rows < tokens, tl.rsqrt(tl.sum(x * x, 1) / width + norm.eps), 0.0)
    tl.store(stats + rows, reciprocal, rows < tokens)
    close_sink(sink, emit(sink, at, _affine(norm, at, x * reciprocal[:, None], parameters), scale, no_peaks(at)))


@Kernel
def renormalize_kernel(
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    sink: Sink,
    sums: tl.tuple,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """The first programs also finish these `sums`, which are too little work for a launch of their own."""
    add_up(sums, 64, COLUMNS, WARPS)
    at = own_window(tokens, width, ROWS, COLUMNS, WARPS)
    unit, _ = _standardized(norm, stats, at, get(source, at).to(tl.float32))
    close_sink(sink, emit(sink, at, _affine(norm, at, unit, _parameters(norm, at)), open_sink(sink), no_peaks(at)))


@Kernel
def normalize_backward_kernel(
    grad: tl.tensor,
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    bypass: tl.tensor,
    source_grad: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds `bypass`, the gradient that went around the norm. Each program leaves one row of partial sums."""
    first = window_at(0, 0, tokens, width, ROWS, COLUMNS)
    gain = _gain(norm, get_vector(norm.weight, first))
    weight_sum, bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS, num_stages=STAGES):
        at = window_at(row, 0, tokens, width, ROWS, COLUMNS)
        dy = get(grad, at).to(tl.float32)
        unit, reciprocal = _standardized(norm, stats, at, get(source, at).to(tl.float32))
        weight_sum += dy * unit
        bias_sum += dy
        dy *= gain
        dx = dy - unit * (tl.sum(dy * unit, 1) / width)[:, None]
        if norm.centered:
            dx -= (tl.sum(dy, 1) / width)[:, None]
        dx *= reciprocal
        if bypass is not None:
            dx += get(bypass, at).to(tl.float32)
        put(source_grad, at, dx)
    put_vector(weight_sums + tl.program_id(0) * width, first, tl.sum(weight_sum, 0))
    if bias_sums is not None:
        put_vector(bias_sums + tl.program_id(0) * width, first, tl.sum(bias_sum, 0))
