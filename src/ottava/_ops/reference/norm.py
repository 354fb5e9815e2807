"""LayerNorm and RMSNorm over the rows of a matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.operands import Outputs, OutputSpec
from ottava._core.sizes import aligned
from ottava._core.specs import Norm
from ottava._ops.interface import SumJobs
from ottava._ops.reference.quantize import outputs_of, sum_partials


def norm_of(x: Tensor, norm: Norm) -> Tensor:
    """Returns the norm of the last dimension of `x` in FP32. It is differentiable."""
    rows = x.reshape(-1, x.shape[-1])
    return _normalized(rows, norm, _statistics(rows, norm)).view(x.shape)


def normalize(x: Tensor, norm: Norm, spec: OutputSpec) -> tuple[Outputs, Tensor]:
    """Returns the outputs of `norm(x)`, and its statistics."""
    stats = _statistics(x, norm)
    return renormalize(x, norm, stats, spec), stats


def renormalize(x: Tensor, norm: Norm, stats: Tensor, spec: OutputSpec) -> Outputs:
    """Returns any outputs of `norm(x)` from its statistics."""
    return outputs_of(_normalized(x, norm, stats), x.dtype, spec)


def renormalize_and_sum(
    x: Tensor, norm: Norm, stats: Tensor, spec: OutputSpec, jobs: SumJobs
) -> tuple[Outputs, list[Tensor]]:
    return renormalize(x, norm, stats, spec), sum_partials(jobs)


def normalize_backward(
    grad: Tensor, x: Tensor, norm: Norm, stats: Tensor, residual_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradient of `x` plus `residual_grad`, and partial sums of the parameters' gradients."""
    unit, dy = _standardized(x, norm, stats), grad.float()
    scaled = dy * _gain(norm)
    dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if norm.centered:
        dx -= scaled.mean(1, keepdim=True)
    dx *= stats[0, : len(x), None]
    if residual_grad is not None:
        dx += residual_grad
    return dx.to(x.dtype), (dy * unit).sum(0, keepdim=True), None if norm.bias is None else dy.sum(0, keepdim=True)


def _statistics(x: Tensor, norm: Norm) -> Tensor:
    values = x.float()
    mean = values.mean(1) if norm.centered else values.new_zeros(len(x))
    reciprocal = ((values - mean[:, None]).square().mean(1) + norm.eps).rsqrt()
    return F.pad(torch.stack((reciprocal, mean)), (0, aligned(len(x)) - len(x)))


def _normalized(x: Tensor, norm: Norm, stats: Tensor) -> Tensor:
    y = _standardized(x, norm, stats) * _gain(norm)
    return y if norm.bias is None else y + norm.bias


def _standardized(x: Tensor, norm: Norm, stats: Tensor) -> Tensor:
    reciprocal, mean = stats[:, : len(x), None]
    return (x.float() - mean if norm.centered else x.float()) * reciprocal


def _gain(norm: Norm) -> Tensor:
    return norm.weight.float() + 1 if norm.zero_centered_gamma else norm.weight.float()
