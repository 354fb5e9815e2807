"""The steps of one grouped linear map, and the block that has nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ottava import _ops
from ottava._blocks import gemm
from ottava._blocks.function import Block, BlockCall, Context
from ottava._blocks.gemm import Affine, AffineGrads, AffineNeeds, ProductGrad, SavedOperand
from ottava._blocks.padding import suits_fp8
from ottava._blocks.tree import Saved, flatten
from ottava._core.groups import Groups
from ottava._core.operands import MainGrad, Operand, Outputs, OutputSpec, required
from ottava._core.sizes import ALIGNMENT
from ottava._core.tensors import as_matrix
from ottava._ops import GroupedOps
from ottava._ops.reference.amax import group_amaxes
from ottava._scaling.plan import GemmPlan, Plan, Role, Watch
from ottava._weights.stacked import WeightStack

Make = Callable[[OutputSpec], Outputs]  # Gives whatever outputs of a grouped matrix it is asked for.


@dataclass
class SavedProduct(Saved):
    """What backward needs of one grouped linear map."""

    input: SavedOperand
    weight: SavedOperand
    needs: AffineNeeds
    for_dgrad: bool
    in_features: int
    transposed: bool
    dtype: torch.dtype

    @property
    def casts_gradient(self) -> bool:
        return self.for_dgrad or self.needs.weight is not None


class GroupedMap(NamedTuple):
    """One grouped linear map, in one pass of a block."""

    context: Context
    plan: GemmPlan
    groups: Groups
    by_token: bool  # Whether its products have a row for each token, and are not grouped matrices.

    @staticmethod
    def each(context: Context, groups: Groups, by_token: bool = False) -> list["GroupedMap"]:
        """Returns the map of each of a block's GEMMs."""
        plans = (plan._replace(watch=plan.watch and partial(_watch, plan.watch, groups)) for plan in context.gemms)
        return [GroupedMap(context, plan, groups, by_token) for plan in plans]

    @property
    def ops(self) -> GroupedOps:
        return cast(GroupedOps, self.context.ops)

    def forward(
        self, make_input: Make, affine: Affine, dtype: torch.dtype, for_dgrad: bool, keeps_input: bool = False
    ) -> tuple[Tensor, SavedProduct]:
        """Returns the product. Unless it `keeps_input`, backward makes the input again."""
        (context, plan, groups, by_token), needs = self, AffineNeeds.of(self.context, affine)
        weight = cast(WeightStack, affine.weight)
        keeps_input = keeps_input and needs.weight is not None
        x = make_input(OutputSpec(plan.input, columnwise=keeps_input and plan.casts.backward_override is None))
        if keeps_input and plan.casts.backward_override is not None:
            x = x._replace(columnwise=make_input(OutputSpec(columnwise=True)).columnwise)
        gemm.show(plan, "input", x, partial(make_input, OutputSpec()))
        b, saved_weight = gemm.cast_weight(context, plan, weight, groups.height, dtype, for_dgrad)
        (width, depth), accumulate, bias = weight.shape, plan.casts.accumulation.fprop, affine.joined_bias()
        y = self.ops.gemm(required(x.rowwise), b, groups, width, weight.transposed, dtype, accumulate, bias, by_token)
        return y, SavedProduct(SavedOperand.of(x), saved_weight, needs, for_dgrad, depth, weight.transposed, dtype)

    def gradient(self, saved: SavedProduct, make: Make) -> ProductGrad:
        """Returns the outputs of the product's gradient that `backward` needs."""
        outputs = make(saved.needs.grad_spec(self.plan, saved.for_dgrad))
        gemm.show(self.plan, "grad", outputs, partial(make, OutputSpec()))
        return ProductGrad(*outputs, unquantized=None)

    def backward(self, saved: SavedProduct, grad: ProductGrad, make_input: Make) -> tuple[Tensor | None, AffineGrads]:
        """Returns the gradients of the input and of the parameters."""
        (context, plan, groups, by_token), needs, weight_grad, bias_grad = self, saved.needs, None, None
        if needs.weight is not None:
            spec = saved.input.columnwise_spec(None if plan.casts.backward_override else plan.input)
            x = saved.input.columnwise or required(make_input(spec).columnwise)
            a, b = (x, required(grad.columnwise)) if saved.transposed else (required(grad.columnwise), x)
            weight_grad = plan.weight_grad(partial(self._wgrad, a, b, needs.weight.dtype))
            del x, a, b
        if needs.bias is not None and grad.sums is not None:
            bias_grad = groups.totals(grad.sums).flatten().to(needs.bias.dtype)
        rowwise, grad.rowwise, grad.columnwise = grad.rowwise, None, None
        del saved.input
        grads = needs.grads(weight_grad, bias_grad, None)
        if not saved.for_dgrad:
            return None, grads
        a, b = required(rowwise), gemm.columnwise_weight(context.ops, plan, saved.weight, saved.dtype)
        how = saved.in_features, not saved.transposed, saved.dtype, plan.casts.accumulation.dgrad
        return self.ops.gemm(a, b, groups, *how, by_token=by_token), grads

    def _wgrad(self, a: Operand, b: Operand, dtype: torch.dtype, into: MainGrad | None) -> Tensor | None:
        if into is None:
            return self.ops.wgrad(a, b, self.groups, dtype)
        self.ops.wgrad_into(a, b, self.groups, into)
        return None


