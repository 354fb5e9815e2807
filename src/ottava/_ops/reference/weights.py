"""Weights that are stored in FP8, or in several parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.formats import Cast
from ottava._core.operands import Operand, Outputs, OutputSpec, required
from ottava._core.torch_internals import no_autocast
from ottava._ops.reference.quantize import cast, dequantize


def widen(weight: Operand, dtype: torch.dtype) -> Tensor:
    return dequantize(weight).to(dtype)


def transpose(operand: Operand) -> Operand:
    return with_transposed_data(operand, operand.data.t().contiguous())


def with_transposed_data(weight: Operand, data: Tensor) -> Operand:
    """Returns the columnwise operand of a stored weight, given its transposed elements."""
    scales = weight.scales.t().contiguous() if weight.scales is not None and weight.block else weight.scales
    return Operand(data, scales, weight.format)


def join_stored(parts: Sequence[Operand]) -> Operand:
    """Returns stored weights one below another, with the smallest of their scales."""
    values = torch.cat([dequantize(part) for part in parts])
    return required(cast(values, values.dtype, common_spec(parts)).rowwise)


def common_spec(parts: Sequence[Operand]) -> OutputSpec:
    """Returns the spec that gives stored weights the smallest of their scales."""
    inverses, format = [part.scales for part in parts if part.scales is not None], parts[0].format
    assert format is not None
    return OutputSpec(Cast.to(format).with_state(scale=torch.cat(inverses).amax().reciprocal()))


def cast_stacked(parts: Sequence[Tensor], dtype: torch.dtype, spec: OutputSpec) -> Outputs:
    """Returns the outputs of the matrix that has these parts one below another."""
    with no_autocast():  # On a CPU it refuses to join tensors of the other 16-bit type.
        return cast(torch.cat(list(parts)), dtype, spec)
