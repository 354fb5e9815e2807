"""The steps of one linear map: casting its weight and its gradient, and its two backward GEMMs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._blocks.comm import TensorParallel
from ottava._blocks.function import Context, is_small
from ottava._blocks.low_rank import LowRank, LowRankGrads, SavedLowRank
from ottava._blocks.tree import Saved
from ottava._core import torch_internals
from ottava._core.formats import Cast
from ottava._core.operands import MainGrad, Operand, Outputs, OutputSpec, required
from ottava._core.specs import Dropout
from ottava._core.tensors import joined
from ottava._ops import Ops
from ottava._ops.interface import SumJobs
from ottava._ops.reference.quantize import dequantize, original_values
from ottava._scaling.plan import GemmPlan, Plan
from ottava._weights import main_grad
from ottava._weights.weight import GradientLayout, Weight, WeightGrads

# An adapter multiplies the host's work, while the frozen weight beside it spares the GPU its wgrad.
_ADAPTER_COST = 8


class Affine(NamedTuple):
    """The parameters of a linear map. The bias is split as the weight's rows are, and has no parts if there is none."""

    weight: Weight
    bias: tuple[Tensor, ...] = ()
    adapter: LowRank | None = None

    def joined_bias(self) -> Tensor | None:
        return joined(self.bias).contiguous() if self.bias else None

    def is_small_for(self, x: Tensor) -> bool:
        """Returns whether the host may take longer than the GPU over a block that begins with this map of `x`."""
        weights = math.prod(self.weight.shape)
        return is_small(x.shape[:-1].numel(), weights if self.adapter is None else weights // _ADAPTER_COST)

    def formula(self, x: Tensor, saved: SavedLowRank | None) -> Tensor:
        """Returns the map of `x` in differentiable PyTorch, for a second derivative."""
        weight, proxy, bias = self.weight.values(), self.weight.proxy, self.joined_bias()
        weight = weight if proxy is None else weight + proxy
        y = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        return y if self.adapter is None or saved is None else y + saved.formula(self.adapter, x)


class AffineGrads(NamedTuple):
    weight: WeightGrads | None
    bias: tuple[Tensor, ...]
    adapter: LowRankGrads | None


class AffineNeeds(NamedTuple):
    """The layouts of the gradients that a linear map's parameters need. None means that one is not needed."""

    weight: GradientLayout | None
    bias: GradientLayout | None

    @staticmethod
    def of(context: Context, affine: Affine) -> "AffineNeeds":
        if not context.differentiable:
            return AffineNeeds(None, None)
        return AffineNeeds(affine.weight.gradient_layout(), GradientLayout.of(affine.bias))

    def grad_spec(self, plan: GemmPlan, for_dgrad: bool) -> OutputSpec:
        """Returns the outputs to make of the product's gradient: rowwise for dgrad, columnwise for wgrad, and sums."""
        if not (for_dgrad or self.weight):
            return OutputSpec(sums=self.bias is not None)
        return OutputSpec(plan.grad, for_dgrad, self.weight is not None, self.bias is not None)

    def grads(self, weight: Tensor | None, bias: Tensor | None, adapter: LowRankGrads | None) -> AffineGrads:
        """Returns the whole gradients shared out among the parameters."""
        return AffineGrads(
            None if self.weight is None or weight is None else WeightGrads(self.weight.split(weight), weight),
            () if self.bias is None or bias is None else self.bias.split(bias),
            adapter,
        )


class SavedOperand(NamedTuple):
    """What backward has of a GEMM operand: its `columnwise` copy, or the `source` and the `scales` to make that."""

    columnwise: Operand | None = None
    source: Any = None  # A matrix, or a `Weight`. It is None too if the block makes the operand from something else.
    scales: Tensor | None = None  # The per-tensor scales of the forward pass.
    amax: Tensor | None = None  # In their place, if the forward pass had a scale per row.

    @staticmethod
    def of(outputs: Outputs, source: Any = None) -> "SavedOperand":
        """Returns the columnwise output if there is one, and otherwise what is needed to make it."""
        if outputs.columnwise is not None:
            return SavedOperand(outputs.columnwise)
        rowwise = required(outputs.rowwise)
        has_one_scale = not (rowwise.block or rowwise.per_row or rowwise.is_stored)
        return SavedOperand(None, source, rowwise.scales if has_one_scale else None, rowwise.amax)

    def columnwise_spec(self, cast: Cast | None) -> OutputSpec:
        """Returns the spec that makes the columnwise copy with the forward pass's scale, and records no amax."""
        if cast is not None and self.scales is not None:
            cast = cast.with_state(scale=self.scales[..., 1])
        elif cast is not None and cast.format.per_row:
            cast = cast._replace(format=cast.format.columnwise, known_amax=self.amax)
        return OutputSpec(cast, rowwise=False, columnwise=True)

    def values(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns an input's values as far as they were saved. If not, no gradient depends on them, and zeros serve."""
        if self.source is not None:
            return self.source.view(shape)
        if self.columnwise is None:
            return torch.zeros(shape, dtype=dtype, device=device)
        return original_values(self.columnwise)[:, : torch.Size(shape[:-1]).numel()].t().to(dtype).reshape(shape)


@dataclass
class ProductGrad(Saved):
    """The outputs of the gradient of a GEMM's product. Its reader clears each field once it has been used."""

    rowwise: Operand | None
    columnwise: Operand | None
    sums: Tensor | None
    unquantized: Tensor | None  # In high precision, if there is an adapter.


def show(plan: GemmPlan, role: Any, outputs: Outputs, again: Callable[[], Outputs]) -> None:
    """Shows an operand to the plan's watch, if it has one. `again` makes the operand in high precision."""
    if plan.watch is not None:
        torch_internals.hidden_from_checkpoint(plan.watch)(role, outputs, again)


@torch_internals.hidden_from_checkpoint
def cast_weight(
    context: Context, plan: GemmPlan, weight: Weight, tokens: int, dtype: torch.dtype, for_dgrad: bool
) -> tuple[Operand, SavedOperand]:
    """Returns the weight as the forward GEMM's operand, and what dgrad needs of it."""
    ops, cast, cache = context.ops, plan.weight, None if weight.is_quantized else plan.cache
    outputs = None if cache is None else plan.kept_weight
    if outputs is None:
        keeps = cache is not None or weight.keeps_columnwise(cast, tokens, context.lean)
        columnwise = for_dgrad and keeps and plan.casts.backward_override is None
        outputs = weight.outputs(ops, dtype, OutputSpec(cast, columnwise=columnwise))
        if cache is not None and cast is not None:
            cache.store(cast, outputs)
        if not weight.is_quantized:
            show(plan, "weight", outputs, lambda: weight.outputs(ops, dtype, OutputSpec()))
    if plan.casts.backward_override is not None:
        # An earlier microbatch may have kept a copy that this backward cannot use.
        outputs = outputs._replace(columnwise=None)
    saved = SavedOperand.of(outputs, weight._replace(proxy=None)) if for_dgrad else SavedOperand()
    return required(outputs.rowwise), saved


def cast_input(ops: Ops, plan: GemmPlan, x: Tensor, spec: OutputSpec) -> Outputs:
    """Returns the outputs of a GEMM's input. Under a `backward_override`, the columnwise one is in high precision."""
    if plan.casts.backward_override is None or not spec.columnwise:
        return ops.cast(x, x.dtype, spec)
    rowwise = required(ops.cast(x, x.dtype, spec._replace(columnwise=False)).rowwise)
    if plan.casts.backward_override == "high_precision":
        return Outputs(rowwise, Operand(x.t()))
    return Outputs(rowwise, _dequantized_transpose(rowwise, x.shape[1], x.dtype))


def _dequantized_transpose(rowwise: Operand, width: int, dtype: torch.dtype) -> Operand:
    return Operand(dequantize(rowwise)[:, :width].to(dtype).contiguous().t())


def product_grad(
    ops: Ops, plan: GemmPlan, make: Callable[[OutputSpec], Outputs], spec: OutputSpec, adapter: SavedLowRank | None
) -> ProductGrad:
    """Returns the gradient of a GEMM's product, of which `make` gives whatever outputs it is asked for."""
    unquantized = None if adapter is None else required(make(OutputSpec(next_cast=spec.cast)).rowwise)
    outputs = (
        make(spec)
        if unquantized is None
        else ops.cast(unquantized.data, unquantized.data.dtype, spec.knowing(unquantized.amax))
    )
    show(plan, "grad", outputs, lambda: make(OutputSpec()))
    return ProductGrad(*outputs, unquantized and unquantized.data)


def cast_gradient(
    ops: Ops,
    plan: GemmPlan,
    grad: Tensor,
    dropout: Dropout | None,
    spec: OutputSpec,
    adapter: SavedLowRank | None,
    ranks: TensorParallel,
) -> ProductGrad:
    """Returns the gradient of a GEMM's product, given that of the dropout or the sum over `ranks` which follows it."""
    if ranks.gathers_in_fp8(grad, spec) and not spec.sums:
        outputs, own = ranks.cast_and_gather(ops, grad, spec)
        show(plan, "grad", own, lambda: Outputs(Operand(grad)))
        return ProductGrad(*outputs, None)
    grad = ranks.gather(ops, grad)
    return product_grad(ops, plan, lambda spec: ops.cast(grad, grad.dtype, spec, dropout), spec, adapter)


def adapter_backward(
    ops: Ops, saved: SavedLowRank | None, grad: ProductGrad, for_input: bool
) -> tuple[Tensor | None, LowRankGrads | None]:
    """Returns what `SavedLowRank.backward` does, or nothing if there is no adapter."""
    unquantized, grad.unquantized = grad.unquantized, None
    return (None, None) if saved is None or unquantized is None else saved.backward(ops, unquantized, for_input)


def columnwise_weight(ops: Ops, plan: GemmPlan, saved: SavedOperand, dtype: torch.dtype) -> Operand:
    """Returns the weight as the operand of dgrad."""
    if plan.casts.backward_override == "dequantized" and not saved.source.is_quantized:
        rowwise = required(saved.source.outputs(ops, dtype, OutputSpec(plan.weight)).rowwise)
        return _dequantized_transpose(rowwise, saved.source.shape[1], dtype)
    if plan.casts.backward_override is not None:
        return required(saved.source.outputs(ops, dtype, OutputSpec(rowwise=False, columnwise=True)).columnwise)
    return saved.columnwise or required(saved.source.outputs(ops, dtype, saved.columnwise_spec(plan.weight)).columnwise)


def wgrad(ops: Ops, plan: GemmPlan, grad: Operand | None, x: Operand | None, layout: GradientLayout) -> Tensor | None:
    """Returns the weight's gradient, from the columnwise copies of the product's gradient and of the input."""
    a, b, accumulate = required(grad), required(x), plan.casts.accumulation.wgrad

    def run(into: MainGrad | None) -> Tensor | None:
        if into is not None:
            ops.gemm_into(a, b, accumulate, into)
            return None
        if layout.transposed:
            return ops.gemm(b, a, layout.dtype, accumulate).t()
        return ops.gemm(a, b, layout.dtype, accumulate)

    return plan.weight_grad(run)


def with_main_grads(plan: Plan, *affines: Affine) -> Plan:
    """Returns the plan in which the wgrad of each of these maps adds to `main_grad`, if its gradient goes there."""
    if all(affine.weight.proxy is None for affine in affines):
        return plan
    gemms = [
        gemm if gemm.defer_wgrad else gemm._replace(claim_main_grad=main_grad.claimer(affine.weight.proxy))
        for gemm, affine in zip(plan.gemms, affines, strict=True)
    ]
    return plan._replace(gemms=tuple(gemms))


class Sums:
    """The partial sums of a block's bias and gain gradients, by name. One launch finishes them all."""

    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Tensor, torch.dtype]] = {}
        self.totals: dict[str, Tensor] = {}

    def add(self, name: str, partials: Tensor | None, dtype: torch.dtype | None) -> None:
        """Adds a gradient to be finished, unless it has no partial sums or is not needed."""
        if partials is not None and dtype is not None:
            self._jobs[name] = partials, dtype

    @property
    def jobs(self) -> SumJobs:
        return list(self._jobs.values())

    def finish(self, ops: Ops, totals: Sequence[Tensor] | None = None) -> None:
        """Computes the totals of the jobs, unless another launch has given them."""
        if totals is None:
            totals = ops.sum_partials(self.jobs) if self._jobs else []
        self.totals = dict(zip(self._jobs, totals, strict=True))
