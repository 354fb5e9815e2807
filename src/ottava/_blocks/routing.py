"""Moves rows between their tokens and a matrix that is sorted by expert. Each direction is the other's gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _ops
from ottava._blocks import saving
from ottava._blocks.function import admitted
from ottava._core import torch_internals
from ottava._core.groups import Groups, Runs
from ottava._ops import GroupedOps


class Route(NamedTuple):
    """Which row of the sorted matrix each choice of a token is, and the reverse. An entry out of range names none."""

    places: Tensor  # In int32, `[tokens, choices]`. It names each row at most once.
    sources: Tensor  # For each row, the index of its choice in the flattened `places`.

    @staticmethod
    def to_places(places: Tensor, height: int) -> "Route":
        """Returns the route into a matrix of `height` rows."""
        ops, (places,) = _prepared(places)
        return Route(places, ops.invert(places, height))

    @staticmethod
    def of_chunks(sizes: Tensor, order: Tensor, height: int) -> "Route":
        """Returns the route whose rows are chunks of these sizes, and whose tokens are the same chunks in `order`."""
        ops, (sizes, order) = _prepared(sizes, order)
        return Route.to_places(ops.reorder(sizes, order, height)[:, None], height)


def lay_out(runs: Runs, use_reference: bool = False) -> Groups:
    """Returns where each choice lies in the grouped matrix. With `use_reference`, no kernel runs."""
    ops, (counts,) = _prepared(runs.counts, use_reference=use_reference)
    return ops.lay_out(runs._replace(counts=counts))


def dispatch(x: Tensor, route: Route) -> Tensor:
    """Returns the sorted matrix, in which each row is its token's row of `x`, or else zeros."""
    return _Dispatch.apply(x, *route)


def combine(rows: Tensor, route: Route, weights: Tensor | None = None) -> Tensor:
    """Returns each token's sum of its rows, times its FP32 `weights` if there are any.

    With one choice for each token and no weights, `rows` may be a vector.
    """
    return _Combine.apply(rows, weights, *route)


def _prepared(*tensors: Tensor, use_reference: bool = False) -> tuple[GroupedOps, list[Tensor]]:
    """Returns the operations for the device of these tensors, and the tensors in a form that those can read."""
    ops = _ops.select_grouped(tensors[0].device, use_reference)
    return ops, admitted(ops, [x.contiguous() for x in tensors])


@saving.checks_later_hooks
class _Dispatch(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, sources: Tensor) -> Tensor:
        saving.save(ctx, [places, sources])
        ops, (x,) = _prepared(x)
        return ops.take(x, sources, places.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return combine(grad, Route(*saving.restore(ctx))), None, None


@saving.checks_later_hooks
class _Combine(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, places: Tensor, sources: Tensor) -> Tensor:
        given = [] if weights is None else [weights]
        saving.save(ctx, [places, sources, *given, *([rows] if ctx.needs_input_grad[1] else [])])
        ops, (rows, places, *given) = _prepared(rows, places, *given)
        is_copy = places.shape[1] == 1 and weights is None
        return ops.take(rows, places.view(-1)) if is_copy else ops.combine(rows, places, *given)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        places, sources, *others = saving.restore(ctx)
        if not others:
            return dispatch(grad, Route(places, sources)), None, None, None
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A weighted sum of rows has no second derivative, so create_graph=True cannot be used"
            )
        ops, (grad, weights, *rows) = _prepared(grad, *others)
        choices, weights_grad = places.shape[1], None
        if ctx.needs_input_grad[1]:
            weights_grad = ops.take(ops.row_dots(rows[0], grad, sources, choices), places.view(-1)).view(places.shape)
        return ops.take(grad, sources, choices, weights), weights_grad, None, None
