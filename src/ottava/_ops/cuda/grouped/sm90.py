"""Decides when the warp-specialized grouped GEMM applies, and launches it."""

import torch
from torch import Tensor

from ottava._core.formats import BLOCK, BLOCK_1D
from ottava._core.groups import GROUP_ROWS, Groups
from ottava._core.operands import Operand
from ottava._core.sizes import ceil_div
from ottava._kernels.grouped.gemm import Corner, Layout
from ottava._ops import admission
from ottava._ops.cuda.gemm_sm90 import NARROW, WIDE, swizzled
from ottava._runtime import hardware, launch
from ottava._runtime.launch import Count, Options, Tiles

ENABLED = True  # The trial of the plain Triton kernels clears this.


def serves(a: Operand, b: Operand, dtype: torch.dtype) -> bool:
    """Returns whether the kernel takes these operands and gives a result of this type."""
    if not (ENABLED and launch.GLUON) or hardware.chip(a.data.get_device()).capability != 90 or dtype.itemsize != 2:
        return False
    is_readable = all(x.data.itemsize == 1 and admission.is_aligned(x.data) for x in (a, b))
    return is_readable and not hardware.problem_on_demand("grouped Gluon", a.data.device)


def gemm(
    a: Operand, b: Operand, groups: Groups, b_step: Corner, bias: Tensor | None, result: Tensor, promotes: bool
) -> None:
    _launch(a, b, groups, groups.owners, b_step, bias, result, promotes)


def wgrad(a: Operand, b: Operand, groups: Groups, result: Tensor) -> None:
    _launch(a, b, groups, groups.counts.argsort(descending=True), None, None, result, promotes=True)


def _launch(
    a: Operand,
    b: Operand,
    groups: Groups,
    owners: Tensor,
    b_step: Corner | None,
    bias: Tensor | None,
    result: Tensor,
    promotes: bool,
) -> None:
    from ottava._kernels.grouped.sm90 import SLICE, grouped_sm90_kernel

    (height, width), depth, device = result.shape, a.data.shape[1], result.get_device()
    # A scale for each column takes the registers that a second panel would need.
    is_wide = ceil_div(width, BLOCK) % 2 == 0 and b.block != BLOCK_1D
    columns, stages, _ = WIDE if is_wide else NARROW
    panel = BLOCK if promotes else +columns
    sources = [Tiles(x.data, (rows, BLOCK), swizzled(1, 2)) for x, rows in ((a, SLICE), (b, panel))]
    matrices = result.view(groups.num_groups if b_step is None else 1, -1, width)
    sources.append(Tiles(matrices, (1, SLICE, SLICE), swizzled(2, 3)))
    layouts = [Layout.of(x, x.data, has_descriptor=True) for x in (a, b)]
    programs = min(hardware.chip(device).num_sms, ceil_div(height, GROUP_ROWS) * ceil_div(width, columns))
    arguments = groups.starts, owners, Count(groups.num_groups), b_step, bias, width, depth, promotes
    grouped_sm90_kernel(device, programs, Options(gluon=True), *sources, *layouts, *arguments, columns, stages)
