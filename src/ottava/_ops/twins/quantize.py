"""Rounding to FP8, and back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._ops.twins.dropout import drop
from ottava._records import BLOCK, E4M3, STASH_GROUP, Cast, Dropout, Forms, Matrix, Stash, Want, aligned

Jobs = Sequence[tuple[Tensor, torch.dtype]]  # Partial sums, and the dtype of their total.
_E4M3_CAST = Cast(E4M3, 448.0)


def cast(x: Tensor, dtype: torch.dtype, want: Want, dropout: Dropout | None = None) -> Forms:
    """`x [tokens, width]`, after dropout, in the wanted forms. `dtype` is that of high precision."""
    if want.cast is None and dropout is None:
        return Forms.plain(x.to(dtype), want, x.sum(0, keepdim=True, dtype=torch.float32) if want.sums else None)
    return deliver(drop(x.float(), dropout) if dropout else x.float(), dtype, want)


def sum_partials(jobs: Jobs) -> list[Tensor]:
    """Add up the rows of each matrix of partial sums."""
    return [partials.sum(0).to(dtype) for partials, dtype in jobs]


def deliver(result: Tensor, dtype: torch.dtype, want: Want) -> Forms:
    """An FP32 result in the wanted forms."""
    how, sums = want.cast, result.sum(0, keepdim=True) if want.sums else None
    if how is None:
        return Forms.plain(result.to(dtype), want, sums)
    result = _infinity_to_nan(result)
    amax = _magnitudes(result).amax() if result.numel() else result.new_zeros(())
    if how.amax is not None:
        how.amax.copy_(torch.maximum(how.amax, amax))
    scale = scale_for(amax, how) if how.scale is None else how.scale

    def quantized(x: Tensor) -> Matrix:
        if how.block:
            return Matrix(*_round_blocks(x, how, BLOCK if how.block == 2 else 1, BLOCK), how.block)
        return Matrix(_round(x * scale, how.dtype), torch.stack((1 / scale, scale)))

    padding = aligned(len(result)) - len(result)
    columns = quantized(F.pad(result.t(), (0, padding))) if want.columns else None
    return Forms(quantized(result) if want.rows else None, columns, sums)


def scale_for(amax: Tensor, how: Cast) -> Tensor:
    amax = amax.clamp(min=how.epsilon)
    # A number over a tensor would be computed as a product with the reciprocal, which rounds twice.
    scale = (torch.full_like(amax, how.limit) / amax).clamp(max=torch.finfo(torch.float32).max)
    if how.power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(amax > 0, scale, 1.0)


def dequantize(matrix: Matrix) -> Tensor:
    data = matrix.data.float()
    if matrix.scales is None:
        return data
    if matrix.block == 0:
        return data * matrix.scales[0]
    by_row = matrix.scales.t() if matrix.block == 1 else matrix.scales.repeat_interleave(BLOCK, 0)
    return _spread(data, by_row, BLOCK)


def compress(x: Tensor, halves: int) -> Stash:
    parts = [_round_blocks(part, _E4M3_CAST, 1, STASH_GROUP) for part in _infinity_to_nan(x).tensor_split(halves, 1)]
    data = torch.cat([part.view(torch.uint8) for part, _ in parts], 1).view(_E4M3_CAST.dtype)
    return Stash(data, torch.cat([scales for _, scales in parts]))


def compress_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in E4M3 with a scale for each run of its last dimension, and the inverses of those."""
    x = _infinity_to_nan(x.float())
    scales = scale_for(_magnitudes(x).amax(-1), _E4M3_CAST)
    return _round(x * scales[..., None], _E4M3_CAST.dtype), 1 / scales


def expand(stash: Stash, halves: int) -> Tensor:
    if stash.scales is None:
        return stash.data.float()
    parts = zip(stash.data.float().tensor_split(halves, 1), stash.scales.tensor_split(halves), strict=True)
    return torch.cat([_spread(data, scales.t(), STASH_GROUP) for data, scales in parts], 1)


def _infinity_to_nan(x: Tensor) -> Tensor:
    return x * 0 + x


def _magnitudes(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0.0)


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype, memory_format=torch.contiguous_format)


def _spread(x: Tensor, by_row: Tensor, width: int) -> Tensor:
    """Multiply each run of `width` elements in a row by its own factor."""
    return x * by_row[: len(x)].repeat_interleave(width, 1)[:, : x.shape[1]]


def _round_blocks(x: Tensor, how: Cast, height: int, width: int) -> tuple[Tensor, Tensor]:
    padded = F.pad(_magnitudes(x), (0, -x.shape[1] % width, 0, -len(x) % height))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    scales = scale_for(blocks.amax((1, 3)), how)
    data = _round(_spread(x, scales.repeat_interleave(height, 0), width), how.dtype)
    if height == 1:
        scales = F.pad(scales.t(), (0, aligned(len(x)) - len(x)), value=1.0)
    return data, (1 / scales).contiguous()
