"""Weights that are stored in FP8, or in two halves."""

import torch
from torch import Tensor

from ottava._ops.twins.quantize import cast, dequantize
from ottava._records import Forms, Matrix, Want


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    return dequantize(weight).to(dtype)


def transpose(weight: Matrix) -> Matrix:
    """The same FP8 values by columns. Both sides are multiples of 16, and the scales are not by strips."""
    return Matrix(weight.data.t().contiguous(), transposed_scales(weight), weight.block)


def transposed_scales(weight: Matrix) -> Tensor | None:
    return weight.scales.t().contiguous() if weight.scales is not None and weight.block else weight.scales


def cast_halves(upper: Tensor, lower: Tensor, dtype: torch.dtype, want: Want) -> Forms:
    """`cast` of two matrices of one shape and dtype, one above the other."""
    return cast(torch.cat((upper, lower)), dtype, want)
