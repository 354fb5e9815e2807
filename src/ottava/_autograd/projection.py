"""[norm], GEMM, then either dropout and a residual, or the split into attention's heads."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._autograd import steps, weights
from ottava._autograd.norm import normalize, split_norm
from ottava._autograd.padding import needs_padding, padded
from ottava._autograd.running import for_backward, is_small, run
from ottava._autograd.steps import Kept, NormOptions
from ottava._autograd.weights import Weight
from ottava._ops import Ops, twins
from ottava._records import Heads, Norm, Rotary, Want
from ottava._scaling.plan import GemmPlan, Plan


class _Gradients(NamedTuple):
    """The dtype of each gradient, or None if it is not needed."""

    x: Any
    gamma: Any
    beta: Any
    weight: Any
    bias: Any

    @property
    def before_gemm(self) -> bool:
        return any(self[:3])


class _Spec(NamedTuple):
    ops: Ops
    small: bool
    lean: bool
    needs: _Gradients
    norm: NormOptions | None
    temporary_weight: bool
    transposed_weight: bool
    dropout: float
    heads: Heads | None
    rotates_pairs: bool

    def rotary(self, query: Tensor | None, key: Tensor | None) -> Rotary | None:
        return None if query is None or key is None else Rotary(query, key, self.rotates_pairs)


def _forward(spec: _Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    """What to keep for backward, which is seven tensors, and then the results."""
    x, gamma, beta, data, bias, residual, seed, *angles, scales = tensors
    ops, (plan,), needs, weight = spec.ops, gemms, spec.needs, Weight(data, scales)
    source, norm = steps.as_matrix(x), steps.norm_of(spec.norm, gamma, beta)
    a, kept_input, stats = steps.input_rows(ops, plan, source, norm, needs.weight is not None, spec.lean)
    b, kept_weight = weights.weight_rows(ops, plan, weight, source, needs.before_gemm, spec.lean, spec.temporary_weight)
    residual = None if residual is None else steps.as_matrix(residual)
    bias = None if bias is None else bias.contiguous()
    y = ops.gemm(a, b, x.dtype, plan.accumulation.fprop, bias, steps.dropout_of(seed, spec.dropout), residual)
    if spec.heads is None:
        return stats, *kept_input, *kept_weight, y
    packed = y.view(*x.shape[:-1], spec.heads.width)
    return stats, *kept_input, *kept_weight, *ops.split_heads(packed, spec.heads, spec.rotary(*angles))


def _backward(spec: _Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    *grads, gamma, beta, seed, query_angles, key_angles, stats = tensors[:-6]
    kept_input, kept_weight = Kept(*tensors[-6:-3]), Kept(*tensors[-3:])
    ops, (plan,), needs, dtype = spec.ops, gemms, spec.needs, grads[0].dtype
    norm = steps.norm_of(spec.norm, gamma, beta)
    want = steps.want_gradient(plan, needs.before_gemm, needs.weight is not None, needs.bias is not None)
    if spec.heads is None:
        dropout, bypass = steps.dropout_of(seed, spec.dropout), None
        grad = steps.output_gradient(ops, plan, steps.as_matrix(grads[0]), want, dropout)
    else:
        parts = *grads[:3], spec.heads, spec.rotary(query_angles, key_angles)
        grad, bypass = ops.merge_heads(*parts, want), steps.as_matrix(grads[3])
        if plan.watch is not None:
            plan.watch("grad", grad, lambda: ops.merge_heads(*parts, Want()))

    dx = weight_grad = gamma_sums = beta_sums = None
    if needs.weight is not None:
        columns = steps.input_columns(ops, plan, kept_input, norm, stats)
        weight_grad = weights.wgrad(ops, plan, grad.columns, columns, needs.weight, spec.transposed_weight)
        del columns
    if needs.before_gemm:
        dx = weights.dgrad(ops, plan, grad.rows, kept_weight, dtype)
        if norm is not None:
            dx, gamma_sums, beta_sums = ops.normalize_backward(dx, kept_input.source, norm, stats, bypass)
        elif bypass is not None:
            dx += bypass
    gamma_grad, beta_grad, bias_grad = steps.vector_gradients(
        ops, (gamma_sums, beta_sums, grad.sums), (needs.gamma, needs.beta, needs.bias)
    )
    return dx if needs.x else None, gamma_grad, beta_grad, weight_grad, bias_grad


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: _Spec, gemm: GemmPlan, *tensors: Any) -> Tensor | tuple[Tensor, ...]:
        x, gamma, beta, weight = tensors[:4]
        data, scales = weights.unpacked(weight)
        made = run(_forward, spec, (gemm,), [x, gamma, beta, data, *tensors[4:], scales])
        ctx.spec, ctx.gemm, ctx.shape = spec, gemm, x.shape
        ctx.save_for_backward(gamma, beta, *tensors[6:], *made[:7])
        return steps.as_output(made[7], (*x.shape[:-1], weight.shape[0])) if spec.heads is None else (*made[7:], x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, gemm = [*grads, *steps.begin_backward(ctx)], for_backward(ctx.gemm, any(ctx.spec.needs[:4]))
        dx, *parameter_grads = run(_backward, ctx.spec, (gemm,), tensors)
        if ctx.gemm.main_grad is not None:
            parameter_grads[2] = ctx.gemm.main_grad.take(parameter_grads[2])
        dx, residual_grad = None if dx is None else dx.view(*ctx.shape), grads[0] if ctx.needs_input_grad[7] else None
        return None, None, dx, *parameter_grads, residual_grad, None, None, None


def _apply(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor | None,
    temporary_weight: bool,
    dropout: float = 0.0,
    residual: Tensor | None = None,
    heads: Heads | None = None,
    rotary: Rotary | None = None,
) -> Any:
    options, gamma, beta = split_norm(norm)
    ops, small = _ops.select(x, plan.emulate or weight.numel() == 0), is_small(x.shape[:-1].numel(), weight.numel())
    needs = _Gradients(*steps.gradient_dtypes(torch.is_grad_enabled(), x, gamma, beta, weight, bias))
    (gemm,), (*angles, pairs) = plan.gemms, rotary or (None, None, False)
    if gemm.main_grad is not None and needs.weight is not None:
        needs = needs._replace(weight=gemm.main_grad.dtype)
    weight, transposed = weights.usable(gemm, weight), weights.is_transposed(weight)
    spec = _Spec(ops, small, plan.lean, needs, options, temporary_weight, transposed, dropout, heads, pairs)
    seed = steps.new_seed(dropout, x.device)
    return _Projection.apply(spec, gemm, x, gamma, beta, weight, bias, residual, seed, *angles)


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
    return _apply(plan, x, norm, weight, bias, temporary_weight, dropout, residual)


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
    return _apply(plan, x, norm, weight, bias, temporary_weight, heads=heads, rotary=rotary)
