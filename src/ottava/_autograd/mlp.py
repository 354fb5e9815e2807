"""[norm], GEMM, activation, GEMM, [dropout, residual]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._autograd import steps
from ottava._autograd.norm import normalize, split_norm
from ottava._autograd.padding import needs_padding, padded
from ottava._autograd.steps import Kept, NormOptions
from ottava._ops import Ops
from ottava._records import Activation, Dropout, Norm, Stash, Want
from ottava._scaling.plan import Plan


class _Spec(NamedTuple):
    ops: Ops
    plan: Plan
    differentiable: bool
    norm: NormOptions | None
    activation: Activation
    dropout: Dropout | None
    residual: bool


class _Gradients(NamedTuple):
    """The dtype of each gradient, or None if it is not needed."""

    x: Any
    gamma: Any
    beta: Any
    weight1: Any
    bias1: Any
    weight2: Any
    bias2: Any

    @property
    def before_fc1(self) -> bool:
        return any(self[:3])

    @property
    def before_fc2(self) -> bool:
        return any(self[:5])


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: _Spec, x: Tensor, *parameters: Any) -> Tensor:
        gamma, beta, weight1, bias1, weight2, bias2 = parameters
        ops, (fc1, fc2), lean = spec.ops, spec.plan.gemms, spec.plan.lean
        needs = _Gradients(*steps.gradient_dtypes(spec.differentiable, x, *parameters))
        source, norm = steps.as_matrix(x), steps.norm_of(spec.norm, gamma, beta)
        bias1, bias2 = (None if bias is None else bias.contiguous() for bias in (bias1, bias2))

        a, kept_input, stats = steps.input_rows(ops, fc1, source, norm, needs.weight1 is not None, lean)
        b, kept_weight1 = steps.weight_rows(ops, fc1, weight1, source, needs.before_fc1, lean)
        remake = lean and needs.before_fc2
        want = Want(fc2.input, columns=needs.weight2 is not None and not remake)
        keep = "nothing" if not needs.before_fc2 else "compressed" if lean and fc2.input is not None else "plain"
        hidden, stash = ops.gemm_activate(a, b, x.dtype, fc1.accumulation.fprop, bias1, spec.activation, want, keep)
        del a, b
        b, kept_weight2 = steps.weight_rows(ops, fc2, weight2, source, needs.before_fc2, lean)
        residual = source if spec.residual else None
        y = ops.gemm(hidden.rows, b, x.dtype, fc2.accumulation.fprop, bias2, spec.dropout, residual)

        ctx.spec, ctx.needs = spec, needs
        kept = *kept_input, *kept_weight1, *steps.keep(hidden, None), *kept_weight2
        ctx.save_for_backward(gamma, beta, stats, *(stash or (None, None)), *kept)
        return steps.reshaped(y, x.shape)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        gamma, beta, stats, *saved = steps.begin_backward(ctx)
        stash, (kept_input, weight1, hidden, weight2) = (
            Stash(*saved[:2]),
            (Kept(*saved[i : i + 3]) for i in (2, 5, 8, 11)),
        )
        del saved
        spec, needs, dtype = ctx.spec, ctx.needs, output_grad.dtype
        ops, (fc1, fc2), f, norm = spec.ops, spec.plan.gemms, spec.activation, steps.norm_of(spec.norm, gamma, beta)
        dy = steps.as_matrix(output_grad)
        dx = weight1_grad = weight2_grad = gamma_sums = beta_sums = bias1_sums = None

        want = steps.want_gradient(fc2, needs.before_fc2, needs.weight2 is not None, needs.bias2 is not None)
        rows, columns, bias2_sums = ops.cast(dy, dtype, want, spec.dropout)
        if needs.weight2 is not None:
            source = steps.kept_columns(fc2.input, hidden)
            if source is None:
                source = ops.activate(stash, dtype, f, steps.columns_again(fc2.input, hidden)).columns
            weight2_grad = steps.wgrad(ops, fc2, columns, source, needs.weight2)
            del source, hidden, columns
        if needs.before_fc2:
            want = steps.want_gradient(fc1, needs.before_fc1, needs.weight1 is not None, needs.bias1 is not None)
            operands = rows, steps.weight_columns(ops, fc2, weight2, dtype), dtype, fc2.accumulation.dgrad
            rows, columns, bias1_sums = ops.gemm_activate_backward(*operands, f, stash, want)
            del operands, stash, weight2
        if needs.weight1 is not None:
            weight1_grad = steps.wgrad(
                ops, fc1, columns, steps.input_columns(ops, fc1, kept_input, norm, stats), needs.weight1
            )
        if needs.before_fc1:
            dx = steps.dgrad(ops, fc1, rows, weight1, dtype)
            if norm is not None:
                bypass = dy if spec.residual else None
                dx, gamma_sums, beta_sums = ops.normalize_backward(dx, kept_input.source, norm, stats, bypass)

        gamma_grad, beta_grad, bias1_grad, bias2_grad = steps.vector_gradients(
            ops, (gamma_sums, beta_sums, bias1_sums, bias2_sums), (needs.gamma, needs.beta, needs.bias1, needs.bias2)
        )
        dx = None if dx is None or needs.x is None else dx.view(output_grad.shape)
        return None, dx, gamma_grad, beta_grad, weight1_grad, bias1_grad, weight2_grad, bias2_grad


def mlp(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    fc1: tuple[Tensor, Tensor | None],
    activation: Activation,
    fc2: tuple[Tensor, Tensor | None],
    dropout: float = 0.0,
    residual: bool = False,
) -> Tensor:
    """`fc1` and `fc2` are each a weight and a bias. With `residual`, which needs a norm, `x` is added to the result."""
    if needs_padding(plan, x, *fc2[0].shape):
        halves = 1 + activation.gated
        weight1 = padded(fc1[0].unflatten(0, (halves, len(fc1[0]) // halves)), 2).flatten(0, 1)
        bias1 = None if fc1[1] is None else padded(fc1[1].unflatten(0, (halves, len(fc1[1]) // halves))).flatten()
        fc2 = padded(fc2[0], 2), None if fc2[1] is None else padded(fc2[1])
        y = mlp(plan, padded(normalize(x, norm)), None, (weight1, bias1), activation, fc2)
        y = F.dropout(y[..., : x.shape[-1]], dropout)
        return x + y if residual else y.contiguous()
    options, gamma, beta = split_norm(norm)
    ops = _ops.select(x, plan.emulate or fc2[0].numel() == 0)
    spec = _Spec(
        ops, plan, torch.is_grad_enabled(), options, activation, steps.new_dropout(dropout, x.device), residual
    )
    return _MLP.apply(spec, x, gamma, beta, *fc1, *fc2)
