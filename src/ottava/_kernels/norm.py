"""LayerNorm and RMSNorm. `stats` is FP32 `[2, pitch]`: each row's reciprocal deviation, then its mean."""

import triton
import triton.language as tl

from ottava._core.specs import Norm
from ottava._kernels.common.output import QuantOutput, load_scale, store_amax, write_output, zero_amax
from ottava._kernels.common.pdl import pdl_wait, prefetch_once
from ottava._kernels.common.tile import (
    TileCoords,
    load_tile,
    load_vector,
    program_tile,
    store_tile,
    store_vector,
    tile_at,
    zero_below,
)
from ottava._kernels.sums import add_up
from ottava._runtime.launch import Kernel


@triton.jit
def _gain(norm: Norm, weight: tl.tensor) -> tl.tensor:
    gain = weight.to(tl.float32)
    if norm.zero_centered_gamma:
        gain += 1.0
    return gain


@triton.jit
def _parameters(norm: Norm, coords: TileCoords) -> tl.tuple:
    """Starts the loads of the norm's weight and bias, so that they need not wait for a sum over the row."""
    if norm.bias is None:
        return (load_vector(norm.weight, coords),)
    else:
        return load_vector(norm.weight, coords), load_vector(norm.bias, coords)


@triton.jit
def _affine(norm: Norm, coords: TileCoords, unit: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    """Returns a standardized tile times the gain, plus the bias."""
    y = unit * _gain(norm, parameters[0])
    if norm.bias is not None:
        y = zero_below(coords, y + parameters[1].to(tl.float32))
    return y


@triton.jit
def _minus(x: tl.tensor, mean: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Returns each row minus its mean, with zeros past the last column."""
    return tl.where((coords.columns < coords.column_end)[None, :], x - mean[:, None], 0.0)


@triton.jit
def _standardized(norm: Norm, stats: tl.tensor, coords: TileCoords, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile before its gain and bias, and the reciprocal deviations, from saved statistics."""
    rows = coords.rows
    if norm.centered:
        x = _minus(x, tl.load(stats + coords.pitch + rows, rows < coords.row_end, other=0.0), coords)
    reciprocal = tl.load(stats + rows, rows < coords.row_end, other=0.0)[:, None]
    return x * reciprocal, reciprocal


@Kernel
def normalize_kernel(
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    out: QuantOutput,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalizes rows and saves their statistics.

    A program holds whole rows, too few to transpose well, so `renormalize_kernel` makes the columnwise output.
    """
    if PDL is not None:
        prefetch_once(norm.weight, width)
        if norm.bias is not None:
            prefetch_once(norm.bias, width)
    pdl_wait(PDL)
    coords = tile_at(tl.program_id(0) * ROWS, 0, tokens, width, ROWS, COLUMNS)
    rows = coords.rows
    x, parameters = load_tile(source, coords).to(tl.float32), _parameters(norm, coords)
    scale = load_scale(out)
    if norm.centered:
        mean = tl.sum(x, 1) / width
        tl.store(stats + coords.pitch + rows, mean, rows < tokens)
        x = _minus(x, mean, coords)
    reciprocal = tl.where(rows < tokens, tl.rsqrt(tl.sum(x * x, 1) / width + norm.eps), 0.0)
    tl.store(stats + rows, reciprocal, rows < tokens)
    store_amax(
        out,
        write_output(out, coords, _affine(norm, coords, x * reciprocal[:, None], parameters), scale, zero_amax(coords)),
    )


@Kernel
def renormalize_kernel(
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    out: QuantOutput,
    sums: tl.tuple,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Makes a norm's output again from its statistics.

    The first programs also finish `sums`, which are too little work for a launch of their own.
    """
    add_up(sums, 64, COLUMNS, WARPS)
    coords = program_tile(tokens, width, ROWS, COLUMNS, WARPS)
    unit, _ = _standardized(norm, stats, coords, load_tile(source, coords).to(tl.float32))
    store_amax(
        out,
        write_output(
            out, coords, _affine(norm, coords, unit, _parameters(norm, coords)), load_scale(out), zero_amax(coords)
        ),
    )


@Kernel
def normalize_backward_kernel(
    grad: tl.tensor,
    source: tl.tensor,
    norm: Norm,
    stats: tl.tensor,
    residual_grad: tl.tensor,
    source_grad: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the input's gradient plus `residual_grad`, the gradient that went around the norm.

    Each program also leaves one row of partial sums for the weight and the bias.
    """
    first = tile_at(0, 0, tokens, width, ROWS, COLUMNS)
    gain = _gain(norm, load_vector(norm.weight, first))
    weight_sum, bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS, num_stages=STAGES):
        coords = tile_at(row, 0, tokens, width, ROWS, COLUMNS)
        dy = load_tile(grad, coords).to(tl.float32)
        unit, reciprocal = _standardized(norm, stats, coords, load_tile(source, coords).to(tl.float32))
        weight_sum += dy * unit
        bias_sum += dy
        dy *= gain
        dx = dy - unit * (tl.sum(dy * unit, 1) / width)[:, None]
        if norm.centered:
            dx -= (tl.sum(dy, 1) / width)[:, None]
        dx *= reciprocal
        if residual_grad is not None:
            dx += load_tile(residual_grad, coords).to(tl.float32)
        store_tile(source_grad, coords, dx)
    store_vector(weight_sums + tl.program_id(0) * width, first, tl.sum(weight_sum, 0))
    if bias_sums is not None:
        store_vector(bias_sums + tl.program_id(0) * width, first, tl.sum(bias_sum, 0))
