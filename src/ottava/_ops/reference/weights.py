"""Weights that are stored in FP8, or in several parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.operands import Operand, Outputs, OutputSpec
from ottava._core.torch_internals import no_autocast
from ottava._ops.reference.quantize import cast, dequantize


def widen(weight: Operand, dtype: torch.dtype) -> Tensor:
    return dequantize(weight).to(dtype)


def transpose(weight: Operand) -> Operand:
    return with_transposed_data(weight, weight.data.t().contiguous())


def with_transposed_data(weight: Operand, data: Tensor) -> Operand:
    """Returns the columnwise operand of a stored weight, given its transposed elements."""
    scales = weight.scales.t().contiguous() if weight.scales is not None and weight.block else weight.scales
    return Operand(data, scales, weight.format)


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    """Returns the outputs of the matrix that has these parts one below another."""
    with no_autocast():  # On a CPU it refuses to join tensors of the other 16-bit type.
        return cast(torch.cat(list(parts)), dtype, spec)
