"""LayerNorm and RMSNorm."""

import functools

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.formats import BLOCK
from ottava._core.operands import Outputs, OutputSpec
from ottava._core.sizes import aligned, ceil_div, next_power_of_2
from ottava._core.specs import Norm
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.norm import normalize_backward_kernel, normalize_kernel, renormalize_kernel
from ottava._ops import reference
from ottava._ops.cuda.elementwise import new_totals
from ottava._ops.cuda.outputs import Result, produce, tile_for
from ottava._ops.interface import SumJobs
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options, pdl_mode

_WIDEST = 32768  # A program holds a whole row in registers.
_TILE_ELEMENTS = 4096


@functools.cache
def _row_tile(width: int, per_thread: int) -> tuple[Options, Const, Const]:
    columns = max(BLOCK, next_power_of_2(width))
    rows = max(1, _TILE_ELEMENTS // columns)
    return Options(num_warps=min(32, rows * columns // (32 * per_thread))), Const(rows), Const(columns)


def _too_wide(width: int) -> bool:
    if width > _WIDEST:
        warn_once(f"A norm over more than {_WIDEST} elements runs in plain PyTorch, which is slower.")
    return width > _WIDEST


def normalize(x: Tensor, norm: Norm, spec: OutputSpec) -> tuple[Outputs, Tensor]:
    tokens, width = x.shape
    if _too_wide(width):
        stats = reference.normalize(x, norm, OutputSpec())[1]
        return renormalize(x, norm, stats, spec), stats
    stats = torch.empty((2, aligned(tokens)), dtype=torch.float32, device=x.device)
    options, rows, columns = _row_tile(width, per_thread=32)
    device = x.get_device()
    pdl = pdl_mode(device, "trigger_before_wait") if spec.cast is None else None  # Decoding does not round its inputs.

    def launch(out: QuantOutput) -> None:
        arguments = x, norm, stats, out, Count(tokens), width, rows, columns, pdl
        normalize_kernel(device, ceil_div(tokens, rows), options, *arguments)

    return produce(launch, rows, Result(tokens, width, x.dtype, x.device), spec, whole_rows=True), stats


def renormalize(x: Tensor, norm: Norm, stats: Tensor, spec: OutputSpec) -> Outputs:
    return renormalize_and_sum(x, norm, stats, spec, [])[0]


def renormalize_and_sum(
    x: Tensor, norm: Norm, stats: Tensor, spec: OutputSpec, jobs: SumJobs
) -> tuple[Outputs, list[Tensor]]:
    (tokens, width), tile = x.shape, tile_for(spec.cast)
    sums, totals, sum_programs = new_totals(jobs, tile.columns)

    def launch(out: QuantOutput) -> None:
        arguments = x, norm, stats, out, sums, Count(tokens), width, *tile.arguments
        renormalize_kernel(x.get_device(), max(tile.programs(tokens, width), sum_programs), tile.options, *arguments)

    return produce(launch, tile.rows, Result(tokens, width, x.dtype, x.device), spec), totals


def normalize_backward(
    grad: Tensor, x: Tensor, norm: Norm, stats: Tensor, residual_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), device = x.shape, x.get_device()
    if _too_wide(width):
        return reference.normalize_backward(grad, x, norm, stats, residual_grad)
    options, rows, columns = _row_tile(width, per_thread=16)
    resident = max(1, 16 // options.num_warps)  # Programs on each SM, at 128 registers a thread.
    programs = min(ceil_div(tokens, rows), resident * hardware.chip(device).num_sms)
    # Loading rows ahead takes shared memory, of which the smallest chips have 99 KiB.
    stages = Const(3 if rows * columns * x.itemsize <= 16384 else 1)
    dx = torch.empty_like(x)
    weight_sums = torch.empty((programs, width), dtype=torch.float32, device=x.device)
    bias_sums = None if norm.bias is None else torch.empty_like(weight_sums)
    tensors = grad, x, norm, stats, residual_grad, dx, weight_sums, bias_sums
    normalize_backward_kernel(device, programs, options, *tensors, Count(tokens), width, rows, columns, stages)
    return dx, weight_sums, bias_sums
