"""The MLP block: [norm], GEMM, activation, GEMM, [dropout, residual]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _ops
from ottava._blocks import gemm, low_rank, norm_linear
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.function import Block, BlockCall, Context, LastStep, may_be_checkpointed, new_dropout
from ottava._blocks.gemm import Affine, AffineGrads, AffineNeeds, SavedOperand
from ottava._blocks.low_rank import SavedLowRank
from ottava._blocks.norm import NormGrads, norm_formula, normalize
from ottava._blocks.norm_linear import NormLinear, SavedNormLinear
from ottava._blocks.padding import needs_padding, padded, padded_affine
from ottava._blocks.second_order import with_values
from ottava._blocks.tree import Saved, flatten
from ottava._core.operands import OutputSpec, SavedPreact, required
from ottava._core.specs import Activation, Dropout, Norm
from ottava._core.tensors import as_matrix
from ottava._ops import Ops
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
    has_last_step: bool = False  # Whether the second GEMM is a `LastStep`, which a checkpoint does not recompute.


class Grads(NamedTuple):
    x: Tensor | None
    norm: NormGrads
    fc1: AffineGrads
    fc2: AffineGrads


@dataclass
class SavedMLP(Saved):
    first: SavedNormLinear
    activation: Activation
    preact: SavedPreact | None  # It is saved if anything before fc2 needs a gradient.
    hidden: SavedOperand
    fc2_weight: SavedOperand
    fc2_needs: AffineNeeds
    fc2_adapter: SavedLowRank | None
    dropout: Dropout | None
    has_residual: bool

    @property
    def casts_gradients(self) -> tuple[bool, bool]:
        return self.first.casts_gradient, self.first.needs_gradient or self.fc2_needs.weight is not None

    @property
    def needs_gradient(self) -> bool:
        """Whether the block's input or any of its parameters needs a gradient."""
        return (
            self.first.needs_gradient or any(self.fc2_needs) or bool(self.fc2_adapter and self.fc2_adapter.is_learned)
        )

    def input_values(self) -> list[Tensor]:
        return [self.first.input_values()]


def forward(context: Context, inputs: Inputs, x_needs_grad: bool = False) -> tuple[Any, SavedMLP]:
    """Runs the block. `x_needs_grad` is for an `x` that an earlier pass of the same autograd node has made."""
    ops, (fc1, fc2), x, f = context.ops, context.gemms, inputs.x, inputs.activation
    dropout, needs = new_dropout(inputs.dropout, x.device), AffineNeeds.of(context, inputs.fc2)
    x_needs_grad = x_needs_grad or context.gradient_dtype(x) is not None
    bias = inputs.fc1.joined_bias()
    step = NormLinear(x, inputs.norm, inputs.fc1, inputs.comm, x_needs_grad)
    a, b, addend, first = norm_linear.operands(context, fc1, step)

    # With lean memory, backward makes fc2's input again from the activation's.
    spec = OutputSpec(fc2.input, columnwise=needs.weight is not None and not (context.lean and first.needs_gradient))
    save: SavePreact = "compressed" if context.lean and fc2.input is not None else "plain"
    activate = partial(ops.gemm_activate, a, b, x.dtype, fc1.casts.accumulation.fprop, bias, f, addend=addend)
    adapter, saved_adapter = inputs.fc2.adapter, None
    needs_unquantized = adapter is not None or fc2.casts.backward_override is not None
    wanted = OutputSpec(next_cast=spec.cast) if needs_unquantized else spec
    hidden, preact = activate(wanted, save if first.needs_gradient else "nothing")
    residual = None if not inputs.residual else as_matrix(x) if first.norm is None else first.norm.x
    if needs_unquantized:
        unquantized = required(hidden.rowwise)
        if adapter is not None:
            assert dropout is None  # The adapter's product would escape it.
            residual, saved_adapter = low_rank.forward(context, adapter, unquantized.data, residual)
        hidden = gemm.cast_input(ops, fc2, unquantized.data, spec.knowing(unquantized.amax))
    gemm.show(fc2, "input", hidden, lambda again=activate: again(OutputSpec(), "nothing")[0])  # type: ignore[misc]
    del a, b, addend, activate

    a = required(hidden.rowwise)
    b, fc2_weight = gemm.cast_weight(context, fc2, inputs.fc2.weight, len(a.data), x.dtype, first.needs_gradient)
    arguments = a, b, x.dtype, fc2.casts.accumulation.fprop, inputs.fc2.joined_bias(), dropout, residual
    second = SavedOperand.of(hidden), fc2_weight, needs, saved_adapter
    saved = SavedMLP(first, f, preact, *second, dropout, inputs.residual)
    shape = inputs.comm.output_shape(x.shape, len(b.data))
    if inputs.has_last_step:
        return LastStep(_second_gemm, arguments, torch.Size(shape), x.dtype), saved
    return [inputs.comm.reduce_output(ops, ops.gemm(*arguments)).view(shape)], saved


