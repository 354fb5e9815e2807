"""The block of experts: gather and cast, GEMM, activation, GEMM, and each token's sum over its experts.

The router's weight multiplies the activation, ahead of the second GEMM. Its gradient then follows from that of the
activation, so the second GEMM's result need not be kept. Backward has only the tokens, the routing and the preact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._blocks import grouped
from ottava._blocks.function import Block, Context
from ottava._blocks.gemm import Affine, AffineGrads
from ottava._blocks.grouped import GroupedMap, SavedProduct
from ottava._blocks.tree import Saved
from ottava._core.groups import Groups, group_or_none
from ottava._core.operands import Outputs, OutputSpec, SavedPreact
from ottava._core.specs import WeightedActivation
from ottava._core.tensors import as_matrix
from ottava._ops import reference_grouped
from ottava._scaling.plan import Plan
from ottava._weights.stacked import WeightStack


class Inputs(NamedTuple):
    x: Tensor
    groups: Groups
    fc1: Affine
    activation: WeightedActivation
    fc2: Affine  # It has no bias. See `weighted_bias`.


class ActivationGrads(NamedTuple):
    weights: Tensor | None


class Grads(NamedTuple):
    x: Tensor | None
    fc1: AffineGrads | None
    activation: ActivationGrads
    fc2: AffineGrads


@dataclass
class SavedExperts(Saved):
    x: Tensor
    groups: Groups
    fc1: SavedProduct
    activation: WeightedActivation
    preact: SavedPreact
    fc2: SavedProduct

    @property
    def casts_gradients(self) -> tuple[bool, bool]:
        return self.fc1.casts_gradient, self.fc2.casts_gradient

    def input_values(self) -> list[Tensor]:
        return [self.x]


def forward(context: Context, inputs: Inputs) -> tuple[Sequence[Tensor], SavedExperts]:
    x, groups, f, (fc1, fc2) = inputs.x, inputs.groups, inputs.activation, GroupedMap.each(context, inputs.groups)
    ops, dtype = fc1.ops, x.dtype
    gather = partial(ops.gather, as_matrix(x), groups, dtype)
    product, first = fc1.forward(gather, inputs.fc1, dtype, for_dgrad=context.gradient_dtype(x) is not None)
    preact = kept = SavedPreact(product)

    def activate(spec: OutputSpec) -> Outputs:
        nonlocal kept
        compresses = context.lean and context.differentiable and spec.cast is not None
        outputs, compressed = ops.activate(preact, f, groups, dtype, spec, compresses)
        kept = compressed or kept
        return outputs

    for_dgrad = first.for_dgrad or any(first.needs) or context.gradient_dtype(f.weights) is not None
    y, second = fc2.forward(activate, inputs.fc2, dtype, for_dgrad)
    return [ops.combine(y, groups.places).view(x.shape)], SavedExperts(x, groups, first, f, kept, second)


def backward(context: Context, saved: SavedExperts, grads: Sequence[Tensor]) -> Grads:
    x, groups, f, (fc1, fc2) = saved.x, saved.groups, saved.activation, GroupedMap.each(context, saved.groups)
    ops, dtype, weights_grad = fc1.ops, x.dtype, None

    def activate(spec: OutputSpec) -> Outputs:
        return ops.activate(saved.preact, f, groups, dtype, spec, False)[0]

    grad = fc2.gradient(saved.fc2, partial(ops.gather, as_matrix(grads[0]), groups, dtype))
    hidden_grad, second = fc2.backward(saved.fc2, grad, activate)
    if hidden_grad is None:
        return Grads(None, None, ActivationGrads(None), second)

    def activate_backward(hidden_grad: Tensor, spec: OutputSpec) -> Outputs:
        nonlocal weights_grad
        outputs, sums = ops.activate_backward(hidden_grad, saved.preact, f, groups, spec)
        if weights_grad is None:  # A watch calls this again, and its kernel may sum in another order.
            weights_grad = sums
        return outputs

    grad = fc1.gradient(saved.fc1, partial(activate_backward, hidden_grad))
    del hidden_grad, saved.preact
    rows, first = fc1.backward(saved.fc1, grad, partial(ops.gather, as_matrix(x), groups, dtype))
    x_grad = None if rows is None else ops.combine(rows, groups.places).view(x.shape)
    return Grads(x_grad, first, ActivationGrads(weights_grad), second)


def formula(inputs: Inputs, saved: SavedExperts) -> list[Tensor]:
    """Returns the block's output in differentiable PyTorch."""
    x, groups = inputs.x, inputs.groups
    rows = reference_grouped.take(as_matrix(x), groups.sources, groups.places.shape[1])
    preact = _affine_formula(inputs.fc1, rows, groups)
    hidden = reference_grouped.weighted_activation(preact.float(), inputs.activation, groups).to(x.dtype)
    return [reference_grouped.combine(_affine_formula(inputs.fc2, hidden, groups), groups.places).view(x.shape)]


def _affine_formula(affine: Affine, x: Tensor, groups: Groups) -> Tensor:
    """Returns a grouped linear map of `x` in differentiable PyTorch."""
    stack = cast(WeightStack, affine.weight)
    values, bias, count = stack.values(), affine.joined_bias(), groups.num_groups
    weights = (values if stack.proxy is None else values + stack.proxy).to(x.dtype).unflatten(0, (count, -1))
    biases = [None] * count if bias is None else bias.to(x.dtype).view(count, -1)
    parts = zip(reference_grouped.spans(groups), weights.mT if stack.transposed else weights, biases, strict=True)
    y = torch.cat([F.linear(x[span], weight, own) for span, weight, own in parts])
    return F.pad(y, (0, 0, 0, groups.height - len(y)))


_BLOCK = Block(forward, backward, formula)


def experts(plan: Plan, inputs: Inputs, double_backward: bool = False) -> Tensor:
    """Returns each token's weighted sum of `fc2(activation(fc1(x)))`. `double_backward` allows a second derivative."""
    block = _BLOCK._replace(replays=inputs.x.numel() > 0)  # A recording tells tensors apart by their addresses.
    call = grouped.call(block, plan, inputs, inputs.fc1, inputs.fc2)
    return call.apply([inputs.x] if double_backward else (), are_saved=True)


def weighted_bias(bias: Tensor, chosen: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """Returns each token's weighted sum of its experts' rows of `bias`, which is one small dense GEMM.

    Zero times NaN is NaN, so idle experts and tokens without an expert are masked.
    """
    count = len(bias)
    by_expert = weights.new_zeros(len(chosen), count + 1).scatter_add(1, group_or_none(chosen, count), weights)
    total = by_expert[:, :count].to(bias.dtype) @ bias.where(groups.counts[:, None] > 0, 0.0)
    return total.where((groups.places >= 0).any(1, keepdim=True), 0.0)
