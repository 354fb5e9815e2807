"""The backward of `[norm], GEMM`, with which every block opens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._autograd import steps, weights
from ottava._autograd.steps import Kept
from ottava._ops import Ops
from ottava._records import Norm
from ottava._scaling.plan import GemmPlan


class Opening(NamedTuple):
    """What the forward pass kept."""

    input: Kept
    norm: Norm | None
    stats: Tensor | None
    weight: Kept
    rest: Sequence[Tensor]
    transposed_weight: bool = False


def backward(
    ops: Ops,
    plan: GemmPlan,
    kept: Opening,
    grad: list[Any],
    dtype: torch.dtype,
    bypass: Tensor | None,
    biases: Sequence[Tensor | None],
    needs: Sequence[Any],
) -> list[Tensor | None]:
    """The gradients of the input, the norm's weight and bias, the GEMM's weight, and the block's biases.

    `needs` has their dtypes, in that order, and `biases` their partial sums. `bypass` is added to the first. `grad`
    holds the rows and the columns of the product's gradient, and is emptied so that each is freed once it is used.
    """
    (rows, columns), norm, dx, norm_sums = grad, kept.norm, None, [None, None]
    grad.clear()
    if any(needs[:3]):
        dx = weights.dgrad(ops, plan, rows, kept.weight, dtype, kept.rest)
        if norm is not None:
            dx, *norm_sums = ops.normalize_backward(dx, kept.input.source, norm, kept.stats, bypass)
        elif bypass is not None:
            dx += bypass
    del rows

    partials, dtypes = [*norm_sums, *biases], [*needs[1:3], *needs[4:]]
    jobs, source = steps.sums_to_finish(partials, dtypes), steps.kept_columns(plan.input, kept.input)
    again = steps.columns_again(plan.input, kept.input) if needs[3] is not None and source is None else None
    if again is not None and norm is not None:
        (_, source, _), totals = ops.renormalize_and_sum(kept.input.source, norm, kept.stats, again, jobs)
    else:
        totals = ops.sum_partials(jobs) if jobs else []
        if again is not None:
            source = ops.cast(kept.input.source, dtype, again).columns
    weight_grad = None
    if needs[3] is not None:
        weight_grad = weights.wgrad(ops, plan, columns, steps.present(source), needs[3], kept.transposed_weight)
    gamma_grad, beta_grad, *bias_grads = steps.spread(totals, partials, dtypes)
    return [dx if needs[0] else None, gamma_grad, beta_grad, weight_grad, *bias_grads]
