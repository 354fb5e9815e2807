"""Weights that are stored in FP8, or in several parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._ops.twins.quantize import cast, dequantize
from ottava._records import Forms, Matrix, Want
from ottava._torch_internals import no_autocast


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    return dequantize(weight).to(dtype)


def transpose(weight: Matrix) -> Matrix:
    """The same FP8 values by columns. Both sides are multiples of 16, and the scales are not by strips."""
    return Matrix(weight.data.t().contiguous(), transposed_scales(weight), weight.block)


def transposed_scales(weight: Matrix) -> Tensor | None:
    return weight.scales.t().contiguous() if weight.scales is not None and weight.block else weight.scales


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, want: Want) -> Forms:
    """`cast` of matrices of one width, each below the one before."""
    with no_autocast():  # On a CPU it refuses to join tensors of the other 16-bit type.
        return cast(torch.cat(list(parts)), dtype, want)
