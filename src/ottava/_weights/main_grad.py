"""`fuse_wgrad_accumulation`: a weight's gradient goes into its `main_grad`, without being rounded to its own dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core import torch_internals


def main_grad_proxy(parameters: Sequence[Tensor], overwrite: bool) -> Tensor:
    """Returns a tensor without memory that stands for the weight which has these parameters as its rows.

    It has the dtype of their `main_grad`. Its gradient is added to that, or with `overwrite` replaces it.
    """
    return _IntoMainGrad.apply(overwrite, *parameters)


class _IntoMainGrad(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, overwrite: bool, *parameters: Any) -> Tensor:
        ctx.overwrite, ctx.parameters, first = overwrite, parameters, parameters[0]
        ctx.set_materialize_grads(False)  # The gradient may have been deferred.
        # Some trainers make `main_grad` only after the forward pass.
        dtype = getattr(getattr(first, "main_grad", None), "dtype", torch.float32)
        return torch.empty((), dtype=dtype, device=first.device).expand(sum(map(len, parameters)), first.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(ctx.parameters))
        return None, *add_to_main_grads(ctx.parameters, grad, ctx.overwrite)


def add_to_main_grads(parameters: Sequence[Tensor], grad: Tensor, overwrite: bool) -> Sequence[Tensor | None]:
    """Adds each parameter's rows of `grad` to its `main_grad`, and returns what is left for its `grad`.

    That is nothing, or zeros for a trainer whose hook on the parameter must still fire.
    """
    heights = list(map(len, parameters))
    learned = [pair for pair in zip(parameters, grad.split(heights), strict=True) if pair[0].requires_grad]
    overwrite = overwrite or getattr(parameters[0], "overwrite_main_grad", False)  # TE asks only the first.
    update = torch._foreach_copy_ if overwrite else torch._foreach_add_
    update([_main_grad(parameter) for parameter, _ in learned], [part for _, part in learned])
    for parameter, _ in learned:
        mark_added(parameter)
    if not any(hasattr(parameter, "grad_added_to_main_grad") for parameter, _ in learned):
        return [None] * len(parameters)
    return torch.zeros_like(grad, dtype=parameters[0].dtype).split(heights)


def _main_grad(parameter: Tensor) -> Tensor:
    target = getattr(parameter, "main_grad", None)
    if not isinstance(target, Tensor) or target.shape != parameter.shape:
        raise RuntimeError(
            f"fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape {list(parameter.shape)}. "
            "Set it to torch.zeros_like(weight, dtype=torch.float32)"
        )
    return target


def mark_added(parameter: Any) -> None:
    """Tells a trainer such as Megatron that the parameter's `main_grad` has its gradient."""
    if hasattr(parameter, "grad_added_to_main_grad"):
        parameter.grad_added_to_main_grad = True
