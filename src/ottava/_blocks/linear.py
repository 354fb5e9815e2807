"""The linear block: [norm], GEMM, and then either dropout and a residual, or the split into attention's heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._blocks import gemm, norm_linear
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.function import Block, BlockCall, Context, is_small, new_dropout
from ottava._blocks.gemm import Affine, AffineGrads, ProductGrad
from ottava._blocks.norm import NormGrads, normalize
from ottava._blocks.norm_linear import NormLinear, SavedNormLinear
from ottava._blocks.padding import needs_padding, padded, padded_affine
from ottava._blocks.tree import Saved, flatten
from ottava._core.operands import OutputSpec
from ottava._core.specs import Dropout, Heads, Norm, Rotary
from ottava._core.tensors import as_matrix
from ottava._ops import reference
from ottava._scaling.plan import Plan


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm | None
    affine: Affine
    comm: Comm = NO_COMM
    x_is_kept: bool = False  # See `NormLinear`.
    dropout: float = 0.0
    residual: Tensor | None = None
    heads: Heads | None = None  # With these, the outputs are the queries, keys, values and `x`.
    rotary: Rotary | None = None


class Grads(NamedTuple):
    x: Tensor | None
    norm: NormGrads
    affine: AffineGrads
    residual: Tensor | None


@dataclass
class SavedLinear(Saved):
    first: SavedNormLinear
    dropout: Dropout | None
    has_residual: bool
    heads: Heads | None
    rotary: Rotary | None

    @property
    def casts_gradients(self) -> tuple[bool]:
        return (self.first.casts_gradient,)

    def input_values(self) -> Tensor:
        return self.first.input_values()


def forward(context: Context, inputs: Inputs, x_needs_grad: bool = False) -> tuple[Sequence[Tensor], SavedLinear]:
    """Runs the block. `x_needs_grad` is for an `x` that an earlier pass of the same autograd node has made."""
    ops, (plan,), x, heads = context.ops, context.gemms, inputs.x, inputs.heads
    dropout = new_dropout(inputs.dropout, x.device)
    x_needs_grad = x_needs_grad or context.gradient_dtype(x) is not None
    step = NormLinear(x, inputs.norm, inputs.affine, inputs.comm, x_needs_grad, inputs.x_is_kept)
    bias, residual = inputs.affine.joined_bias(), None if inputs.residual is None else as_matrix(inputs.residual)
    a, b, first = norm_linear.operands(context, plan, step)
    y = ops.gemm(a, b, x.dtype, plan.casts.accumulation.fprop, bias, dropout, residual)
    y = inputs.comm.reduce_output(ops, y).view(inputs.comm.output_shape(x.shape, y.shape[1]))
    saved = SavedLinear(first, dropout, residual is not None, heads, inputs.rotary)
    return [y] if heads is None else [*ops.split_heads(y, heads, inputs.rotary), x], saved


def backward(context: Context, saved: SavedLinear, grads: Sequence[Tensor]) -> Grads:
    ops, (plan,), first, heads = context.ops, context.gemms, saved.first, saved.heads
    if heads is None:
        dy, bypass = first.comm.gather_output_grad(ops, as_matrix(grads[0])), None
        grad = gemm.cast_gradient(ops, plan, dy, first.grad_spec(plan), saved.dropout)
    else:
        query, key, value, x_grad = grads
        outputs = ops.merge_heads(query, key, value, heads, saved.rotary, first.grad_spec(plan))
        gemm.show(plan, "grad", outputs, lambda: ops.merge_heads(query, key, value, heads, saved.rotary, OutputSpec()))
        grad, bypass = ProductGrad(*outputs), as_matrix(x_grad)
        del outputs
    found = norm_linear.backward(context, plan, first, grad, bypass)
    return Grads(found.x, found.norm, found.affine, grads[0] if saved.has_residual else None)


_BLOCK = Block(forward, backward, lambda inputs, saved: inputs.affine.plain(inputs.x))


def call(plan: Plan, inputs: Inputs) -> BlockCall:
    """Returns the block ready to run. Its weight must need no padding."""
    height, width = inputs.affine.weight.shape
    context = Context.of(_ops.select(inputs.x, plan.emulate or not height * width), plan)
    return BlockCall(_BLOCK, context, flatten(inputs), is_small(inputs.x.shape[:-1].numel(), height * width))


def linear(plan: Plan, inputs: Inputs, twice: bool = False) -> Tensor:
    """Returns `residual + dropout(affine(norm(x)))`.

    With `twice`, which serves a linear map alone and without padding, the result has a second derivative.
    """
    if not needs_padding(plan, inputs.x, inputs.affine.weight):
        return call(plan, inputs).apply(twice)
    x = padded(normalize(inputs.x, inputs.norm))
    y = call(plan, Inputs(x, None, padded_affine(inputs.affine), inputs.comm)).apply()
    y = F.dropout(y[..., : inputs.affine.weight.shape[0]], inputs.dropout)
    return y.contiguous() if inputs.residual is None else inputs.residual + y


def linear_to_heads(plan: Plan, inputs: Inputs, heads: Heads, rotary: Rotary | None) -> Sequence[Tensor]:
    """Returns queries, keys and values `[batch, heads, sequence, dim]`, and then `x`.

    Take the residual from that last result, and its gradient is added inside the norm's backward kernel.
    """
    learns_angles = rotary is not None and (rotary.query.requires_grad or rotary.key.requires_grad)
    if learns_angles or needs_padding(plan, inputs.x, inputs.affine.weight):
        return *reference.split_heads(linear(plan, inputs), heads, rotary), inputs.x
    return call(plan, inputs._replace(heads=heads, rotary=rotary)).apply()
