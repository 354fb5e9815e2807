"""Rounding to FP8, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.formats import E4M3, Cast, QuantFormat
from ottava._core.groups import GROUP_ROWS, taken
from ottava._core.operands import PREACT_GROUP, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.sizes import aligned
from ottava._core.specs import Dropout
from ottava._ops.interface import SumJobs
from ottava._ops.reference import microscaling
from ottava._ops.reference.amax import finite_amax, group_amaxes, infinity_to_nan, magnitudes, rounded, scale_for
from ottava._ops.reference.dropout import drop

_E4M3_CAST = Cast.to(QuantFormat(E4M3))


def cast(x: Tensor, dtype: torch.dtype, spec: OutputSpec, dropout: Dropout | None = None) -> Outputs:
    """Returns the outputs of `x`, after dropout if there is any."""
    if spec.cast is None and dropout is None:
        return Outputs.unquantized(
            x.to(dtype), spec, x.sum(0, keepdim=True, dtype=torch.float32) if spec.sums else None
        )
    return outputs_of(drop(x.float(), dropout) if dropout else x.float(), dtype, spec)


def sum_partials(jobs: SumJobs) -> list[Tensor]:
    """Returns the total of each matrix of partial sums."""
    return [partials.sum(0).to(dtype) for partials, dtype in jobs]


def outputs_of(result: Tensor, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    """Returns the outputs that `spec` asks for, of an FP32 result."""
    cast, sums = spec.cast, result.sum(0, keepdim=True) if spec.sums else None
    if cast is None:
        return Outputs.unquantized(result.to(dtype), spec, sums)
    if cast.format.is_microscaled:
        return microscaling.outputs_of(result, spec, cast)._replace(sums=sums)
    result = infinity_to_nan(result)
    amax = finite_amax(result)
    if cast.amax is not None:
        cast.amax.copy_(torch.maximum(cast.amax, amax))
    scale = scale_for(amax if cast.known_amax is None else cast.known_amax, cast) if cast.scale is None else cast.scale

    def quantized(x: Tensor, format: QuantFormat) -> Operand:
        if format.block is not None:
            return Operand(*_round_blocks(x, cast, *format.block), format)
        if format.per_row:
            return Operand(*_round_rows(x, cast), format, amax=amax)
        return Operand(rounded(x * scale, format.dtype), torch.stack((1 / scale, scale)), format)

    padding = aligned(len(result)) - len(result)
    columns = quantized(F.pad(result.t(), (0, padding)), cast.format.columnwise) if spec.columnwise else None
    return Outputs(quantized(result, cast.format) if spec.rowwise else None, columns, sums)


def grouped_outputs_of(result: Tensor, owners: Tensor, count: int, dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    """Returns the outputs of an FP32 grouped matrix, given the group of each row. Unused rows must be zeros."""
    cast, sums = spec.cast, result.unflatten(0, (-1, GROUP_ROWS)).sum(1) if spec.sums else None
    if cast is not None and cast.format.is_microscaled:
        return microscaling.outputs_of(result, spec, cast, owners, count)._replace(sums=sums)
    if cast is None or cast.format.block:  # No scaling block has rows of two groups.
        return outputs_of(result, dtype, spec._replace(sums=False))._replace(sums=sums)
    result = infinity_to_nan(result)
    amaxes = group_amaxes(result, owners, count)
    if cast.amax is not None and cast.amax.stride(0):  # Amaxes that are not wanted all go to one scratch value.
        cast.amax.copy_(torch.maximum(cast.amax, amaxes))
    scales = scale_for(amaxes if cast.known_amax is None else cast.known_amax, cast)
    if cast.scale is not None:
        scales = cast.scale.where(cast.scale != 1, scales)
    data, pairs = (
        rounded(result * taken(scales, owners)[:, None], cast.format.dtype),
        torch.stack((1 / scales, scales), 1),
    )
    rowwise = Operand(data, pairs, cast.format)
    if cast.format.per_row:
        rowwise = Operand(*_round_rows(result, cast), cast.format, amax=amaxes)
    columnwise = Operand(data.t().contiguous(), pairs, cast.format.columnwise) if spec.columnwise else None
    return Outputs(rowwise if spec.rowwise else None, columnwise, sums)


def dequantize(operand: Operand) -> Tensor:
    """Returns an operand's values in FP32."""
    operand = microscaling.unpack(operand) if operand.is_microscaled else operand
    data = operand.data.float()
    if operand.scales is None:
        return data
    if operand.block is None:
        return data * (operand.scales[:, None] if operand.per_row else operand.scales[0])
    height, width = operand.block
    return _spread(data, operand.scales.t() if height == 1 else operand.scales.repeat_interleave(height, 0), width)


def original_values(operand: Operand) -> Tensor:
    """Returns what `dequantize` does, without any Hadamard transform."""
    values = dequantize(operand)
    return microscaling.inverse_hadamard(values) if operand.format and operand.format.hadamard else values


def compress(x: Tensor, halves: int) -> SavedPreact:
    """Returns an activation's input in the compressed form. A gated one has two `halves`."""
    parts = [_round_blocks(part, _E4M3_CAST, 1, PREACT_GROUP) for part in infinity_to_nan(x).tensor_split(halves, 1)]
    data = torch.cat([part.view(torch.uint8) for part, _ in parts], 1).view(E4M3)
    return SavedPreact(data, torch.cat([scales for _, scales in parts]))


def compress_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` in E4M3 with a scale for each run of its last dimension, and the inverses of those scales."""
    return _round_rows(infinity_to_nan(x.float()), _E4M3_CAST)


def expand(preact: SavedPreact, halves: int) -> Tensor:
    """Returns the values of an activation's saved input in FP32."""
    if preact.scales is None:
        return preact.data.float()
    parts = zip(preact.data.float().tensor_split(halves, 1), preact.scales.tensor_split(halves), strict=True)
    return torch.cat([_spread(data, scales.t(), PREACT_GROUP) for data, scales in parts], 1)


def _spread(x: Tensor, by_row: Tensor, width: int) -> Tensor:
    """Returns `x` with each run of `width` elements in a row multiplied by its own factor."""
    return x * by_row[: len(x)].repeat_interleave(width, 1)[:, : x.shape[1]]


def _round_rows(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """Returns `x` rounded with a scale for each run of its last dimension, and the inverses of those scales."""
    scales = scale_for(magnitudes(x).amax(-1) if x.shape[-1] else x.new_zeros(x.shape[:-1]), cast)
    return rounded(x * scales[..., None], cast.format.dtype), 1 / scales


def _round_blocks(x: Tensor, cast: Cast, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns `x` rounded with a scale for each block of this size, and the inverses of those scales."""
    padded = F.pad(magnitudes(x), (0, -x.shape[1] % width, 0, -len(x) % height))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    scales = scale_for(blocks.amax((1, 3)), cast)
    data = rounded(_spread(x, scales.repeat_interleave(height, 0), width), cast.format.dtype)
    if height == 1:
        scales = F.pad(scales.t(), (0, aligned(len(x)) - len(x)), value=1.0)
    return data, (1 / scales).contiguous()
