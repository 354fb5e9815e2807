"""The steps that give a block its weight as a GEMM operand, whatever form the weight has."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import _device, _torch_internals
from ottava._autograd.steps import Kept, columns_again, keep, kept_columns, present
from ottava._fp8_weight import Fp8Weight
from ottava._ops import Ops
from ottava._records import Forms, Matrix, Want
from ottava._scaling.plan import GemmPlan


class Weight(NamedTuple):
    """A weight `[out, in]` as plain tensors."""

    data: Tensor
    scales: Tensor | None = None  # Inverse scales, if the data is FP8.
    rest: Sequence[Tensor] = ()  # The rows that follow, if they are parameters of their own.


def usable(plan: GemmPlan, weight: Tensor) -> Tensor:
    """A weight that is stored in FP8 is widened if its scales do not suit the recipe."""
    if type(weight) is not Fp8Weight or plan.weight is None or plan.weight.block == weight.cast.block:
        return weight
    _device.warn_once(
        "FP8 weights were stored for another kind of scaling than the recipe's, so each call rounds them again, which "
        "is slower and less accurate. Pass the same recipe where they are made."
    )
    return weight.clone()


def unpacked(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    return (weight.codes, weight.inverse_scales) if type(weight) is Fp8Weight else (weight, None)


def is_transposed(weight: Tensor) -> bool:
    """Whether this is the transpose of a matrix `[in, out]`, as a `Conv1D` holds."""
    return not weight.is_contiguous() and weight.t().is_contiguous()


@_torch_internals.hidden_from_checkpoint
def weight_rows(
    ops: Ops, plan: GemmPlan, weight: Weight, x: Tensor, for_dgrad: bool, lean: bool, temporary: bool = False
) -> tuple[Matrix, Kept]:
    """If `lean`, no copy is kept for backward, unless the weight is `temporary`: alive for this call only."""
    if weight.scales is not None:
        kept = Kept(weight.data, None, weight.scales) if for_dgrad else Kept()
        return Matrix.stored(weight.data, weight.scales), kept
    cache, cast = plan.cache, plan.weight
    forms = None if cache is None or cast is None else cache.lookup(cast)
    if forms is None:
        # Keeping the transpose saves reading the weight again. That is worth it while it is smaller than the input.
        small = len(weight.data) + sum(map(len, weight.rest)) < x.shape[0] if cast is not None else not weight.rest
        columns = for_dgrad and (cache is not None or temporary or (small and not lean))
        forms = _cast(ops, weight, x.dtype, Want(cast, columns=columns))
        if cache is not None and cast is not None:
            cache.store(cast, forms)
        if plan.watch is not None:
            plan.watch("weight", forms, lambda: _cast(ops, weight, x.dtype, Want()))
    return present(forms.rows), keep(forms, weight.data) if for_dgrad else Kept()


def dgrad(
    ops: Ops, plan: GemmPlan, grad: Matrix, kept: Kept, dtype: torch.dtype, rest: Sequence[Tensor] = ()
) -> Tensor:
    return ops.gemm(grad, weight_columns(ops, plan, kept, dtype, rest), dtype, plan.accumulation.dgrad)


def weight_columns(ops: Ops, plan: GemmPlan, kept: Kept, dtype: torch.dtype, rest: Sequence[Tensor] = ()) -> Matrix:
    if kept.source is None:
        return present(kept_columns(plan.weight, kept))
    if kept.source.itemsize > 1:
        return present(_cast(ops, Weight(kept.source, None, rest), dtype, columns_again(plan.weight, kept)).columns)
    assert kept.scales is not None
    stored = Matrix.stored(kept.source, kept.scales)
    return Matrix(ops.widen(stored, dtype).t()) if plan.weight is None else ops.transpose(stored)


def wgrad(
    ops: Ops, plan: GemmPlan, grad: Matrix, source: Matrix, dtype: torch.dtype, transposed: bool = False
) -> Tensor:
    """The gradient lies in memory as its weight does."""
    if transposed:
        return ops.gemm(source, grad, dtype, plan.accumulation.wgrad).t()
    return ops.gemm(grad, source, dtype, plan.accumulation.wgrad)


def heights(parts: Sequence[Tensor]) -> list[int]:
    return [part.shape[0] for part in parts]


def split_gradient(grad: Tensor | None, rest: Sequence[int]) -> Sequence[Tensor | None]:
    """That of each part of a weight. `rest` has the heights of all but the first."""
    if grad is None or not rest:
        return [grad] * (1 + len(rest))
    return grad.split_with_sizes([grad.shape[0] - sum(rest), *rest])


def gradient_dtype(plan: GemmPlan, *parts: Tensor) -> torch.dtype | None:
    """None if the weight needs no gradient."""
    for part in parts if torch.is_grad_enabled() else ():
        if part.requires_grad:
            return part.dtype if plan.main_grad is None else plan.main_grad.dtype
    return None


def _cast(ops: Ops, weight: Weight, dtype: torch.dtype, want: Want) -> Forms:
    data = weight.data.detach()
    if weight.rest:
        return ops.cast_stacked([part.detach().contiguous() for part in (data, *weight.rest)], dtype, want)
    if is_transposed(data):
        columns, rows, _ = ops.cast(data.t(), dtype, Want(want.cast, want.columns, want.rows))
        return Forms(rows, columns if want.columns else None)
    return ops.cast(data.contiguous(), dtype, want)
