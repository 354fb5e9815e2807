"""Moves rows between their tokens and a matrix that is sorted by expert. Each direction is the other's backward pass.

`places` is int32 `[tokens, choices]`. It names each row at most once, and an entry that is out of range names none.
"""

from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from ottava import _ops
from ottava._blocks import saving
from ottava._blocks.function import admitted
from ottava._core import torch_internals
from ottava._core.groups import inverted, taken


def dispatch(x: Tensor, places: Tensor, height: int) -> Tensor:
    """Returns `height` rows, each of which is the row of `x` whose places name it, or else zeros."""
    return _Dispatch.apply(x, places, height)


def combine(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns each token's sum of the rows that its places name, times its FP32 `weights` if there are any."""
    return _Combine.apply(rows, places, weights)


def _combined(*tensors: Tensor) -> Tensor:
    ops = _ops.select_grouped(tensors[0].device)
    return ops.combine(*admitted(ops, [x.contiguous() for x in tensors]))


class _Dispatch(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, height: int) -> Tensor:
        saving.save(ctx, [places])
        return _combined(x, (inverted(places, height) // places.shape[1])[:, None])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _combined(grad, *saving.restore(ctx)), None, None


class _Combine(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
        ctx.height, given = len(rows), [places] if weights is None else [places, weights]
        saving.save(ctx, [*given, rows] if ctx.needs_input_grad[2] else given)
        return _combined(rows, *given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        places, *others = saving.restore(ctx)
        sources, weights_grad = inverted(places, ctx.height), None
        tokens = sources // places.shape[1]
        if ctx.needs_input_grad[2]:
            ops = _ops.select_grouped(grad.device)
            weights_grad = taken(
                ops.row_dots(*admitted(ops, [others[1].contiguous(), grad.contiguous(), tokens])), places
            )
        row_weights = [taken(weights.flatten(), sources)[:, None] for weights in others[:1]]
        return _combined(grad, tokens[:, None], *row_weights), None, weights_grad
