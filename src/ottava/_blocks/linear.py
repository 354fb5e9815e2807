"""The linear block: [norm], GEMM, and then either dropout and a residual, or the split into attention's heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._blocks import gemm, norm_linear
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.function import Block, BlockCall, Context, new_dropout
from ottava._blocks.gemm import Affine, AffineGrads, ProductGrad, Sums
from ottava._blocks.norm import NormGrads, norm_formula, normalize
from ottava._blocks.norm_linear import NormLinear, SavedNormLinear
from ottava._blocks.padding import needs_padding, padded, padded_affine
from ottava._blocks.second_order import with_values
from ottava._blocks.tree import Saved, flatten
from ottava._core.operands import Outputs, OutputSpec
from ottava._core.specs import Dropout, Heads, Norm, QKSteps, Rotary
from ottava._core.tensors import as_matrix
from ottava._ops import Ops, reference
from ottava._scaling.plan import GemmPlan, Plan


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm | None
    affine: Affine
    comm: Comm = NO_COMM
    x_is_kept: bool = False  # See `NormLinear`. It speaks for the residual too.
    dropout: float = 0.0
    residual: Tensor | None = None
    heads: Heads | None = None  # With these, the outputs are the queries, keys, values and `x`.
    rotary: Rotary | None = None
    qk: QKSteps | None = None  # In place of `rotary`.


class QKNormGrads(NamedTuple):
    query: Tensor
    key: Tensor


class QKGrads(NamedTuple):
    norm: QKNormGrads


class Grads(NamedTuple):
    x: Tensor | None
    norm: NormGrads
    affine: AffineGrads
    residual: Tensor | None
    qk: QKGrads | None


@dataclass
class SavedLinear(Saved):
    first: SavedNormLinear
    dropout: Dropout | None
    residual_shape: torch.Size | None
    heads: Heads | None
    rotary: Rotary | None
    qk: QKSteps | None
    packed: Tensor | None  # The input of the QK norm.
    needs_gradient: bool  # Whether its input or any of its parameters does.

    @property
    def casts_gradients(self) -> tuple[bool]:
        return (self.first.casts_gradient,)

    def input_values(self) -> list[Tensor]:
        """Returns `x`, and zeros for the residual, on whose values no gradient depends."""
        x = self.first.input_values()
        return [x] if self.residual_shape is None else [x, x.new_zeros(self.residual_shape)]


def forward(context: Context, inputs: Inputs, x_needs_grad: bool = False) -> tuple[Sequence[Tensor], SavedLinear]:
    """Runs the block. `x_needs_grad` is for an `x` that an earlier pass of the same autograd node has made."""
    ops, (plan,), x, heads, qk = context.ops, context.gemms, inputs.x, inputs.heads, inputs.qk
    assert not (inputs.dropout and inputs.affine.adapter)  # The adapter's product would escape the dropout.
    dropout = new_dropout(inputs.dropout, x.device)
    x_needs_grad = x_needs_grad or context.gradient_dtype(x) is not None
    step = NormLinear(x, inputs.norm, inputs.affine, inputs.comm, x_needs_grad, inputs.x_is_kept)
    bias, residual = inputs.affine.joined_bias(), None if inputs.residual is None else as_matrix(inputs.residual)
    a, b, addend, first = norm_linear.operands(context, plan, step, residual)
    y = ops.gemm(a, b, x.dtype, plan.casts.accumulation.fprop, bias, dropout, addend)
    y = inputs.comm.reduce_output(ops, y).view(inputs.comm.output_shape(x.shape, y.shape[1]))
    residual_shape = None if inputs.residual is None else inputs.residual.shape
    norm = qk and qk.norm
    needs_gradient = first.needs_gradient or bool(norm and any(map(context.gradient_dtype, (norm.query, norm.key))))
    saved = SavedLinear(first, dropout, residual_shape, heads, inputs.rotary, qk, y if norm else None, needs_gradient)
    if heads is None:
        return [y], saved
    return [*(ops.split_heads(y, heads, inputs.rotary) if qk is None else ops.prepare_qk(y, heads, qk)), x], saved


def backward(context: Context, saved: SavedLinear, grads: Sequence[Tensor]) -> Grads:
    ops, (plan,), first, qk_grads = context.ops, context.gemms, saved.first, None
    if saved.heads is None:
        dy, residual_grad = as_matrix(grads[0]), None
        grad = gemm.cast_gradient(ops, plan, dy, saved.dropout, first.grad_spec(plan), first.adapter, first.comm.row)
    else:
        *heads_grads, x_grad = grads
        grad, qk_grads = _merge_heads(ops, plan, saved, saved.heads, heads_grads)
        residual_grad = as_matrix(x_grad)
        del saved.packed
    found = norm_linear.backward(context, plan, first, grad, residual_grad)
    return Grads(found.x, found.norm, found.affine, None if saved.residual_shape is None else grads[0], qk_grads)


def _merge_heads(
    ops: Ops, plan: GemmPlan, saved: SavedLinear, heads: Heads, grads: Sequence[Tensor]
) -> tuple[ProductGrad, QKGrads | None]:
    """Returns the gradients of the packed projection and of the QK norm, from those of the queries, keys and values."""
    qk, sums = saved.qk, Sums()

    def merge(spec: OutputSpec) -> Outputs:
        if qk is None:
            query, key, value = grads
            return ops.merge_heads(query, key, value, heads, saved.rotary, spec)
        outputs, query_sums, key_sums = ops.prepare_qk_backward(grads, saved.packed, heads, qk, spec)
        if qk.norm is not None:
            sums.add("query", query_sums, qk.norm.query.dtype)
            sums.add("key", key_sums, qk.norm.key.dtype)
        return outputs

    grad = gemm.product_grad(ops, plan, merge, saved.first.grad_spec(plan), saved.first.adapter)
    sums.finish(ops)
    return grad, QKGrads(QKNormGrads(**sums.totals)) if sums.totals else None


def formula(inputs: Inputs, saved: SavedLinear) -> Sequence[Tensor]:
    """Returns the block's outputs in differentiable PyTorch."""
    y = inputs.affine.formula(norm_formula(inputs.x, inputs.norm), saved.first.adapter)
    if saved.packed is not None:
        y = with_values(y.float(), saved.packed.view(y.shape)).to(y.dtype)
    if inputs.heads is not None and inputs.qk is not None:
        return *reference.prepare_qk(y, inputs.heads, inputs.qk), inputs.x
    return [y if inputs.residual is None else y + inputs.residual]


