"""LayerNorm and RMSNorm."""

import functools

import torch
from torch import Tensor

from ottava import _device
from ottava._kernels.launch import Const, Count, Options, early_start
from ottava._kernels.norm import normalize_backward_kernel, normalize_kernel, renormalize_kernel
from ottava._kernels.sink import Sink
from ottava._ops import twins
from ottava._ops.fused.outputs import Result, produce, tile_for
from ottava._ops.fused.tiles import new_totals
from ottava._ops.twins.quantize import Jobs
from ottava._records import BLOCK, Forms, Norm, Want, aligned, ceil_div

_WIDEST = 32768  # A program holds a whole row in registers.
_TILE_ELEMENTS = 4096


@functools.cache
def _row_tile(width: int, per_thread: int) -> tuple[Options, Const, Const]:
    columns = max(BLOCK, 1 << (width - 1).bit_length())
    rows = max(1, _TILE_ELEMENTS // columns)
    return Options(num_warps=min(32, rows * columns // (32 * per_thread))), Const(rows), Const(columns)


def _too_wide(width: int) -> bool:
    if width > _WIDEST:
        _device.warn_once(f"A norm over more than {_WIDEST} elements runs in plain PyTorch, which is slower.")
    return width > _WIDEST


def normalize(x: Tensor, norm: Norm, want: Want) -> tuple[Forms, Tensor]:
    tokens, width = x.shape
    if _too_wide(width):
        stats = twins.normalize(x, norm, Want())[1]
        return renormalize(x, norm, stats, want), stats
    stats = torch.empty((2, aligned(tokens)), dtype=torch.float32, device=x.device)
    options, rows, columns = _row_tile(width, per_thread=32)
    device = x.get_device()
    early = early_start(device, "brief") if want.cast is None else None  # Decoding does not round its inputs.

    def launch(sink: Sink) -> None:
        arguments = x, norm, stats, sink, Count(tokens), width, rows, columns, early
        normalize_kernel(device, ceil_div(tokens, rows), options, *arguments)

    return produce(launch, rows, Result(tokens, width, x.dtype, x.device), want), stats


def renormalize(x: Tensor, norm: Norm, stats: Tensor, want: Want) -> Forms:
    return renormalize_and_sum(x, norm, stats, want, [])[0]


def renormalize_and_sum(x: Tensor, norm: Norm, stats: Tensor, want: Want, jobs: Jobs) -> tuple[Forms, list[Tensor]]:
    (tokens, width), tile = x.shape, tile_for(want.cast)
    sums, totals, strips = new_totals(jobs, tile.columns)

    def launch(sink: Sink) -> None:
        arguments = x, norm, stats, sink, sums, Count(tokens), width, *tile.arguments
        renormalize_kernel(x.get_device(), max(tile.programs(tokens, width), strips), tile.options, *arguments)

    return produce(launch, tile.rows, Result(tokens, width, x.dtype, x.device), want), totals


def normalize_backward(
    grad: Tensor, x: Tensor, norm: Norm, stats: Tensor, bypass: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), device = x.shape, x.get_device()
    if _too_wide(width):
        return twins.normalize_backward(grad, x, norm, stats, bypass)
    options, rows, columns = _row_tile(width, per_thread=16)
    resident = max(1, 16 // options.num_warps)  # Programs on each processor, at 128 registers a thread.
    programs = min(ceil_div(tokens, rows), resident * _device.chip(device).processors)
    # Loading rows ahead takes shared memory, of which the smallest chips have 99 KiB.
    stages = Const(3 if rows * columns * x.itemsize <= 16384 else 1)
    dx = torch.empty_like(x)
    weight_sums = torch.empty((programs, width), dtype=torch.float32, device=x.device)
    bias_sums = None if norm.bias is None else torch.empty_like(weight_sums)
    tensors = grad, x, norm, stats, bypass, dx, weight_sums, bias_sums
    normalize_backward_kernel(device, programs, options, *tensors, Count(tokens), width, rows, columns, stages)
    return dx, weight_sums, bias_sums