def _second_gemm(ops: Ops, *arguments: Any) -> Tensor:
    return ops.gemm(*arguments)


def backward(context: Context, saved: SavedMLP, grads: Sequence[Tensor]) -> Grads:
    ops, (fc1, fc2), first, needs, f = context.ops, context.gemms, saved.first, saved.fc2_needs, saved.activation
    dy, dtype, weight_grad = as_matrix(grads[0]), first.dtype, None
    spec = needs.grad_spec(fc2, first.needs_gradient)
    grad = gemm.cast_gradient(ops, fc2, dy, saved.dropout, spec, saved.fc2_adapter, first.comm.row)
    last_bias = grad.sums, needs.bias and needs.bias.dtype

    if needs.weight is not None:
        hidden = saved.hidden.columnwise
        if hidden is None and saved.preact is not None:
            hidden = ops.activate(saved.preact, dtype, f, saved.hidden.columnwise_spec(fc2.input)).columnwise
        weight_grad = gemm.wgrad(ops, fc2, grad.columnwise, hidden, needs.weight)
        del hidden
    addend, adapter_grads = gemm.adapter_backward(ops, saved.fc2_adapter, grad, first.needs_gradient)
    del saved.hidden, saved.fc2_adapter
    grad.columnwise = None

    if saved.preact is not None:
        operands = required(grad.rowwise), gemm.columnwise_weight(ops, fc2, saved.fc2_weight, dtype)
        accumulate = fc2.casts.accumulation.dgrad
        make = partial(ops.gemm_activate_backward, *operands, dtype, accumulate, f, saved.preact, addend=addend)
        grad = gemm.product_grad(ops, fc1, make, first.grad_spec(fc1), first.adapter)
        del operands, addend, make, saved.preact, saved.fc2_weight
    found = norm_linear.backward(context, fc1, first, grad, dy if saved.has_residual else None, last_bias)
    return Grads(found.x, found.norm, found.affine, needs.grads(weight_grad, found.last_bias, adapter_grads))


def formula(inputs: Inputs, saved: SavedMLP) -> list[Tensor]:
    """Returns the block's output in differentiable PyTorch."""
    x, f = inputs.x, inputs.activation
    shape = *x.shape[:-1], inputs.fc2.weight.shape[1]
    if saved.preact is not None:
        product = inputs.fc1.formula(norm_formula(as_matrix(x), inputs.norm), saved.first.adapter).float()
        product = with_values(product, expand(saved.preact, 1 + f.gated))
        hidden = activations.apply(f, product).to(x.dtype).view(shape)
    elif saved.fc2_adapter is not None:
        hidden = saved.fc2_adapter.x.view(shape)
    else:
        hidden = saved.hidden.values(shape, x.dtype, x.device)
    y = inputs.fc2.formula(hidden, saved.fc2_adapter)
    return [x + y if inputs.residual else y]


_BLOCK = Block(forward, backward, formula)


def call(plan: Plan, inputs: Inputs) -> BlockCall:
    """Returns the block ready to run. Its weights must need no padding."""
    height, width = inputs.fc1.weight.shape
    plan = gemm.with_main_grads(plan, inputs.fc1, inputs.fc2)
    context = Context.of(_ops.select(inputs.x, plan.emulate or not height * width), plan)
    small = inputs.fc1.is_small_for(inputs.x)
    return BlockCall(_BLOCK, context, flatten(inputs), small, [] if inputs.has_last_step else None)


def mlp(plan: Plan, inputs: Inputs, double_backward: bool = False) -> Tensor:
    """Returns `dropout(fc2(activation(fc1(norm(x)))))`, plus `x` if there is a residual.

    With `double_backward`, which serves only without dropout or padding, the result has a second derivative.
    """
    x, f = inputs.x, inputs.activation
    if not needs_padding(plan, x, inputs.fc2.weight):
        if may_be_checkpointed() and inputs.comm == NO_COMM:
            inputs = inputs._replace(has_last_step=True)
        return call(plan, inputs).apply([x] if double_backward else (), are_saved=inputs.norm is not None)
    fc1, fc2 = padded_affine(inputs.fc1, sections=1 + f.gated), padded_affine(inputs.fc2)
    y = call(plan, Inputs(padded(normalize(x, inputs.norm)), None, fc1, f, fc2, inputs.comm)).apply()
    y = F.dropout(y[..., : x.shape[-1]], inputs.dropout)
    return x + y if inputs.residual else y.contiguous()
