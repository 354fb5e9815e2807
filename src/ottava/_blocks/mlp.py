"""The MLP block: [norm], GEMM, activation, GEMM, [dropout, residual]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._blocks import gemm, norm_linear
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.function import Block, BlockCall, Context, is_small, new_dropout
from ottava._blocks.gemm import Affine, AffineGrads, AffineNeeds, ProductGrad, SavedOperand
from ottava._blocks.norm import NormGrads, normalize
from ottava._blocks.norm_linear import NormLinear, SavedNormLinear
from ottava._blocks.padding import needs_padding, padded, padded_affine
from ottava._blocks.tree import Saved, flatten
from ottava._core.operands import OutputSpec, SavedPreact, required
from ottava._core.specs import Activation, Dropout, Norm
from ottava._core.tensors import as_matrix
from ottava._ops.interface import SavePreact
from ottava._ops.reference import activations
from ottava._ops.reference.quantize import expand
from ottava._scaling.plan import Plan


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm | None
    fc1: Affine
    activation: Activation
    fc2: Affine
    comm: Comm = NO_COMM
    dropout: float = 0.0
    residual: bool = False  # Whether `x` is added to the result.


class Grads(NamedTuple):
    x: Tensor | None
    norm: NormGrads
    fc1: AffineGrads
    fc2: AffineGrads


@dataclass
class SavedMLP(Saved):
    first: SavedNormLinear
    activation: Activation
    preact: SavedPreact | None  # It is saved if anything before fc2 is learned.
    hidden: SavedOperand
    fc2_weight: SavedOperand
    fc2_needs: AffineNeeds
    dropout: Dropout | None
    has_residual: bool

    @property
    def casts_gradients(self) -> tuple[bool, bool]:
        return self.first.casts_gradient, self.first.needs_gradient or self.fc2_needs.weight is not None

    def input_values(self) -> Tensor:
        return self.first.input_values()


def forward(context: Context, inputs: Inputs, x_needs_grad: bool = False) -> tuple[Sequence[Tensor], SavedMLP]:
    """Runs the block. `x_needs_grad` is for an `x` that an earlier pass of the same autograd node has made."""
    ops, (fc1, fc2), x, f = context.ops, context.gemms, inputs.x, inputs.activation
    dropout, needs = new_dropout(inputs.dropout, x.device), AffineNeeds.of(context, inputs.fc2)
    x_needs_grad = x_needs_grad or context.gradient_dtype(x) is not None
    bias = inputs.fc1.joined_bias()
    a, b, first = norm_linear.operands(context, fc1, NormLinear(x, inputs.norm, inputs.fc1, inputs.comm, x_needs_grad))

    # With lean memory, backward makes fc2's input again from the activation's.
    spec = OutputSpec(fc2.input, columnwise=needs.weight is not None and not (context.lean and first.needs_gradient))
    save: SavePreact = "compressed" if context.lean and fc2.input is not None else "plain"
    activate = partial(ops.gemm_activate, a, b, x.dtype, fc1.casts.accumulation.fprop, bias, f)
    hidden, preact = activate(spec, save if first.needs_gradient else "nothing")
    gemm.show(fc2, "input", hidden, lambda again=activate: again(OutputSpec(), "nothing")[0])  # type: ignore[misc]
    del a, b, activate

    a = required(hidden.rowwise)
    b, fc2_weight = gemm.cast_weight(context, fc2, inputs.fc2.weight, len(a.data), x.dtype, first.needs_gradient)
    residual = None if not inputs.residual else as_matrix(x) if first.norm is None else first.norm.x
    y = ops.gemm(a, b, x.dtype, fc2.casts.accumulation.fprop, inputs.fc2.joined_bias(), dropout, residual)
    saved = SavedMLP(first, f, preact, SavedOperand.of(hidden), fc2_weight, needs, dropout, inputs.residual)
    return [inputs.comm.reduce_output(ops, y).view(inputs.comm.output_shape(x.shape, y.shape[1]))], saved


def backward(context: Context, saved: SavedMLP, grads: Sequence[Tensor]) -> Grads:
    ops, (fc1, fc2), first, needs, f = context.ops, context.gemms, saved.first, saved.fc2_needs, saved.activation
    dy, dtype, weight_grad = first.comm.gather_output_grad(ops, as_matrix(grads[0])), first.dtype, None
    grad = gemm.cast_gradient(ops, fc2, dy, needs.grad_spec(fc2, first.needs_gradient), saved.dropout)
    last_bias = grad.sums, needs.bias and needs.bias.dtype

    if needs.weight is not None:
        hidden = saved.hidden.columnwise
        if hidden is None and saved.preact is not None:
            hidden = ops.activate(saved.preact, dtype, f, saved.hidden.columnwise_spec(fc2.input)).columnwise
        weight_grad = gemm.wgrad(ops, fc2, grad.columnwise, hidden, needs.weight)
        del hidden
    del saved.hidden
    grad.columnwise = None

    if saved.preact is not None:
        operands = required(grad.rowwise), gemm.columnwise_weight(ops, fc2, saved.fc2_weight, dtype)
        product_grad = partial(
            ops.gemm_activate_backward, *operands, dtype, fc2.casts.accumulation.dgrad, f, saved.preact
        )
        outputs = product_grad(first.grad_spec(fc1))
        gemm.show(fc1, "grad", outputs, partial(product_grad, OutputSpec()))
        grad = ProductGrad(*outputs)
        del operands, product_grad, outputs, saved.preact, saved.fc2_weight
    found = norm_linear.backward(context, fc1, first, grad, dy if saved.has_residual else None, last_bias)
    return Grads(found.x, found.norm, found.affine, needs.grads(weight_grad, found.last_bias))


def _formula(inputs: Inputs, saved: SavedMLP) -> Tensor:
    x, f = inputs.x, inputs.activation
    shape = *x.shape[:-1], inputs.fc2.weight.shape[1]
    if saved.preact is None:
        return inputs.fc2.plain(saved.hidden.values(shape, x.dtype, x.device))
    product = inputs.fc1.plain(as_matrix(x)).float()
    product = product + (expand(saved.preact, 1 + f.gated) - product).detach()  # `x` itself may not have been saved.
    return inputs.fc2.plain(activations.apply(f, product).to(x.dtype).view(shape))


_BLOCK = Block(forward, backward, _formula)


def call(plan: Plan, inputs: Inputs) -> BlockCall:
    """Returns the block ready to run. Its weights must need no padding."""
    height, width = inputs.fc1.weight.shape
    context = Context.of(_ops.select(inputs.x, plan.emulate or not height * width), plan)
    return BlockCall(_BLOCK, context, flatten(inputs), is_small(inputs.x.shape[:-1].numel(), height * width))


def mlp(plan: Plan, inputs: Inputs, twice: bool = False) -> Tensor:
    """Returns `dropout(fc2(activation(fc1(norm(x)))))`, plus `x` if there is a residual.

    With `twice`, which serves only without a norm, dropout, residual or padding, the result has a second derivative.
    """
    x, f = inputs.x, inputs.activation
    if not needs_padding(plan, x, inputs.fc2.weight):
        return call(plan, inputs).apply(twice)
    fc1, fc2 = padded_affine(inputs.fc1, sections=1 + f.gated), padded_affine(inputs.fc2)
    y = call(plan, Inputs(padded(normalize(x, inputs.norm)), None, fc1, f, fc2, inputs.comm)).apply()
    y = F.dropout(y[..., : x.shape[-1]], inputs.dropout)
    return x + y if inputs.residual else y.contiguous()
