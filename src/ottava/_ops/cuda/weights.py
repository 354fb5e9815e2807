"""Weights that are stored in FP8, or in several parts."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.operands import Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.torch_internals import no_autocast
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.weights import stack_kernel, widen_kernel
from ottava._ops import reference
from ottava._ops.cuda.elementwise import cast, launch_epilogue
from ottava._ops.cuda.outputs import Result, produce, tile_for
from ottava._ops.reference.weights import with_transposed_data
from ottava._runtime import hardware
from ottava._runtime.launch import Count


def reads_fp8(data: Tensor) -> bool:
    """Returns whether the kernels can read FP8 on the device of `data`, and warns if they cannot."""
    if reason := hardware.path(data.device).no_fp8:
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


def transpose(weight: Operand) -> Operand:
    columns = torch.empty(weight.data.shape[::-1], dtype=weight.data.dtype, device=weight.data.device)
    launch_epilogue(
        tile_for(None), SavedPreact(weight.data), Epilogue(), QuantOutput(columnwise=columns, scaling="scale")
    )
    return with_transposed_data(weight, columns)


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    first, tile = parts[0], tile_for(spec.cast)
    *starts, height = map(Count, itertools.accumulate(map(len, parts), initial=0))
    width = first.shape[1]
    mixed = any(part.dtype != first.dtype for part in parts)
    if mixed or any(start % tile.rows for start in starts):
        with no_autocast():
            return cast(torch.cat([part.float() for part in parts] if mixed else list(parts)), dtype, spec)

    def launch(out: QuantOutput) -> None:
        arguments = tuple(parts), tuple(starts), out, height, width, *tile.arguments
        stack_kernel(first.get_device(), tile.programs(height, width), tile.options, *arguments)

    return produce(launch, tile.rows, Result(+height, width, dtype, first.device), spec)
