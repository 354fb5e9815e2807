"""A differentiable backward for the blocks of a converted model, for `create_graph=True` and for batched gradients.

A forward pass cannot know that one will be asked for, so it keeps nothing more than usual. The block is instead written
out again in plain PyTorch, on the values that it did keep, and autograd differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._blocks.tree import unflatten
from ottava._core import torch_internals
from ottava._core.fallback import warn_once

# A formula takes a block's inputs and what its forward pass saved, and returns the output in plain PyTorch.
Formula = Callable[[Any, Any], Tensor]


class _Inputs(NamedTuple):
    """A block's input tensors. The first, which is `x`, has no memory, only its place in the graph."""

    tensors: Sequence[Tensor]
    versions: list[int | None]


def allow(y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Lets the block that made `y` from these tensors be differentiated twice, and returns `y`."""
    if (node := y.grad_fn) is not None:
        x, *others = inputs
        alias = torch_internals.graph_alias(x)
        alias.data = x.new_empty(0)
        node.plain_inputs = _Inputs((alias, *others), _versions(others))  # type: ignore[attr-defined]
    return y


def is_needed(ctx: Any, grad: Tensor) -> bool:
    """Returns whether this backward pass must run in plain PyTorch, and can."""
    if getattr(ctx, "plain_inputs", None) is None:
        return False
    if torch.is_grad_enabled() or torch_internals.is_traced() or torch_internals.is_batched(grad):
        return True
    if not torch_internals.graph_is_retained():
        ctx.plain_inputs = None
    return False


def gradients(ctx: Any, saved: Any, grad: Tensor) -> list[Tensor | None]:
    """Returns the gradients of a block's input tensors by its formula. `saved.input_values` gives those of `x`."""
    (alias, *others), versions = ctx.plain_inputs
    if _versions(others) != versions:
        raise RuntimeError("A parameter that is needed for a gradient has been modified by an inplace operation")
    if any(gemm.input is not None for gemm in ctx.context.gemms):
        warn_once("A backward pass with create_graph=True or with batched gradients runs in high precision.")
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch_internals.no_autocast():
        alias.data = saved.input_values().detach()
        # New nodes, so that a weight which also made `x` is not counted on that path too.
        inputs = [tensor.view_as(tensor) for tensor in (alias, *others)]
        y = ctx.block.formula(unflatten(ctx.structure, inputs), saved)
        found = iter(torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad, create_graph=differentiable))
    return [next(found) if x.requires_grad else None for x in inputs]


def _versions(tensors: Sequence[Tensor]) -> list[int | None]:
    return [torch_internals.version(tensor) for tensor in tensors]
