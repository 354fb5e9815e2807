"""The activations and their derivatives."""

import math

import torch
from torch import Tensor

from ottava._core.specs import Activation

_GELU_1 = 2 * math.sqrt(2 / math.pi)
_GELU_3 = 0.044715 * _GELU_1


def _value_and_slope(f: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    if f.function == "relu":
        return x.relu(), (x > 0).float()
    if f.function == "srelu":
        return x.relu().square(), 2 * x.relu()
    if f.function == "sigmoid":
        return x.sigmoid(), x.sigmoid() * (-x).sigmoid()
    linear, cubic = (_GELU_1, _GELU_3) if f.function == "gelu" else (f.alpha, 0.0)
    gate = (x * (linear + cubic * x * x)).sigmoid()
    return x * gate, gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x)


def _halves(f: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    a, b = x.tensor_split(2, 1)
    return (a, b) if f.limit is None else (a.clamp(max=f.limit), b.clamp(-f.limit, f.limit) + f.offset)


def as_halves(x: Tensor) -> Tensor:
    """Returns `[a | b]`, given rows in which the two inputs of a gate alternate."""
    return x.unflatten(1, (-1, 2)).mT.flatten(1)


def apply(f: Activation, x: Tensor) -> Tensor:
    if not f.gated:
        return _value_and_slope(f, x)[0]
    a, b = _halves(f, x)
    return _value_and_slope(f, a)[0] * b


def backward(f: Activation, x: Tensor, grad: Tensor) -> Tensor:
    if not f.gated:
        return grad * _value_and_slope(f, x)[1]
    a, b = _halves(f, x)
    value, slope = _value_and_slope(f, a)
    result = torch.cat((grad * b * slope, grad * value), 1)
    if f.limit is None:
        return result
    a, b = x.tensor_split(2, 1)
    return result.masked_fill(torch.cat((a, b.abs()), 1) > f.limit, 0.0)
