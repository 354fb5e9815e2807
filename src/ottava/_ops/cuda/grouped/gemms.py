"""The grouped GEMMs: their tiles, and how their operands are read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.groups import GROUP_ROWS, Groups
from ottava._core.operands import Accumulate, MainGrad, Operand
from ottava._core.sizes import ceil_div
from ottava._kernels.grouped.gemm import Corner, Layout, grouped_gemm_kernel, grouped_wgrad_kernel
from ottava._ops import admission
from ottava._ops.cuda import gemm_sm90, microscaling, tables
from ottava._ops.cuda.grouped import routing, sm90
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options, Tiles


class Tiling(NamedTuple):
    """The work of one program, whose tile has `GROUP_ROWS` rows."""

    options: Options
    columns: Const
    depth: Const


def choose_tiling(capability: int, itemsize: int, promotes: bool, width: int) -> Tiling:
    """Returns the tiling for operands with elements of this size.

    Promotion takes a second set of accumulators, and so a narrow tile. Other chips than Hopper may have under half of
    its shared memory.
    """
    if capability != 90 or itemsize == 4:
        return Tiling(Options(8, 3), Const(128), Const(64 // itemsize))
    is_wide = not promotes and ceil_div(width, 128) % 2 == 0
    return Tiling(Options(8, 3 if is_wide else 4), Const(256 if is_wide else 128), Const(128 // itemsize))


def gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    width: int,
    along_depth: bool,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    by_token: bool = False,
) -> Tensor:
    a, b = _readable(a), _readable(b)
    (height, depth), device, count = a.data.shape, a.data.get_device(), groups.num_groups
    chip, promotes = hardware.chip(device), bool(a.block) or (a.is_fp8 and gemm_sm90.promotes(a, accumulate))
    tiling, step = choose_tiling(chip.capability, a.data.itemsize, promotes, width), b.data.shape[along_depth] // count
    b_step = Corner(0, step) if along_depth else Corner(step, 0)
    # TMA fills with zeros only past the end of the matrix. A NaN in the next group's weight must not get into the sum.
    may_use_tma = not b_step.k % tiling.depth
    is_sm90, tokens = may_use_tma and dtype.itemsize == 2 and sm90.serves(a, b), groups.places.shape[0]
    result = torch.empty(tokens if by_token and is_sm90 else height, width, dtype=dtype, device=a.data.device)
    if is_sm90:
        if result.numel():
            sm90.gemm(a, b, groups, b_step, bias, result, promotes, by_token)
        return result
    programs = min(chip.num_sms, height // GROUP_ROWS * ceil_div(width, tiling.columns))
    arguments = *_operands(a, b, tiling, may_use_tma), groups, Count(count), b_step, bias, result, width, depth
    grouped_gemm_kernel(device, programs, tiling.options, *arguments, promotes, *tiling[1:])
    return routing.take(result, groups.places.view(-1)) if by_token else result


def wgrad(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> Tensor:
    a, b = _readable(a), _readable(b)
    result = torch.empty(groups.num_groups * len(a.data), len(b.data), dtype=dtype, device=a.data.device)
    if sm90.serves(a, b):
        sm90.wgrad(a, b, groups, result)
    else:
        _launch_wgrad(a, b, groups, result, None, adds=False)
    return result


def wgrad_into(a: Operand, b: Operand, groups: Groups, into: MainGrad) -> None:
    if (offsets := tables.offsets(into.parts)) is None:
        into.add(wgrad(a, b, groups, into.dtype))
    elif into.dtype == torch.float32 and sm90.serves(a, b):
        sm90.wgrad_into(a, b, into, groups, offsets)
    else:
        _launch_wgrad(_readable(a), _readable(b), groups, into.parts[0], offsets, adds=not into.overwrite)


def _launch_wgrad(a: Operand, b: Operand, groups: Groups, result: Tensor, offsets: Tensor | None, adds: bool) -> None:
    (height, width), device, promotes = (len(a.data), len(b.data)), a.data.get_device(), a.is_fp8
    tiling = choose_tiling(hardware.chip(device).capability, a.data.itemsize, promotes, width)
    programs = groups.num_groups * ceil_div(height, GROUP_ROWS) * ceil_div(width, tiling.columns)
    arguments = *_operands(a, b, tiling), groups, result, offsets, adds, promotes, *tiling[1:]
    grouped_wgrad_kernel(device, programs, tiling.options, *arguments)


def _readable(operand: Operand) -> Operand:
    """Returns an operand that the kernels can read. They multiply a microscaled one in BF16, on every chip."""
    if not operand.is_microscaled:
        return operand
    if not hardware.microscaled_gemm_problem(operand.data.device):  # Any other chip has had its warning.
        warn_once("Experts multiply microscaled blocks in BF16, which gives their rounding and not their speed.")
    return microscaling.unpack(operand)


def _operands(a: Operand, b: Operand, tiling: Tiling, may_use_tma: bool = True) -> tuple[Any, ...]:
    """Returns a kernel's arguments for two operands: their descriptors or their pointers, and then their layouts."""
    stored = [x.data if x.data.is_contiguous() else x.data.t() for x in (a, b)]
    is_hopper = hardware.chip(a.data.get_device()).capability == 90
    tma = may_use_tma and is_hopper and a.data.itemsize < 4 and all(map(admission.is_aligned, stored))
    sources, layouts = [], []
    for operand, matrix, rows in zip((a, b), stored, (GROUP_ROWS, +tiling.columns), strict=True):
        box = (rows, +tiling.depth) if matrix is operand.data else (+tiling.depth, rows)
        sources.append(Tiles(matrix, box) if tma else matrix)
        layouts.append(Layout.of(operand, matrix, tma))
    return *sources, *layouts
