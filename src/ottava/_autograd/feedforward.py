"""[norm], GEMM, activation, GEMM, [dropout, residual]."""

from collections.abc import Sequence
from functools import partial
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
from ottava._ops import Ops
from ottava._ops.twins import activations
from ottava._ops.twins.quantize import expand
from ottava._records import Activation, Forms, Norm, Stash, Want
from ottava._scaling.plan import GemmPlan, Plan

KEPT = 18  # The tensors that `forward` keeps, ahead of the rest of a weight in parts.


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


class Spec(NamedTuple):
    ops: Ops
    small: bool
    lean: bool
    lean_weights: bool
    needs: _Gradients
    norm: NormOptions | None
    activation: Activation
    dropout: float
    residual: bool

    @property
    def casts_gradients(self) -> tuple[bool, bool]:
        """For each GEMM."""
        return any(self.needs[:4]), any(self.needs[:6])


def forward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    x, gamma, beta, data1, bias1, data2, bias2, seed, scales1, scales2, *rest = tensors
    weight1, weight2 = Weight(data1, scales1, rest), Weight(data2, scales2)
    ops, (fc1, fc2), needs, lean = spec.ops, gemms, spec.needs, spec.lean
    source, norm = steps.as_matrix(x), steps.norm_of(spec.norm, gamma, beta)
    bias1, bias2 = (None if bias is None else bias.contiguous() for bias in (bias1, bias2))

    a, kept_input, stats = steps.input_rows(ops, fc1, source, norm, needs.weight1 is not None, lean and bool(norm))
    b, kept_weight1 = weights.weight_rows(ops, fc1, weight1, source, needs.before_fc1, spec.lean_weights)
    want = Want(fc2.input, columns=needs.weight2 is not None and not (lean and needs.before_fc2))
    keep = "nothing" if not needs.before_fc2 else "compressed" if lean and fc2.input is not None else "plain"
    operands = a, b, x.dtype, fc1.accumulation.fprop, bias1, spec.activation
    hidden, stash = ops.gemm_activate(*operands, want, keep)
    if fc2.watch is not None:
        _torch_internals.hidden_from_checkpoint(fc2.watch)("input", hidden, partial(_activated, ops, operands))
    del a, b, operands
    b, kept_weight2 = weights.weight_rows(ops, fc2, weight2, source, needs.before_fc2, spec.lean_weights)
    dropout, residual = steps.dropout_of(seed, spec.dropout), source if spec.residual else None
    y = ops.gemm(hidden.rows, b, x.dtype, fc2.accumulation.fprop, bias2, dropout, residual)
    kept = *(stash or (None, None)), *kept_input, *kept_weight1, *steps.keep(hidden, None), *kept_weight2
    return y, gamma, beta, seed, stats, *kept, *rest


def _activated(ops: Ops, operands: tuple[Any, ...]) -> Forms:
    return ops.gemm_activate(*operands, Want(), "nothing")[0]


def backward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> tuple[Any, ...]:
    output_grad, gamma, beta, seed, stats = tensors[:5]
    stash, rest = Stash(*tensors[5:7]), tensors[1 + KEPT :]
    kept_input, weight1, hidden, weight2 = [Kept(*tensors[start : start + 3]) for start in range(7, KEPT, 3)]
    tensors.clear()  # From here on, each is freed as soon as it has been used.
    ops, (fc1, fc2), needs, f = spec.ops, gemms, spec.needs, spec.activation
    dy, dtype, norm = steps.as_matrix(output_grad), output_grad.dtype, steps.norm_of(spec.norm, gamma, beta)
    weight2_grad = bias1_sums = None

    want = steps.want_gradient(fc2, needs.before_fc2, needs.weight2 is not None, needs.bias2 is not None)
    rows, columns, bias2_sums = steps.output_gradient(ops, fc2, dy, want, steps.dropout_of(seed, spec.dropout))
    if needs.weight2 is not None:
        source = steps.kept_columns(fc2.input, hidden)
        if source is None:
            source = ops.activate(stash, dtype, f, steps.columns_again(fc2.input, hidden)).columns
        weight2_grad = weights.wgrad(ops, fc2, columns, source, needs.weight2)
        del source, hidden
    columns = None
    if needs.before_fc2:
        want = steps.want_gradient(fc1, needs.before_fc1, needs.weight1 is not None, needs.bias1 is not None)
        operands = rows, weights.weight_columns(ops, fc2, weight2, dtype), dtype, fc2.accumulation.dgrad
        rows, columns, bias1_sums = ops.gemm_activate_backward(*operands, f, stash, want)
        if fc1.watch is not None:
            fc1.watch("grad", Forms(rows, columns), partial(ops.gemm_activate_backward, *operands, f, stash, Want()))
        del operands, stash, weight2
    first, forms, bypass = (
        Opening(kept_input, norm, stats, weight1, rest),
        [rows, columns],
        dy if spec.residual else None,
    )
    del rows, columns
    *grads, bias2_grad = opening.backward(
        ops, fc1, first, forms, dtype, bypass, (bias1_sums, bias2_sums), (*needs[:5], needs.bias2)
    )
    return *grads, weight2_grad, bias2_grad


