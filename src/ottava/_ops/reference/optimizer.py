"""The `OptimizerOps` in plain PyTorch, one tensor at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.adam import EXP_AVG, EXP_AVG_SQ, MASTER, AdamStep, AdamTensors
from ottava._core.formats import Cast, QuantFormat
from ottava._ops.reference.amax import finite_amax, infinity_to_nan, scale_for


def adam(parameters: Sequence[AdamTensors], step: AdamStep) -> None:
    for own in parameters:
        p, m, v, grad = read(own, MASTER), read(own, EXP_AVG), read(own, EXP_AVG_SQ), own.grad.float()
        if not step.decoupled:
            grad = grad + step.weight_decay * p
        m, v = m + step.rate1 * (grad - m), v + step.rate2 * (grad * grad - v)
        update = m / step.correction1 / ((v / step.correction2).sqrt() + step.eps)
        p = p - step.lr * (update + step.weight_decay * p if step.decoupled else update)
        for index, values in enumerate((p, m, v)):
            write(own, index, values)
        if own.rounded is not None and own.master.dtype != torch.int16:
            own.rounded.copy_(p)


def read(own: AdamTensors, index: int) -> Tensor:
    """Returns the values of one of the three states in FP32."""
    state = own.states[index]
    if state.dtype == torch.int16:
        return ((own.rounded.view(torch.int16).int() << 16) + state).view(torch.float32)
    return state.float() if own.limits()[index] is None else state.float() / own.scales[index]


def write(own: AdamTensors, index: int, values: Tensor) -> None:
    """Stores FP32 values in one of the three states, with a new scale if it has one."""
    state, limit = own.states[index], own.limits()[index]
    if state.dtype == torch.int16:
        bits = values.masked_fill(values.isnan(), torch.nan).view(torch.int32)  # A carry would make a GPU's NaN zero.
        own.rounded.view(torch.int16).copy_((bits + 0x8000) >> 16)
        state.copy_(bits)
    elif limit is None:
        state.copy_(values)
    else:
        own.scales[index] = scale = next_scale(finite_amax(values), limit)
        scaled = infinity_to_nan(values) * scale
        state.copy_(
            scaled.clamp(min=smallest(state.dtype)).where(values > 0, scaled) if index == EXP_AVG_SQ else scaled
        )


def next_scale(amax: Tensor, limit: float) -> Tensor:
    """Returns the largest power of two that keeps `amax` within `limit`."""
    return scale_for(amax, Cast(QuantFormat(torch.float32, power_of_two=True), limit))


def smallest(dtype: torch.dtype) -> float:
    """Returns the smallest number above zero. A second moment is never rounded below it, because Adam divides by it."""
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
