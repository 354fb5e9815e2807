"""A norm on its own."""

from typing import Any

import torch
from torch import Tensor

from ottava import _ops
from ottava._autograd import steps
from ottava._autograd.steps import NormOptions
from ottava._records import Norm, Want


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: NormOptions, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.options, ctx.ops, source = options, _ops.select(x), steps.as_matrix(x)
        ctx.dtypes = steps.gradient_dtypes(weight, bias, differentiable=True)
        forms, stats = ctx.ops.normalize(source, steps.norm_of(options, weight, bias), Want())
        ctx.save_for_backward(source, weight, bias, stats)
        return steps.as_output(forms.rows.data, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, stats = steps.begin_backward(ctx)
        norm = steps.norm_of(ctx.options, weight, bias)
        dx, *sums = ctx.ops.normalize_backward(steps.as_matrix(grad), x, norm, stats, None)
        jobs = steps.sums_to_finish(sums, ctx.dtypes)
        return None, dx.view(grad.shape), *steps.spread(ctx.ops.sum_partials(jobs) if jobs else [], sums, ctx.dtypes)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else _Normalize.apply(NormOptions(*norm[2:]), x, norm.weight, norm.bias)


def split_norm(norm: Norm | None) -> tuple[NormOptions | None, Tensor | None, Tensor | None]:
    """Autograd sees only the tensors that are arguments in their own right."""
    return (None, None, None) if norm is None else (NormOptions(*norm[2:]), norm.weight, norm.bias)