def _watch(watch: Watch, groups: Groups, role: Role, _: Outputs, again: Callable[[], Outputs]) -> None:
    """Shows a watch an operand in high precision, with zeros in its unused rows, and with the amax of each group."""
    x, count = required(again().rowwise).data, groups.num_groups
    if role == "weight":
        x, owners = (x if x.is_contiguous() else x.t()).view(count, -1), torch.arange(count, device=x.device)
    else:
        x, owners = x.where(groups.sources[:, None] >= 0, 0.0), groups.row_owners()
    shown = Outputs(Operand(x, amax=group_amaxes(x, owners, count)))
    watch(role, shown, lambda: shown)


def call(block: Block, plan: Plan, inputs: Any, *affines: Affine) -> BlockCall:
    """Returns a block of grouped GEMMs ready to run, once their weights are known to suit the plan."""
    if plan.gemms[0].casts.backward_override == "dequantized" and torch.is_grad_enabled():
        raise NotImplementedError("Experts take backward_override='high_precision', but not 'dequantized'")
    for affine in affines:
        if plan.is_quantized and not suits_fp8(*affine.weight.shape):
            sizes = " x ".join(map(str, affine.weight.shape))
            raise ValueError(f"In FP8, the sides of an expert's weight must be multiples of {ALIGNMENT}, not {sizes}")
    ops = cast(_ops.Ops, _ops.select_grouped(inputs.x.device, plan.emulate))  # `GroupedMap.ops` undoes this.
    return BlockCall(block, Context.of(ops, gemm.with_main_grads(plan, *affines)), flatten(inputs), small=False)


class Inputs(NamedTuple):
    x: Tensor
    groups: Groups
    affine: Affine
    x_is_kept: bool  # Whether backward reads `x` itself, and not an FP8 copy of it.


class Grads(NamedTuple):
    x: Tensor | None
    affine: AffineGrads


@dataclass
class SavedGrouped(Saved):
    x: Tensor | None
    groups: Groups
    product: SavedProduct

    @property
    def casts_gradients(self) -> tuple[bool]:
        return (self.product.casts_gradient,)


def forward(context: Context, inputs: Inputs) -> tuple[Sequence[Tensor], SavedGrouped]:
    (x, groups, affine, x_is_kept), (linear,) = inputs, GroupedMap.each(context, inputs.groups, by_token=True)
    gather, for_dgrad = partial(linear.ops.gather, as_matrix(x), groups, x.dtype), context.gradient_dtype(x) is not None
    y, product = linear.forward(gather, affine, x.dtype, for_dgrad, keeps_input=not x_is_kept)
    saved = SavedGrouped(x if x_is_kept and product.needs.weight else None, groups, product)
    return [y.view(*x.shape[:-1], y.shape[1])], saved


def backward(context: Context, saved: SavedGrouped, grads: Sequence[Tensor]) -> Grads:
    groups, product, (linear,) = saved.groups, saved.product, GroupedMap.each(context, saved.groups, by_token=True)

    def gather(x: Any, spec: OutputSpec) -> Outputs:
        return linear.ops.gather(as_matrix(x), groups, product.dtype, spec)

    grad = linear.gradient(product, partial(gather, grads[0]))
    rows, affine = linear.backward(product, grad, partial(gather, saved.x))
    return Grads(None if rows is None else rows.view(*grads[0].shape[:-1], product.in_features), affine)


_BLOCK = Block(forward, backward, replays=False)


def grouped_linear(plan: Plan, inputs: Inputs) -> Tensor:
    """Returns each token's row of `x`, through the linear map of its one group."""
    return call(_BLOCK, plan, inputs, inputs.affine).apply()
