"""[norm], GEMM, then either dropout and a residual, or the split into attention's heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops, _torch_internals
from ottava._autograd import opening, second_order, steps, weights
from ottava._autograd.norm import normalize, split_norm
from ottava._autograd.opening import Opening
from ottava._autograd.padding import joined, needs_padding, padded
from ottava._autograd.running import Call, is_small, run_backward, run_forward
from ottava._autograd.steps import Kept, NormOptions
from ottava._autograd.weights import Weight
from ottava._ops import Ops, twins
from ottava._records import Heads, Norm, Rotary, Want
from ottava._scaling.plan import GemmPlan, Plan

KEPT = 12  # The tensors that `forward` keeps, ahead of the rest of a weight in parts.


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


class Spec(NamedTuple):
    ops: Ops
    small: bool
    lean: bool
    lean_weight: bool
    needs: _Gradients
    norm: NormOptions | None
    temporary_weight: bool
    transposed_weight: bool
    dropout: float
    heads: Heads | None
    rotates_pairs: bool

    @property
    def casts_gradients(self) -> tuple[bool]:
        """For each GEMM."""
        return (any(self.needs[:4]),)

    def rotary(self, query: Tensor | None, key: Tensor | None) -> Rotary | None:
        return None if query is None or key is None else Rotary(query, key, self.rotates_pairs)


def forward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    """The results are a matrix, or the queries, keys and values."""
    x, gamma, beta, data, bias, residual, seed, query_angles, key_angles, scales, *rest = tensors
    ops, (plan,), needs, weight = spec.ops, gemms, spec.needs, Weight(data, scales, rest)
    source, norm = steps.as_matrix(x), steps.norm_of(spec.norm, gamma, beta)
    a, kept_input, stats = steps.input_rows(ops, plan, source, norm, needs.weight is not None, spec.lean)
    b, kept_weight = weights.weight_rows(
        ops, plan, weight, source, needs.before_gemm, spec.lean_weight, spec.temporary_weight
    )
    residual = None if residual is None else steps.as_matrix(residual)
    bias = None if bias is None else bias.contiguous()
    y = ops.gemm(a, b, x.dtype, plan.accumulation.fprop, bias, steps.dropout_of(seed, spec.dropout), residual)
    kept = gamma, beta, seed, query_angles, key_angles, stats, *kept_input, *kept_weight, *rest
    if spec.heads is None:
        return y, *kept
    packed = y.view(*x.shape[:-1], spec.heads.width)
    return *ops.split_heads(packed, spec.heads, spec.rotary(query_angles, key_angles)), *kept


def backward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    count = 1 if spec.heads is None else 4
    grads, (gamma, beta, seed, query_angles, key_angles, stats, *kept) = tensors[:count], tensors[count:]
    kept_input, kept_weight, rest = Kept(*kept[:3]), Kept(*kept[3:6]), kept[6:]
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
    first = Opening(kept_input, norm, stats, kept_weight, rest, spec.transposed_weight)
    *forms, sums = grad
    del grad
    return tuple(opening.backward(ops, plan, first, forms, dtype, bypass, [sums], needs))


class _Projection(_torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, gemm: GemmPlan, *tensors: Any) -> Tensor | tuple[Tensor, ...]:
        (x, gamma, beta, weight), rest = tensors[:4], tensors[9:]
        data, scales = weights.unpacked(weight)
        inputs = [x, gamma, beta, data, *tensors[4:9], scales, *rest]
        made = run_forward(ctx, forward, spec, (gemm,), inputs, 1 if spec.heads is None else 3)
        ctx.shape, ctx.heights, ctx.has_residual = x.shape, weights.heights(rest), tensors[5] is not None
        return steps.as_output(made[0], (*x.shape[:-1], made[0].shape[1])) if spec.heads is None else (*made, x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if second_order.is_needed(ctx, grads[0]):
            kept = Kept(*second_order.saved_tensors(ctx)[6:9])
            x = second_order.input_values(ctx.gemms[0].input, kept, ctx.shape, grads[0])
            dx, weight_grad, bias_grad = second_order.gradients(ctx, second_order.linear, x, grads[0])
            return None, None, dx, None, None, weight_grad, bias_grad, None, None, None, None
        (dx, *parameter_grads), (gemm,) = run_backward(ctx, backward, grads), ctx.gemms
        if gemm.main_grad is not None:
            parameter_grads[2] = gemm.main_grad.take(parameter_grads[2])
        parameter_grads[2], *rest_grads = weights.split_gradient(parameter_grads[2], ctx.heights)
        dx, residual_grad = None if dx is None else dx.view(*ctx.shape), grads[0] if ctx.has_residual else None
        return None, None, dx, *parameter_grads, residual_grad, None, None, None, *rest_grads


def spec_of(
    plan: Plan,
    x: Tensor,
    x_grad: torch.dtype | None,
    norm: Norm | None,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    dropout: float = 0.0,
    heads: Heads | None = None,
    rotates_pairs: bool = False,
    temporary: bool = False,
) -> Spec:
    """`x` need only have the input's device and tokens. `x_grad` is the dtype of its gradient, if it needs one."""
    (options, gamma, beta), size = split_norm(norm), sum(map(Tensor.numel, parts))
    ops, small = _ops.select(x, plan.emulate or size == 0), is_small(x.shape[:-1].numel(), size)
    gamma_grad, beta_grad, bias_grad = steps.gradient_dtypes(gamma, beta, bias)
    needs = _Gradients(x_grad, gamma_grad, beta_grad, weights.gradient_dtype(plan.gemms[0], *parts), bias_grad)
    transposed = len(parts) == 1 and weights.is_transposed(parts[0])
    lean = plan.lean and (norm is not None or (plan.input_is_kept and not temporary))
    return Spec(
        ops, small, lean, plan.lean_weights, needs, options, temporary, transposed, dropout, heads, rotates_pairs
    )


