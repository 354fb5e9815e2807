"""Decides when the warp-specialized grouped GEMM applies, and launches it."""

import functools
from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout

from ottava._core.formats import BLOCK, BLOCK_1D
from ottava._core.groups import GROUP_ROWS, Groups
from ottava._core.operands import MainGrad, Operand
from ottava._core.sizes import ceil_div
from ottava._kernels.grouped.gemm import Corner, Layout, Target
from ottava._ops import admission
from ottava._ops.cuda.gemm_sm90 import NARROW, WIDE, swizzled
from ottava._runtime import hardware, launch, trials
from ottava._runtime.launch import Const, Count, Options, Tiles


def serves(a: Operand, b: Operand) -> bool:
    """Returns whether the kernel takes these operands."""
    if not (launch.GLUON and trials.may_run("grouped Gluon")) or hardware.chip(a.data.get_device()).capability != 90:
        return False
    is_readable = all(x.is_fp8 and not x.is_microscaled and admission.is_aligned(x.data) for x in (a, b))
    return is_readable and not hardware.problem_on_demand("grouped Gluon", a.data.device)


def gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    b_step: Corner,
    bias: Tensor | None,
    result: Tensor,
    promotes: bool,
    by_token: bool,
) -> None:
    """Writes each group's product to `result`, which has 16 bits."""
    target = Target(result, Count(len(result)), groups.firsts) if by_token else Target()
    _launch(a, b, result[None], target, groups.starts, groups.owners, groups.num_groups, b_step, bias, promotes)


def wgrad(a: Operand, b: Operand, groups: Groups, result: Tensor) -> None:
    """Writes each group's `a @ b.T` to `result`, one below another."""
    matrices, target = None, Target(result, Count(len(a.data)))
    if result.itemsize == 2:
        matrices, target = result.view(groups.num_groups, -1, result.shape[1]), Target()
    _launch(a, b, matrices, target, groups.starts, groups.largest_first, groups.num_groups)


def wgrad_into(
    a: Operand, b: Operand, into: MainGrad, groups: Groups | None = None, offsets: Tensor | None = None
) -> None:
    """Adds `a @ b.T` to an FP32 `main_grad`. With `groups`, each has a part of its own, at its offset."""
    target = Target(into.parts[0], Count(len(a.data)), None, offsets, not into.overwrite)
    starts, owners = (None, None) if groups is None else (groups.starts, groups.largest_first)
    _launch(a, b, None, target, starts, owners, len(into.parts))


def _launch(
    a: Operand,
    b: Operand,
    matrices: Tensor | None,
    target: Target,
    starts: Tensor | None,
    owners: Tensor | None,
    count: int,
    b_step: Corner | None = None,
    bias: Tensor | None = None,
    promotes: bool = True,
) -> None:
    from ottava._kernels.grouped.sm90 import SLICE, grouped_sm90_kernel

    (height, depth), device = a.data.shape, a.data.get_device()
    width = b.data.shape[0] if matrices is None else matrices.shape[2]
    columns, stages, _ = WIDE if ceil_div(width, BLOCK) % 2 == 0 else NARROW
    if matrices is None:  # The shared memory that the stores would take holds one more stage.
        stages = Const(stages + 1)
    boxes = (a, SLICE), (b, BLOCK if promotes else +columns)
    sources: list[Any] = [Tiles(x.data, (rows, BLOCK), swizzled(1, 2)) for x, rows in boxes]
    sources += [_block_scales(x, rows) for x, rows in boxes]
    sources.append(None if matrices is None else Tiles(matrices, (1, SLICE, SLICE), swizzled(2, 3)))
    layouts = [Layout.of(x, x.data, has_descriptor=True) for x in (a, b)]
    tiles = (count if b_step is None else 1) * ceil_div(height, GROUP_ROWS) * ceil_div(width, columns)
    arguments = *sources, *layouts, target, starts, owners, Count(count), b_step, bias, width, depth, promotes
    programs = min(hardware.chip(device).num_sms, tiles)
    grouped_sm90_kernel(device, programs, Options(gluon=True), *arguments, columns, stages)


def _block_scales(operand: Operand, rows: int) -> Tiles | None:
    """Returns an operand's scales for TMA, if they are 1x128."""
    if operand.scales is None or operand.block != BLOCK_1D:
        return None
    return Tiles(operand.scales.view(-1), (rows,), _vector_layout())


@functools.cache
def _vector_layout() -> str:
    """Returns the `repr` of the shared-memory layout of a TMA box that is a vector of FP32."""
    return repr(NVMMASharedLayout(0, 32, 1))