_BLOCK = Block(forward, backward, formula)


def call(plan: Plan, inputs: Inputs) -> BlockCall:
    """Returns the block ready to run. Its weight must need no padding."""
    height, width = inputs.affine.weight.shape
    plan = gemm.with_main_grads(plan, inputs.affine)
    context = Context.of(_ops.select(inputs.x, plan.emulate or not height * width), plan)
    return BlockCall(_BLOCK, context, flatten(inputs), inputs.affine.is_small_for(inputs.x))


def linear(plan: Plan, inputs: Inputs, double_backward: bool = False) -> Tensor:
    """Returns `residual + dropout(affine(norm(x)))`.

    With `double_backward`, which serves only without dropout or padding, the result has a second derivative.
    """
    if not needs_padding(plan, inputs.x, inputs.affine.weight):
        activations = [inputs.x] if inputs.residual is None else [inputs.x, inputs.residual]
        return call(plan, inputs).apply(activations if double_backward else (), are_saved=inputs.x_is_kept)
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


def linear_to_prepared_heads(plan: Plan, inputs: Inputs, heads: Heads, steps: QKSteps) -> Sequence[Tensor]:
    """Returns what `linear_to_heads` does, after these steps and with a second derivative. It needs no padding."""
    return call(plan, inputs._replace(heads=heads, qk=steps)).apply([inputs.x], are_saved=inputs.norm is not None)
