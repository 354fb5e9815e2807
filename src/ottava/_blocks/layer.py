"""The one-node layer: a pre-norm layer's QKV projection, attention, output projection and MLP as one block.

It runs the passes of those four blocks in a row. A small layer then costs the host one node and one replay each way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ottava import _ops
from ottava._blocks import attention, linear, mlp
from ottava._blocks.attention import SavedAttention
from ottava._blocks.function import Block, BlockCall, Context
from ottava._blocks.gemm import Affine, AffineGrads
from ottava._blocks.linear import SavedLinear
from ottava._blocks.mlp import SavedMLP
from ottava._blocks.norm import NormGrads
from ottava._blocks.tree import Saved, flatten
from ottava._core.specs import Activation, Heads, Norm, QKSteps, Rotary
from ottava._ops.pattern import token_order
from ottava._scaling.plan import Plan


class Parameters(NamedTuple):
    """A layer's parameters, and the options that go with them."""

    attention_norm: Norm
    qkv: Affine
    heads: Heads
    proj: Affine
    proj_input_is_kept: bool  # Whether lean memory casts attention's result again, in place of saving an FP8 copy.
    mlp_norm: Norm
    fc1: Affine
    activation: Activation
    fc2: Affine


class Inputs(NamedTuple):
    x: Tensor
    parameters: Any  # `Parameters`, which may have been flattened already.
    attention: Any  # The same for an `Attention`.
    rotary: Rotary | None
    dropout: float  # That of the two residual branches.
    qk: QKSteps | None = None  # In place of `rotary`.
    double_backward: bool = False  # Whether there is to be a second derivative, which needs all that the blocks save.
    has_last_step: bool = False  # See `mlp.Inputs`.

    def for_qkv(self) -> linear.Inputs:
        p, x = self.parameters, self.x if self.x.ndim == 3 else self.x[None]
        return linear.Inputs(x, p.attention_norm, p.qkv, heads=p.heads, rotary=self.rotary, qk=self.qk)

    def for_proj(self, attended: Tensor, residual: Tensor) -> linear.Inputs:
        p = self.parameters
        merged = attended.permute(token_order(p.heads.batch_first)).flatten(2)
        return linear.Inputs(
            merged, None, p.proj, x_is_kept=p.proj_input_is_kept, dropout=self.dropout, residual=residual
        )

    def for_mlp(self, x: Tensor) -> mlp.Inputs:
        p = self.parameters
        parts = p.mlp_norm, p.fc1, p.activation, p.fc2
        return mlp.Inputs(x, *parts, dropout=self.dropout, residual=True, has_last_step=self.has_last_step)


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
    qk: linear.QKGrads | None = None


@dataclass
class SavedLayer(Saved):
    """What each block saved. That of a block is None if nothing up to its end needs a gradient."""

    qkv: SavedLinear | None
    attention: SavedAttention | None
    proj: SavedLinear | None
    mlp: SavedMLP | None
    casts_gradients: tuple[bool, ...]

    def input_values(self) -> list[Tensor]:
        assert self.qkv is not None
        return self.qkv.input_values()


def _contexts(context: Context) -> tuple[Context, Context, Context]:
    """Returns the contexts of the QKV projection, the output projection and the MLP."""
    qkv, proj, fc1, fc2 = context.gemms
    return context._replace(gemms=(qkv,)), context._replace(gemms=(proj,)), context._replace(gemms=(fc1, fc2))


def _forward(context: Context, inputs: Inputs) -> tuple[Any, SavedLayer]:
    """Computes `x += dropout(attention(norm(x)))`, and then `x += dropout(mlp(norm(x)))`."""
    for_qkv, for_proj, for_mlp = _contexts(context)
    (query, key, value, x), qkv = linear.forward(
        for_qkv, inputs.for_qkv(), context.gradient_dtype(inputs.x) is not None
    )
    (attended,), saved_attention = attention.forward(context, attention.Inputs(query, key, value, inputs.attention))
    del query, key, value
    attention_needs_grad = qkv.needs_gradient
    (middle,), proj = linear.forward(for_proj, inputs.for_proj(attended, x), attention_needs_grad)
    outputs, saved_mlp = mlp.forward(for_mlp, inputs.for_mlp(middle), proj.needs_gradient)
    saved = SavedLayer(
        qkv if inputs.double_backward or attention_needs_grad else None,
        saved_attention if inputs.double_backward or attention_needs_grad else None,
        proj if inputs.double_backward or proj.needs_gradient else None,
        saved_mlp if inputs.double_backward or saved_mlp.needs_gradient else None,
        qkv.casts_gradients + proj.casts_gradients + saved_mlp.casts_gradients,
    )
    return outputs if inputs.has_last_step else [outputs[0].view(inputs.x.shape)], saved


def _backward(context: Context, saved: SavedLayer, grads: Sequence[Tensor]) -> Grads:
    """Runs the blocks' backward passes from the last to the first, and frees each block's tensors once it is done."""
    for_qkv, for_proj, for_mlp = _contexts(context)
    assert saved.mlp is not None
    of_mlp = mlp.backward(for_mlp, saved.mlp, grads)
    middle_grad, found = of_mlp.x, ParameterGrads(of_mlp.norm, of_mlp.fc1, of_mlp.fc2)
    del saved.mlp
    if saved.proj is None or middle_grad is None:
        return Grads(None, found)

    of_proj = linear.backward(for_proj, saved.proj, [middle_grad])
    grad, found = of_proj.x, found._replace(proj=of_proj.affine)
    del of_proj, saved.proj
    if saved.attention is None or saved.qkv is None or saved.qkv.heads is None or grad is None:
        return Grads(None, found)

    order, shape = token_order(saved.qkv.heads.batch_first), saved.attention.result.output.shape
    grad = grad.view([shape[dim] for dim in order]).movedim((0, 1, 2, 3), order)
    of_attention = attention.backward(context, saved.attention, [grad])
    del grad, saved.attention

    heads_grads = of_attention.query, of_attention.key, of_attention.value
    of_qkv = linear.backward(for_qkv, saved.qkv, [*heads_grads, middle_grad])
    dx = None if of_qkv.x is None else of_qkv.x.view(grads[0].shape)
    return Grads(dx, found._replace(attention_norm=of_qkv.norm, qkv=of_qkv.affine), of_qkv.qk)


def _formula(inputs: Inputs, saved: SavedLayer) -> list[Tensor]:
    assert saved.qkv and saved.attention and saved.proj and saved.mlp
    query, key, value, x = linear.formula(inputs.for_qkv(), saved.qkv)
    (attended,) = attention.formula(attention.Inputs(query, key, value, inputs.attention), saved.attention)
    (middle,) = linear.formula(inputs.for_proj(attended, x), saved.proj)
    return mlp.formula(inputs.for_mlp(middle), saved.mlp)


_BLOCK = Block(_forward, _backward, _formula)


def call(plan: Plan, inputs: Inputs) -> BlockCall:
    """Returns the block ready to run. `plan` has all four GEMMs, whose weights must need no padding."""
    context = Context.of(_ops.select(inputs.x, plan.emulate), plan)
    return BlockCall(_BLOCK, context, flatten(inputs), unfinished=[] if inputs.has_last_step else None)
