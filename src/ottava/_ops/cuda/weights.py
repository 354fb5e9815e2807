"""Weights that are stored in FP8, or in several parts."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.operands import Operand, Outputs, OutputSpec, SavedPreact, required
from ottava._core.sizes import ALIGNMENT
from ottava._core.torch_internals import no_autocast
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.weights import stack_kernel, widen_kernel
from ottava._ops import reference
from ottava._ops.cuda.elementwise import cast, launch_epilogue
from ottava._ops.cuda.outputs import Result, Tile, produce, tile_for
from ottava._ops.reference.weights import common_spec, with_transposed_data
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options

_JOIN_TILE = Tile(Options(), Const(ALIGNMENT), Const(512))


def reads_fp8(data: Tensor) -> bool:
    """Returns whether the kernels can read FP8 on the device of `data`, and warns if they cannot."""
    if reason := hardware.support(data.device).no_fp8:
        warn_once(f"FP8 weights are widened in plain PyTorch on every call, which is slow, because {reason}.")
    return not reason


def widen(weight: Operand, dtype: torch.dtype) -> Tensor:
    data, tile = weight.data, tile_for(None)
    if not reads_fp8(data):
        return reference.widen(weight, dtype)
    (height, width), result = data.shape, torch.empty(data.shape, dtype=dtype, device=data.device)
    arguments = data, weight.scales, result, Count(height), width, bool(weight.block), *tile.arguments
    widen_kernel(data.get_device(), tile.programs(height, width), tile.options, *arguments)
    return result


def transpose(operand: Operand) -> Operand:
    columns = torch.empty(operand.data.shape[::-1], dtype=operand.data.dtype, device=operand.data.device)
    launch_epilogue(
        tile_for(None), SavedPreact(operand.data), Epilogue(), QuantOutput(columnwise=columns, scaling="scale")
    )
    return with_transposed_data(operand, columns)


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    tile = tile_for(spec.cast)
    mixed = any(part.dtype != parts[0].dtype for part in parts)
    if mixed or any(len(part) % tile.rows for part in parts[:-1]):
        with no_autocast():
            return cast(torch.cat([part.float() for part in parts] if mixed else list(parts)), dtype, spec)
    return _stack(parts, None, tile, dtype, spec)


def join_stored(parts: Sequence[Operand]) -> Operand:
    if not reads_fp8(parts[0].data):
        return reference.join_stored(parts)
    codes, scales = [part.data for part in parts], tuple(part.scales for part in parts)
    return required(_stack(codes, scales, _JOIN_TILE, torch.float32, common_spec(parts)).rowwise)


def _stack(
    parts: Sequence[Tensor], scales: tuple[Tensor | None, ...] | None, tile: Tile, dtype: torch.dtype, spec: OutputSpec
) -> Outputs:
    """Returns the outputs of the parts one below another, each times its inverse scale if there are any."""
    *starts, height = map(Count, itertools.accumulate(map(len, parts), initial=0))
    width, device = parts[0].shape[1], parts[0].device

    def launch(out: QuantOutput) -> None:
        arguments = tuple(parts), scales, tuple(starts), out, height, width, *tile.arguments
        stack_kernel(parts[0].get_device(), tile.programs(height, width), tile.options, *arguments)

    return produce(launch, tile.rows, Result(+height, width, dtype, device), spec)
