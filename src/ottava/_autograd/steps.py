"""The steps that blocks are made of. Each forward step returns what it keeps, as a tuple of tensors or None."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._autograd import saving
from ottava._ops import Ops, admission, twins
from ottava._records import Cast, Dropout, Forms, Matrix, Norm, Want
from ottava._scaling.plan import GemmPlan


class NormOptions(NamedTuple):
    """The fields of a `Norm` that are not tensors."""

    eps: float
    centered: bool
    zero_centered_gamma: bool


class Kept(NamedTuple):
    """What backward has of a GEMM operand: its `columns`, or the `source` and the `scales` to make them again."""

    source: Tensor | None = None
    columns: Tensor | None = None
    scales: Tensor | None = None


def as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def as_output(result: Tensor, shape: Sequence[int]) -> Tensor:
    """Detached, because autograd forbids changing in place a view that a custom function returns."""
    result = result if result.shape == shape else result.view(*shape)
    return result.detach() if _torch_internals.is_view(result) else result


def norm_of(options: NormOptions | None, weight: Tensor | None, bias: Tensor | None) -> Norm | None:
    if options is None or weight is None:
        return None
    return Norm(weight.contiguous(), None if bias is None else bias.contiguous(), *options)


def new_seed(rate: float, device: torch.device) -> Tensor | None:
    """Drawn on the device, so that it follows PyTorch's generator through checkpointing and CUDA graphs."""
    return torch.randint(2**63 - 1, (), device=device) if rate else None


def dropout_of(seed: Tensor | None, rate: float) -> Dropout | None:
    return None if seed is None else Dropout(seed, float(rate))


def admitted(ops: Ops, tensors: Sequence[Tensor | None]) -> list[Any]:
    """Returns the tensors in a form that `ops` can read. Plain PyTorch reads any."""
    if ops is twins or ops is twins.attention:
        return list(tensors)
    if _torch_internals.graph_is_recorded():
        raise NotImplementedError(
            "Ottava's kernels cannot be traced: the graph would leave them out. Use torch.compile"
        )
    return admission.admit(tensors)


def begin_backward(ctx: Any, ops: Ops, grads: Sequence[Tensor]) -> list[Any]:
    """Returns the gradients and then the saved tensors, in a form that `ops` can read."""
    if torch.is_grad_enabled():
        raise NotImplementedError("Ottava's modules have no second derivative, so create_graph=True cannot be used")
    return admitted(ops, [*grads, *saving.restore(ctx)])


def present(matrix: Matrix | None) -> Matrix:
    assert matrix is not None
    return matrix


def keep(forms: Forms, source: Tensor | None) -> Kept:
    if forms.columns is not None:
        return Kept(None, forms.columns.data, forms.columns.scales)
    rows = present(forms.rows)
    return Kept(source, None, None if rows.block else rows.scales)


def columns_again(cast: Cast | None, kept: Kept) -> Want:
    return Want(cast if cast is None or kept.scales is None else cast.again(kept.scales), rows=False, columns=True)


def kept_columns(cast: Cast | None, kept: Kept) -> Matrix | None:
    return None if kept.columns is None else Matrix(kept.columns, kept.scales, cast.block if cast else 0)


@_torch_internals.hidden_from_checkpoint
def input_rows(
    ops: Ops, plan: GemmPlan, x: Tensor, norm: Norm | None, for_wgrad: bool, lean: bool
) -> tuple[Matrix, Kept, Tensor | None]:
    """A block's first operand, what is kept of it, and the norm's statistics. If `lean`, that is `x` alone."""
    columns = for_wgrad and not lean
    if norm is None:
        shared, want = plan.shared, Want(plan.input, columns=columns)
        forms = None if shared is None else shared.lookup(want)
        if forms is None:
            forms = ops.cast(x, x.dtype, want)
            if shared is not None:
                shared.store(want, forms)
        if plan.watch is not None:
            plan.watch("input", forms, lambda: Forms(Matrix(x)))
        return present(forms.rows), keep(forms, x) if for_wgrad else Kept(), None
    # The norm's own backward keeps x, and transposing takes a pass over it either now or later. Later is free.
    forms, stats = ops.normalize(x, norm, Want(plan.input, columns=columns and plan.input is None))
    if plan.watch is not None:
        plan.watch("input", forms, lambda: ops.normalize(x, norm, Want())[0])
    return forms.rows, keep(forms, None)._replace(source=x) if for_wgrad else Kept(x), stats


def output_gradient(ops: Ops, plan: GemmPlan, grad: Tensor, want: Want, dropout: Dropout | None) -> Any:
    forms = ops.cast(grad, grad.dtype, want, dropout)
    if plan.watch is not None:
        plan.watch("grad", forms, lambda: ops.cast(grad, grad.dtype, Want(), dropout))
    return forms


def want_gradient(plan: GemmPlan, for_dgrad: bool, for_wgrad: bool, for_bias: bool) -> Want:
    if not (for_dgrad or for_wgrad):
        return Want(sums=for_bias)
    return Want(plan.grad, for_dgrad, for_wgrad, for_bias)


def sums_to_finish(partials: Sequence[Tensor | None], dtypes: Sequence[Any]) -> list[tuple[Tensor, torch.dtype]]:
    """The partial sums that are there, for the parameters whose gradient has a dtype."""
    return [(part, dtype) for part, dtype in zip(partials, dtypes, strict=True) if part is not None and dtype]


def spread(totals: Sequence[Tensor], partials: Sequence[Tensor | None], dtypes: Sequence[Any]) -> list[Tensor | None]:
    """The totals of `sums_to_finish`, with None for those that it left out."""
    left = iter(totals)
    return [next(left) if part is not None and dtype else None for part, dtype in zip(partials, dtypes, strict=True)]


def gradient_dtypes(*tensors: Tensor | None, differentiable: bool = False) -> tuple[torch.dtype | None, ...]:
    """For each tensor, the dtype of its gradient, or None if it needs none."""
    differentiable = differentiable or torch.is_grad_enabled()
    return tuple([t.dtype if differentiable and t is not None and t.requires_grad else None for t in tensors])
