"""The layer block: a pre-norm layer's QKV projection, attention, output projection and MLP as one autograd node.

It runs the passes of those four blocks in a row. A small layer then costs the host one node and one replay each way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ottava import _ops
from ottava._blocks import attention, linear, mlp
from ottava._blocks.attention import Attention, SavedAttention
from ottava._blocks.function import Block, BlockCall, Context
from ottava._blocks.gemm import Affine, AffineGrads
from ottava._blocks.linear import SavedLinear
from ottava._blocks.mlp import SavedMLP
from ottava._blocks.norm import NormGrads
from ottava._blocks.tree import Flat, Saved, flatten
from ottava._core.specs import Activation, Heads, Norm, Rotary
from ottava._ops.pattern import token_order
from ottava._scaling.plan import Plan


class Parameters(NamedTuple):
    """A layer's parameters, and the options that go with them."""

    attention_norm: Norm
    qkv: Affine
    heads: Heads
    proj: Affine
    keeps_context: bool  # Whether lean memory makes the projection's FP8 input again from attention's result.
    mlp_norm: Norm
    fc1: Affine
    activation: Activation
    fc2: Affine


class Inputs(NamedTuple):
    x: Tensor
    parameters: Parameters
    attention: Attention
    rotary: Rotary | None
    dropout: float  # That of the two residual branches.


class ParameterGrads(NamedTuple):
    mlp_norm: NormGrads
    fc1: AffineGrads
    fc2: AffineGrads
    proj: AffineGrads | None = None
    attention_norm: NormGrads | None = None
    qkv: AffineGrads | None = None


class Grads(NamedTuple):
    x: Tensor | None
    parameters: ParameterGrads


@dataclass
class SavedLayer(Saved):
    """What each block saved. That of a block is None if nothing up to its end is learned."""

    qkv: SavedLinear | None
    attention: SavedAttention | None
    proj: SavedLinear | None
    mlp: SavedMLP | None
    casts_gradients: tuple[bool, ...]


def _contexts(context: Context) -> tuple[Context, Context, Context]:
    """Returns the contexts of the QKV projection, the output projection and the MLP."""
    qkv, proj, fc1, fc2 = context.gemms
    return context._replace(gemms=(qkv,)), context._replace(gemms=(proj,)), context._replace(gemms=(fc1, fc2))


def _forward(context: Context, inputs: Inputs) -> tuple[Sequence[Tensor], SavedLayer]:
    """Computes `x += dropout(attention(norm(x)))`, and then `x += dropout(mlp(norm(x)))`."""
    (for_qkv, for_proj, for_mlp), p, rate = _contexts(context), inputs.parameters, inputs.dropout
    x = inputs.x if inputs.x.ndim == 3 else inputs.x[None]

    qkv_inputs = linear.Inputs(x, p.attention_norm, p.qkv, heads=p.heads, rotary=inputs.rotary)
    (query, key, value, _), qkv = linear.forward(for_qkv, qkv_inputs, context.gradient_dtype(inputs.x) is not None)
    (attended,), saved_attention = attention.forward(context, attention.Inputs(query, key, value, inputs.attention))
    del query, key, value
    learns_attention = qkv.first.needs_gradient

    merged = attended.permute(token_order(p.heads.batch_first)).flatten(2)
    proj_inputs = linear.Inputs(merged, None, p.proj, x_is_kept=p.keeps_context, dropout=rate, residual=x)
    (middle,), proj = linear.forward(for_proj, proj_inputs, learns_attention)

    mlp_inputs = mlp.Inputs(middle, p.mlp_norm, p.fc1, p.activation, p.fc2, dropout=rate, residual=True)
    (y,), saved_mlp = mlp.forward(for_mlp, mlp_inputs, proj.first.needs_gradient)
    saved = SavedLayer(
        qkv if learns_attention else None,
        saved_attention if learns_attention else None,
        proj if proj.first.needs_gradient else None,
        saved_mlp if saved_mlp.first.needs_gradient or any(saved_mlp.fc2_needs) else None,
        qkv.casts_gradients + proj.casts_gradients + saved_mlp.casts_gradients,
    )
    return [y.view(inputs.x.shape)], saved


def _backward(context: Context, saved: SavedLayer, grads: Sequence[Tensor]) -> Grads:
    """Runs the blocks' backward passes from the last to the first, and frees each block's tensors once it is done."""
    for_qkv, for_proj, for_mlp = _contexts(context)
    assert saved.mlp is not None
    middle_grad, mlp_norm, fc1, fc2 = mlp.backward(for_mlp, saved.mlp, grads)
    found = ParameterGrads(mlp_norm, fc1, fc2)
    del saved.mlp
    if saved.proj is None or middle_grad is None:
        return Grads(None, found)

    grad, _, proj_grads, _ = linear.backward(for_proj, saved.proj, [middle_grad])
    found = found._replace(proj=proj_grads)
    del saved.proj
    if saved.attention is None or saved.qkv is None or saved.qkv.heads is None or grad is None:
        return Grads(None, found)

    order, shape = token_order(saved.qkv.heads.batch_first), saved.attention.result.output.shape
    grad = grad.view([shape[dim] for dim in order]).movedim((0, 1, 2, 3), order)
    query, key, value, _ = attention.backward(context, saved.attention, [grad])
    del grad, saved.attention

    dx, norm_grads, qkv_grads, _ = linear.backward(for_qkv, saved.qkv, [query, key, value, middle_grad])
    dx = None if dx is None else dx.view(grads[0].shape)
    return Grads(dx, found._replace(attention_norm=norm_grads, qkv=qkv_grads))


_BLOCK = Block(_forward, _backward)


def call(
    plan: Plan, x: Tensor, parameters: Parameters | Flat, how: Attention | Flat, rotary: Rotary | None, dropout: float
) -> BlockCall:
    """Returns the block ready to run. `plan` has all four GEMMs, whose weights must need no padding."""
    inputs = Inputs(x, parameters, how, rotary, dropout)  # type: ignore[arg-type]
    return BlockCall(_BLOCK, Context.of(_ops.select(x, plan.emulate), plan), flatten(inputs))
