"""The passes that make a grouped matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core.formats import BLOCK
from ottava._core.groups import Groups, padded_height
from ottava._core.operands import Outputs, OutputSpec, SavedPreact, required
from ottava._core.sizes import ceil_div
from ottava._core.specs import WeightedActivation
from ottava._core.tensors import joined
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.grouped import rows as kernels
from ottava._kernels.grouped.rows import GroupScales
from ottava._ops.cuda import tables
from ottava._ops.cuda.grouped.routing import take
from ottava._ops.cuda.outputs import (
    Result,
    Tile,
    new_compressed_preact,
    new_quantized,
    new_sums,
    produce,
    quantized_outputs,
    tile_for,
)
from ottava._runtime.launch import Const, Count, Kernel, Options


def gather(x: Tensor, groups: Groups, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    result, arguments = Result(groups.height, x.shape[1], dtype, x.device), (x, groups, Count(groups.places.shape[1]))
    return _produce(kernels.gather_kernel, lambda _: arguments, _tile(spec), result, groups.num_groups, spec)


def cast_groups(parts: Sequence[Tensor], count: int, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    offsets = tables.offsets(parts) if len(parts) > 1 else None
    first, rows = joined(parts) if offsets is None else parts[0], len(parts) * len(parts[0]) // count
    result = Result(count * padded_height(rows), first.shape[1], dtype, first.device)
    return _produce(kernels.cast_groups_kernel, lambda _: (first, offsets, rows), _tile(spec), result, count, spec)


def activate(
    preact: SavedPreact, f: WeightedActivation, groups: Groups, dtype: torch.dtype, spec: OutputSpec, save: bool
) -> tuple[Outputs, SavedPreact | None]:
    (height, width), device, gated = preact.data.shape, preact.data.device, f.activation.gated
    copy = new_compressed_preact(height, width // f.halves, f.halves, device) if save else None

    def arguments(is_last: bool) -> tuple[Any, ...]:
        return preact, copy if is_last else None, *_described(f, dtype), groups

    result, tile = Result(height, width // (1 + gated), dtype, device), _tile(spec, gated)
    return _produce(kernels.weighted_activation_kernel, arguments, tile, result, groups.num_groups, spec), copy


def activate_backward(
    grad: Tensor, preact: SavedPreact, f: WeightedActivation, groups: Groups, spec: OutputSpec
) -> tuple[Outputs, Tensor]:
    (height, width), dtype, tile = grad.shape, grad.dtype, _tile(spec, f.activation.gated)
    tile = tile._replace(options=Options(num_warps=8))  # With four, a thread would need most of the registers.
    if spec.block and f.halves == 2 and width % BLOCK:  # A block would straddle the halves.
        plain, for_weights = activate_backward(grad, preact, f, groups, OutputSpec())
        rows = torch.arange(height, dtype=torch.int32, device=grad.device)
        in_place = groups._replace(sources=rows, places=rows[:, None])
        return gather(required(plain.rowwise).data, in_place, dtype, spec), for_weights
    if spec.block and f.interleaved:
        tile = tile._replace(columns=Const(BLOCK // 2))  # Its result is twice as wide.
    sums = torch.empty(ceil_div(width, tile.columns), height, dtype=torch.float32, device=grad.device)

    def arguments(is_last: bool) -> tuple[Any, ...]:
        return grad, preact, *_described(f, dtype), sums if is_last else None, groups

    kernel = kernels.weighted_activation_backward_kernel
    result = Result(height, preact.data.shape[1], dtype, grad.device)
    outputs = _produce(kernel, arguments, tile, result, groups.num_groups, spec, width)
    return outputs, take(sums.sum(0), groups.places.flatten()).view(groups.places.shape)


def _described(f: WeightedActivation, dtype: torch.dtype) -> tuple[Any, ...]:
    return f.activation, f.interleaved, dtype == torch.bfloat16, f.weights


def _stride(vector: Tensor | None) -> Count:
    return Count(0 if vector is None else vector.stride(0))


def _tile(spec: OutputSpec, halved: bool = False) -> Tile:
    tile = tile_for(spec.cast, halved)
    return tile._replace(options=tile.options._replace(gluon=False))


def _produce(
    kernel: Kernel,
    arguments: Callable[[bool], tuple[Any, ...]],
    tile: Tile,
    result: Result,
    count: int,
    spec: OutputSpec,
    width: int | None = None,
) -> Outputs:
    """Returns the outputs of a grouped matrix that `kernel` makes, after a first launch if that must find amaxes.

    `arguments` gives the kernel's own, and is told whether the launch is the last. `width` is that which the tiles
    cover, if it is not the result's.
    """
    (height, _, _, device), cast, width = result, spec.cast, width or result.width
    delayed = None if cast is None else cast.scale

    def launch(out: QuantOutput, is_last: bool = True) -> None:
        scales = GroupScales(Count(count), _stride(out.amax), _stride(delayed), delayed)
        shared = out, scales, height, width, tile.rows, tile.columns
        index = -1 if device.index is None else device.index
        kernel(index, tile.programs(height, width), tile.options, *arguments(is_last), *shared)

    if cast is None or cast.format.block:
        return produce(launch, tile.rows, result, spec, groups=count)
    amaxes = cast.known_amax
    row_amaxes = torch.zeros(height, dtype=torch.float32, device=device) if cast.format.per_row else None
    if amaxes is None:
        amaxes = torch.zeros(count, dtype=torch.float32, device=device)
        launch(QuantOutput(amax=amaxes, row_amaxes=row_amaxes), is_last=False)
    out = new_quantized(result, spec, cast, new_sums(height, result.width, tile.rows, device) if spec.sums else None)
    pairs = torch.empty(count, 2, dtype=torch.float32, device=device)
    launch(out := out._replace(source=amaxes, row_amaxes=row_amaxes, tensor_scales=pairs))
    return quantized_outputs(out, cast.format, amaxes)
