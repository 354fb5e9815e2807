"""The steps of a block's first GEMM and of the norm ahead of it, which the linear and the MLP blocks share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._blocks import gemm, low_rank
from ottava._blocks.comm import Comm
from ottava._blocks.function import Context
from ottava._blocks.gemm import Affine, AffineGrads, AffineNeeds, ProductGrad, SavedOperand, Sums
from ottava._blocks.low_rank import SavedLowRank
from ottava._blocks.norm import NormGrads, SavedNorm, run_norm
from ottava._blocks.tree import Saved
from ottava._core import torch_internals
from ottava._core.operands import Operand, Outputs, OutputSpec, required
from ottava._core.specs import Norm
from ottava._core.tensors import as_matrix
from ottava._scaling.plan import GemmPlan


class NormLinear(NamedTuple):
    """A block's input, and what is done to it up to and including the first GEMM."""

    x: Tensor
    norm: Norm | None
    affine: Affine
    comm: Comm
    x_needs_grad: bool
    x_is_kept: bool = False  # By something else, so that it costs no memory to save it in place of its FP8 copy.


@dataclass
class SavedNormLinear(Saved):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    comm: Comm
    x_needs_grad: bool
    needs_dgrad: bool  # Whether `x` or the norm needs a gradient.
    needs: AffineNeeds
    norm: SavedNorm | None
    input: SavedOperand
    weight: SavedOperand
    adapter: SavedLowRank | None

    @property
    def casts_gradient(self) -> bool:
        """Whether backward runs a GEMM on the gradient of the product."""
        return self.needs_dgrad or self.needs.weight is not None

    @property
    def needs_gradient(self) -> bool:
        """Whether anything up to and including the GEMM needs a gradient."""
        return self.casts_gradient or self.needs.bias is not None or bool(self.adapter and self.adapter.is_learned)

    def grad_spec(self, plan: GemmPlan) -> OutputSpec:
        return self.needs.grad_spec(plan, self.needs_dgrad)

    def input_values(self) -> Tensor:
        """Returns the block's input, as far as it was saved."""
        if (exact := self.norm or self.adapter) is not None:
            return exact.x.view(self.shape)
        return self.input.values(self.shape, self.dtype, self.device)


class NormLinearGrads(NamedTuple):
    x: Tensor | None
    norm: NormGrads
    affine: AffineGrads
    last_bias: Tensor | None


def operands(
    context: Context, plan: GemmPlan, step: NormLinear, residual: Tensor | None = None
) -> tuple[Operand, Operand, Tensor | None, SavedNormLinear]:
    """Returns the two operands of the GEMM, what it must add to their product, and what backward needs.

    It must add `residual`, and the product of the adapter if there is one.
    """
    x, needs, adapter = step.x, AffineNeeds.of(context, step.affine), None
    a, saved_input, norm, unquantized = _cast_input(context, plan, step, for_wgrad=needs.weight is not None)
    if step.affine.adapter is not None and unquantized is not None:
        residual, adapter = low_rank.forward(context, step.affine.adapter, unquantized, residual)
    needs_dgrad = step.x_needs_grad or (norm is not None and bool(norm.weight_dtype or norm.bias_dtype))
    b, saved_weight = gemm.cast_weight(context, plan, step.affine.weight, len(a.data), x.dtype, needs_dgrad)
    facts = x.shape, x.dtype, x.device, step.comm, step.x_needs_grad, needs_dgrad, needs
    return a, b, residual, SavedNormLinear(*facts, norm, saved_input, saved_weight, adapter)