class _MLP(_torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, gemms: tuple[GemmPlan, ...], *tensors: Any) -> Tensor:
        x, gamma, beta, weight1, bias1, weight2, bias2, seed, *rest = tensors
        (data1, scales1), (data2, scales2) = weights.unpacked(weight1), weights.unpacked(weight2)
        inputs = [x, gamma, beta, data1, bias1, data2, bias2, seed, scales1, scales2, *rest]
        (y,), ctx.heights = run_forward(ctx, forward, spec, gemms, inputs), weights.heights(rest)
        return steps.as_output(y, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if second_order.is_needed(ctx, grad):
            dx, *grads = _plain_gradients(ctx, grad)
            return None, None, dx, None, None, *grads[:4], None, *grads[4:]
        (dx, *grads), (fc1, fc2) = run_backward(ctx, backward, [grad]), ctx.gemms
        if fc1.main_grad is not None:
            grads[2], grads[4] = fc1.main_grad.take(grads[2]), fc2.main_grad.take(grads[4])
        grads[2], *rest_grads = weights.split_gradient(grads[2], ctx.heights)
        return None, None, None if dx is None else dx.view(*grad.shape), *grads, None, *rest_grads


def _plain_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    saved, f = second_order.saved_tensors(ctx), ctx.spec.activation
    stash, (fc1, fc2) = Stash(*saved[4:6]), ctx.gemms
    x = second_order.input_values(fc1.input, Kept(*saved[6:9]), grad.shape, grad)

    def formula(x: Tensor, weight1: Tensor, bias1: Any, weight2: Tensor, bias2: Any, *rest: Tensor) -> Tensor:
        if stash.data is None:  # Nothing before fc2 is learned.
            shape = *x.shape[:-1], weight2.shape[1]
            hidden = second_order.input_values(fc2.input, Kept(*saved[12:15]), shape, grad)
        else:  # The input may not have been kept, so the product takes its values from the stash.
            product = second_order.linear(steps.as_matrix(x), joined([weight1, *rest]), bias1).float()
            product = product + (expand(stash, 1 + f.gated) - product).detach()
            hidden = activations.apply(f, product).to(x.dtype).view(*x.shape[:-1], weight2.shape[1])
        return second_order.linear(hidden, weight2, bias2)

    return second_order.gradients(ctx, formula, x, grad)


def spec_of(
    plan: Plan,
    x: Tensor,
    x_grad: torch.dtype | None,
    norm: Norm | None,
    fc1: tuple[Tensor, Tensor | None],
    activation: Activation,
    fc2: tuple[Tensor, Tensor | None],
    dropout: float,
    residual: bool,
    rest: Sequence[Tensor] = (),
) -> Spec:
    """`x` need only have the input's device and tokens. `x_grad` is the dtype of its gradient, if it needs one."""
    (options, gamma, beta), (first, second) = split_norm(norm), plan.gemms
    ops, small = _ops.select(x, plan.emulate or fc2[0].numel() == 0), is_small(x.shape[:-1].numel(), fc1[0].numel())
    gamma_grad, beta_grad, bias1, bias2 = steps.gradient_dtypes(gamma, beta, fc1[1], fc2[1])
    weight1, weight2 = weights.gradient_dtype(first, fc1[0], *rest), weights.gradient_dtype(second, fc2[0])
    needs = _Gradients(x_grad, gamma_grad, beta_grad, weight1, bias1, weight2, bias2)
    return Spec(ops, small, plan.lean, plan.lean_weights, needs, options, activation, dropout, residual)


def mlp(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    fc1: tuple[Tensor, Tensor | None],
    activation: Activation,
    fc2: tuple[Tensor, Tensor | None],
    dropout: float = 0.0,
    residual: bool = False,
    rest: Sequence[Tensor] = (),
    twice: bool = False,
) -> Tensor:
    """`fc1` and `fc2` are each a weight and a bias. With `residual`, which needs a norm, `x` is added to the result.

    If fc1 is in high precision and needs no padding, the `rest` of its rows may be parameters of their own. With
    `twice`, which serves only without a norm, dropout, residual or padding, the result has a second derivative.
    """
    if needs_padding(plan, x, *fc2[0].shape):
        halves = 1 + activation.gated
        weight1 = padded(fc1[0].unflatten(0, (halves, len(fc1[0]) // halves)), 2).flatten(0, 1)
        bias1 = None if fc1[1] is None else padded(fc1[1].unflatten(0, (halves, len(fc1[1]) // halves))).flatten()
        fc2 = padded(fc2[0], 2), None if fc2[1] is None else padded(fc2[1])
        y = mlp(plan, padded(normalize(x, norm)), None, (weight1, bias1), activation, fc2)
        y = F.dropout(y[..., : x.shape[-1]], dropout)
        return x + y if residual else y.contiguous()
    y = call(plan, x, norm, fc1, activation, fc2, dropout, residual, rest).apply()
    return second_order.allow(y, x, *fc1, *fc2, *rest) if twice else y


def call(
    plan: Plan,
    x: Tensor,
    norm: Norm | None,
    fc1: tuple[Tensor, Tensor | None],
    activation: Activation,
    fc2: tuple[Tensor, Tensor | None],
    dropout: float = 0.0,
    residual: bool = False,
    rest: Sequence[Tensor] = (),
) -> Call:
    """`mlp`, for weights that need no padding."""
    (first, second), (_, gamma, beta), (x_grad,) = plan.gemms, split_norm(norm), steps.gradient_dtypes(x)
    spec = spec_of(plan, x, x_grad, norm, fc1, activation, fc2, dropout, residual, rest)
    parameters = gamma, beta, weights.usable(first, fc1[0]), fc1[1], weights.usable(second, fc2[0]), fc2[1]
    return Call(_MLP, (spec, plan.gemms), (x, *parameters, steps.new_seed(dropout, x.device), *rest))