def call(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    dropout: float = 0.0,
    residual: Tensor | None = None,
    heads: Heads | None = None,
    rotary: Rotary | None = None,
    temporary: bool = False,
) -> Call:
    """The weight must need no padding."""
    (gemm,), (_, gamma, beta), (x_grad,) = plan.gemms, split_norm(norm), steps.gradient_dtypes(x)
    *angles, pairs = rotary or (None, None, False)
    spec = spec_of(plan, x, x_grad, norm, parts, bias, dropout, heads, pairs, temporary)
    weight, seed = weights.usable(gemm, parts[0]), steps.new_seed(dropout, x.device)
    return Call(_Projection, (spec, gemm), (x, gamma, beta, weight, bias, residual, seed, *angles, *parts[1:]))


def _sides(parts: Sequence[Tensor]) -> tuple[int, int]:
    return sum([part.shape[0] for part in parts]), parts[0].shape[1]


def project(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    dropout: float = 0.0,
    residual: Tensor | None = None,
    twice: bool = False,
) -> Tensor:
    """`residual + dropout(linear(norm(x)))`, where the rows of the weight are those of its `parts`.

    With `twice`, which serves a linear map alone and without padding, the result has a second derivative.
    """
    height, width = _sides(parts)
    if needs_padding(plan, x, height, width):
        x, bias = padded(normalize(x, norm)), None if bias is None else padded(bias)
        y = call(plan, x, None, [padded(joined(parts), 2)], bias, temporary=True).apply()
        y = F.dropout(y[..., :height], dropout)
        return y.contiguous() if residual is None else residual + y
    y = call(plan, x, norm, parts, bias, dropout, residual).apply()
    return second_order.allow(y, x, parts[0], bias) if twice else y


def project_heads(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    heads: Heads,
    rotary: Rotary | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values `[batch, heads, sequence, dim]`, and then `x`.

    Take the residual from that last result, and its gradient is added inside the norm's backward kernel.
    """
    learned_angles = rotary is not None and (rotary.query.requires_grad or rotary.key.requires_grad)
    if learned_angles or needs_padding(plan, x, *_sides(parts)):
        return *twins.split_heads(project(plan, x, norm, parts, bias), heads, rotary), x
    return call(plan, x, norm, parts, bias, heads=heads, rotary=rotary).apply()
