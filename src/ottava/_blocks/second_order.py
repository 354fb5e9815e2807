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

# A formula takes a block's inputs and what its forward pass saved, and returns the outputs in plain PyTorch.
Formula = Callable[[Any, Any], Sequence[Tensor]]


class _Inputs(NamedTuple):
    """A block's input tensors. The activations among them have no memory, only their place in the graph."""

    tensors: Sequence[Tensor]
    activations: Sequence[Tensor]
    versions: list[int | None]  # Those of the other tensors.


def allow(y: Tensor, tensors: Sequence[Tensor], activations: Sequence[Tensor], are_saved: bool) -> None:
    """Lets the block that made `y` from these tensors be differentiated twice.

    This holds no memory for the `activations` among them, unless they `are_saved` for backward anyway. The block's
    `saved.input_values()` must give their values, in this order.
    """
    if (node := y.grad_fn) is not None:
        inputs, aliases = list(tensors), []
        for x in () if are_saved and not torch_internals.saved_tensors_are_hooked() else activations:
            aliases.append(alias := torch_internals.graph_alias(x))
            alias.data = x.new_empty(0)
            inputs[next(place for place, other in enumerate(inputs) if other is x)] = alias
        node.formula_inputs = _Inputs(inputs, aliases, _versions(inputs, aliases))  # type: ignore[attr-defined]


def is_needed(ctx: Any, grads: Sequence[Tensor]) -> bool:
    """Returns whether this backward pass must run in plain PyTorch, and can."""
    if getattr(ctx, "formula_inputs", None) is None:
        return False
    if (
        torch.is_grad_enabled()
        or torch_internals.is_transformed_or_traced()
        or any(map(torch_internals.is_batched, grads))
    ):
        return True
    if not torch_internals.graph_is_retained():
        ctx.formula_inputs = None
    return False


def gradients(ctx: Any, saved: Any, grads: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns the gradients of a block's input tensors by its formula."""
    tensors, aliases, versions = ctx.formula_inputs
    if _versions(tensors, aliases) != versions:
        raise RuntimeError("A parameter that is needed for a gradient has been modified by an inplace operation")
    if any(gemm.input is not None for gemm in ctx.context.gemms):
        warn_once("A backward pass with create_graph=True or with batched gradients runs in high precision.")
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch_internals.no_autocast():
        for alias, values in zip(aliases, saved.input_values() if aliases else (), strict=True):
            alias.data = values.detach()
        # New nodes, so that a weight which also made an activation is not counted on that path too.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        results = zip(ctx.block.formula(unflatten(ctx.structure, inputs), saved), grads, strict=True)
        outputs, given = zip(*[(y, grad) for y, grad in results if y.requires_grad], strict=True)
        learned = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(outputs, learned, given, create_graph=differentiable))
    return [next(found) if x.requires_grad else None for x in inputs]


def with_values(y: Tensor, values: Tensor) -> Tensor:
    """Returns `values` with the derivative of `y`, for a product whose input may not have been saved."""
    return y + (values - y).detach()


def _versions(tensors: Sequence[Tensor], aliases: Sequence[Tensor]) -> list[int | None]:
    skipped = set(map(id, aliases))
    return [torch_internals.version(tensor) for tensor in tensors if id(tensor) not in skipped]