@torch_internals.hidden_from_checkpoint
def _cast_input(
    context: Context, plan: GemmPlan, step: NormLinear, for_wgrad: bool
) -> tuple[Operand, SavedOperand, SavedNorm | None, Tensor | None]:
    """Returns the GEMM's left operand, what wgrad and the norm's backward need, and the operand in high precision.

    The last is None if the norm's kernel has cast it, which it does unless an adapter, a collective or backward needs
    the operand in high precision.
    """
    ops, cast, saved_norm = context.ops, plan.input, None
    needs_unquantized = (
        step.comm.is_column_parallel or step.affine.adapter is not None or plan.casts.backward_override is not None
    )
    if step.norm is not None and not needs_unquantized:
        # The norm's backward keeps x anyway, and the transpose takes a pass over x whether it is made now or then.
        columnwise = for_wgrad and not context.lean and cast is None
        outputs, norm = run_norm(context, step.x, step.norm, OutputSpec(cast, columnwise=columnwise))
        gemm.show(plan, "input", outputs, lambda: ops.normalize(norm.x, norm.norm, OutputSpec())[0])
        return required(outputs.rowwise), SavedOperand.of(outputs) if for_wgrad else SavedOperand(), norm, None

    spec, shared = OutputSpec(cast, columnwise=for_wgrad and not (context.lean and step.x_is_kept)), plan.shared
    if step.norm is None:
        x = as_matrix(step.x)
    else:
        next_cast = None if step.comm.is_column_parallel else cast  # Other ranks' tokens may join these.
        normalized, saved_norm = run_norm(context, step.x, step.norm, OutputSpec(next_cast=next_cast))
        x, spec = required(normalized.rowwise).data, spec.knowing(required(normalized.rowwise).amax)
    if (ranks := step.comm.column).gathers_in_fp8(x, spec) and plan.casts.backward_override is None:
        outputs, own = ranks.cast_and_gather(ops, x, spec._replace(columnwise=for_wgrad))
        gemm.show(plan, "input", own, lambda: Outputs(Operand(x)))
        return required(outputs.rowwise), SavedOperand(outputs.columnwise), saved_norm, None
    x, found = ranks.gather(ops, x), None if shared is None else shared.lookup(spec)
    outputs = found or gemm.cast_input(ops, plan, x, spec)
    if shared is not None:
        shared.store(spec, outputs)
    gemm.show(plan, "input", outputs, lambda: Outputs(Operand(x)))
    return required(outputs.rowwise), SavedOperand.of(outputs, x) if for_wgrad else SavedOperand(), saved_norm, x


def backward(
    context: Context,
    plan: GemmPlan,
    saved: SavedNormLinear,
    grad: ProductGrad,
    residual_grad: Tensor | None,
    last_bias: tuple[Tensor | None, torch.dtype | None] = (None, None),
) -> NormLinearGrads:
    """Returns the gradients of the input, the norm and the GEMM's parameters, from that of the product.

    `residual_grad` is added to the input's gradient. `last_bias` has the partial sums and the dtype of a later GEMM's
    bias gradient, which are finished in the same launch as the others.
    """
    ops, norm, needs, dtype, sums = context.ops, saved.norm, saved.needs, saved.dtype, Sums()
    dx, adapter_grads = gemm.adapter_backward(ops, saved.adapter, grad, saved.needs_dgrad)
    if saved.needs_dgrad:
        weight = gemm.columnwise_weight(ops, plan, saved.weight, dtype)
        dx = ops.gemm(required(grad.rowwise), weight, dtype, plan.casts.accumulation.dgrad, residual=dx)
        del weight
        dx = saved.comm.reduce_input_grad(ops, dx)
        if norm is not None:
            dx = norm.backward(ops, dx, residual_grad, sums)
        elif residual_grad is not None:
            dx += residual_grad
    grad.rowwise = None

    sums.add("bias", grad.sums, needs.bias and needs.bias.dtype)
    sums.add("last bias", *last_bias)
    x, totals, weight_grad = saved.input.columnwise, None, None
    if needs.weight is not None and x is None and saved.input.source is None:
        assert norm is not None
        spec = saved.input.columnwise_spec(plan.input)
        (_, x, _), totals = ops.renormalize_and_sum(norm.x, norm.norm, norm.stats, spec, sums.jobs)
    sums.finish(ops, totals)
    if needs.weight is not None:
        x = x or ops.cast(saved.input.source, dtype, saved.input.columnwise_spec(plan.input)).columnwise
        weight_grad = gemm.wgrad(ops, plan, grad.columnwise, x, needs.weight)
    dx = dx.view(saved.shape) if dx is not None and saved.x_needs_grad else None
    affine = needs.grads(weight_grad, sums.totals.get("bias"), adapter_grads)
    return NormLinearGrads(dx, NormGrads.of(sums), affine, sums.totals.get("last bias"))
