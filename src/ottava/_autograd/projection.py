"""[norm], GEMM, then either dropout and a residual, or the split into attention's heads."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._autograd import steps
from ottava._autograd.norm import normalize, split_norm
from ottava._autograd.padding import needs_padding, padded
from ottava._autograd.steps import Kept, NormOptions
from ottava._ops import Ops, twins
from ottava._records import Dropout, Heads, Norm, Rotary
from ottava._scaling.plan import Plan


class _Spec(NamedTuple):
    ops: Ops
    plan: Plan
    differentiable: bool
    norm: NormOptions | None
    temporary_weight: bool
    dropout: Dropout | None = None
    heads: Heads | None = None
    rotary: Rotary | None = None


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        spec: _Spec,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor | tuple[Tensor, ...]:
        ops, (plan,), lean = spec.ops, spec.plan.gemms, spec.plan.lean
        dtypes = steps.gradient_dtypes(spec.differentiable, x, gamma, beta, weight, bias)
        source, norm = steps.as_matrix(x), steps.norm_of(spec.norm, gamma, beta)
        a, kept_input, stats = steps.input_rows(ops, plan, source, norm, dtypes[3] is not None, lean)
        b, kept_weight = steps.weight_rows(ops, plan, weight, source, any(dtypes[:3]), lean, spec.temporary_weight)
        residual = None if residual is None else steps.as_matrix(residual)
        bias = None if bias is None else bias.contiguous()
        y = ops.gemm(a, b, x.dtype, plan.accumulation.fprop, bias, spec.dropout, residual)

        ctx.spec, ctx.dtypes, ctx.shape = spec, dtypes, x.shape
        ctx.save_for_backward(gamma, beta, stats, *kept_input, *kept_weight)
        y = steps.reshaped(y, (*x.shape[:-1], weight.shape[0]))
        return y if spec.heads is None else (*ops.split_heads(y, spec.heads, spec.rotary), x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gamma, beta, stats, *kept = steps.begin_backward(ctx)
        spec, (x_dtype, gamma_dtype, beta_dtype, weight_dtype, bias_dtype) = ctx.spec, ctx.dtypes
        ops, (plan,), dtype = spec.ops, spec.plan.gemms, grads[0].dtype
        kept_input, kept_weight, norm = Kept(*kept[:3]), Kept(*kept[3:]), steps.norm_of(spec.norm, gamma, beta)
        for_dgrad = any(ctx.dtypes[:3])

        want = steps.want_gradient(plan, for_dgrad, weight_dtype is not None, bias_dtype is not None)
        if spec.heads is None:
            grad, bypass = ops.cast(steps.as_matrix(grads[0]), dtype, want, spec.dropout), None
        else:
            grad, bypass = ops.merge_heads(*grads[:3], spec.heads, spec.rotary, want), steps.as_matrix(grads[3])

        dx = weight_grad = gamma_sums = beta_sums = None
        if weight_dtype is not None:
            columns = steps.input_columns(ops, plan, kept_input, norm, stats)
            weight_grad = steps.wgrad(ops, plan, grad.columns, columns, weight_dtype)
            del columns
        if for_dgrad:
            dx = steps.dgrad(ops, plan, grad.rows, kept_weight, dtype)
            if norm is not None:
                dx, gamma_sums, beta_sums = ops.normalize_backward(dx, kept_input.source, norm, stats, bypass)
            elif bypass is not None:
                dx += bypass
        gamma_grad, beta_grad, bias_grad = steps.vector_gradients(
            ops, (gamma_sums, beta_sums, grad.sums), (gamma_dtype, beta_dtype, bias_dtype)
        )
        dx = None if dx is None or x_dtype is None else dx.view(ctx.shape)
        return None, dx, gamma_grad, beta_grad, weight_grad, bias_grad, grads[0] if ctx.needs_input_grad[6] else None


def project(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor | None,
    temporary_weight: bool = False,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(linear(norm(x)))`"""
    if needs_padding(plan, x, *weight.shape):
        x, bias = padded(normalize(x, norm)), None if bias is None else padded(bias)
        y = F.dropout(project(plan, x, None, padded(weight, 2), bias, True)[..., : len(weight)], dropout)
        return y.contiguous() if residual is None else residual + y
    options, gamma, beta = split_norm(norm)
    ops = _ops.select(x, plan.emulate or weight.numel() == 0)
    spec = _Spec(ops, plan, torch.is_grad_enabled(), options, temporary_weight, steps.new_dropout(dropout, x.device))
    return _Projection.apply(spec, x, gamma, beta, weight, bias, residual)


def project_heads(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor | None,
    temporary_weight: bool,
    heads: Heads,
    rotary: Rotary | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values `[batch, heads, sequence, dim]`, and then `x`.

    Take the residual from that last result, and its gradient is added inside the norm's backward kernel.
    """
    learned_angles = rotary is not None and (rotary.query.requires_grad or rotary.key.requires_grad)
    if learned_angles or needs_padding(plan, x, *weight.shape):
        return *twins.split_heads(project(plan, x, norm, weight, bias, temporary_weight), heads, rotary), x
    options, gamma, beta = split_norm(norm)
    ops = _ops.select(x, plan.emulate)
    spec = _Spec(ops, plan, torch.is_grad_enabled(), options, temporary_weight, None, heads, rotary)
    return _Projection.apply(spec, x, gamma, beta, weight, bias, None)
