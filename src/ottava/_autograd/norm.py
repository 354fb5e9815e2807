"""A norm on its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ottava import _ops
from ottava._autograd import saving, second_order, steps
from ottava._autograd.steps import NormOptions
from ottava._records import Norm, Want


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: NormOptions, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.options, ctx.ops = options, _ops.select(x)
        ctx.dtypes = steps.gradient_dtypes(weight, bias, differentiable=True)
        x, weight, bias = steps.admitted(ctx.ops, (x, weight, bias))
        source = steps.as_matrix(x)
        forms, stats = ctx.ops.normalize(source, steps.norm_of(options, weight, bias), Want())
        saving.save(ctx, (source, weight, bias, stats))
        return steps.as_output(forms.rows.data, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if second_order.is_needed(ctx, grad):
            x, formula = second_order.saved_tensors(ctx)[0].view(grad.shape), partial(_plain, ctx.options)
            return None, *second_order.gradients(ctx, formula, x, grad)
        grad, x, weight, bias, stats = steps.begin_backward(ctx, ctx.ops, [grad])
        norm = steps.norm_of(ctx.options, weight, bias)
        dx, *sums = ctx.ops.normalize_backward(steps.as_matrix(grad), x, norm, stats, None)
        jobs = steps.sums_to_finish(sums, ctx.dtypes)
        return None, dx.view(grad.shape), *steps.spread(ctx.ops.sum_partials(jobs) if jobs else [], sums, ctx.dtypes)


def _plain(options: NormOptions, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = x.float()
    centered = wide - wide.mean(-1, keepdim=True) if options.centered else wide
    gain = weight.float() + options.zero_centered_gamma
    y = centered * (centered.square().mean(-1, keepdim=True) + options.eps).rsqrt() * gain
    return (y if bias is None else y + bias).to(x.dtype)


def normalize(x: Tensor, norm: Norm | None, twice: bool = False) -> Tensor:
    """Returns the normalized `x`. With `twice` it has a second derivative."""
    if norm is None:
        return x
    y = _Normalize.apply(NormOptions(*norm[2:]), x, norm.weight, norm.bias)
    return second_order.allow(y, x, norm.weight, norm.bias) if twice else y


def split_norm(norm: Norm | None) -> tuple[NormOptions | None, Tensor | None, Tensor | None]:
    """Autograd sees only the tensors that are arguments in their own right."""
    return (None, None, None) if norm is None else (NormOptions(*norm[2:]), norm.weight, norm.bias)
