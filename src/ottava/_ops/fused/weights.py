"""Weights that are stored in FP8, or in several parts."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ottava import _device
from ottava._kernels.epilogue import Epilogue
from ottava._kernels.launch import Count
from ottava._kernels.sink import Sink
from ottava._kernels.weights import stack_kernel, widen_kernel
from ottava._ops import twins
from ottava._ops.fused.outputs import Result, produce, tile_for
from ottava._ops.fused.tiles import cast, run_epilogue
from ottava._ops.twins.weights import transposed_scales
from ottava._records import Forms, Matrix, Stash, Want
from ottava._torch_internals import no_autocast


def reads_fp8(data: Tensor) -> bool:
    if reason := _device.path(data.device).no_fp8:
        _device.warn_once(f"FP8 weights are widened in plain PyTorch on every call, which is slow, because {reason}.")
    return not reason


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    data, tile = weight.data, tile_for(None)
    if not reads_fp8(data):
        return twins.widen(weight, dtype)
    (height, width), result = data.shape, torch.empty(data.shape, dtype=dtype, device=data.device)
    arguments = data, weight.scales, result, Count(height), width, bool(weight.block), *tile.arguments
    widen_kernel(data.get_device(), tile.programs(height, width), tile.options, *arguments)
    return result


def transpose(weight: Matrix) -> Matrix:
    columns = torch.empty(weight.data.shape[::-1], dtype=weight.data.dtype, device=weight.data.device)
    run_epilogue(tile_for(None), Stash(weight.data), Epilogue(), Sink(columns=columns, scaling="given"))
    return Matrix(columns, transposed_scales(weight), weight.block)


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, want: Want) -> Forms:
    first, tile = parts[0], tile_for(want.cast)
    *starts, height = map(Count, itertools.accumulate(map(len, parts), initial=0))
    width = first.shape[1]
    mixed = any(part.dtype != first.dtype for part in parts)
    if mixed or any(start % tile.rows for start in starts):
        with no_autocast():
            return cast(torch.cat([part.float() for part in parts] if mixed else list(parts)), dtype, want)

    def launch(sink: Sink) -> None:
        arguments = tuple(parts), tuple(starts), sink, height, width, *tile.arguments
        stack_kernel(first.get_device(), tile.programs(height, width), tile.options, *arguments)

    return produce(launch, tile.rows, Result(+height, width, dtype, first.device), want)
