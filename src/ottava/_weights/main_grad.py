"""`fuse_wgrad_accumulation`: a weight's gradient goes into its `main_grad`, without being rounded to its own dtype.

The GEMM that computes the gradient adds it, where it can. Any other gradient, such as that of a padded weight, reaches
a proxy through autograd and is added there. Either way, the proxy's node then tells the trainer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.operands import MainGrad
from ottava._core.tensors import is_under_megatron_fsdp
from ottava._ops import admission


def main_grad_proxy(parameters: Sequence[Tensor], overwrite: bool) -> Tensor:
    """Returns a tensor without memory that stands for the weight which has these parameters as its rows.

    It has the dtype of their `main_grad`. Its gradient is added to that, or with `overwrite` replaces it.
    """
    return _IntoMainGrad.apply(overwrite, *parameters)


def claimer(proxy: Any) -> Callable[[], MainGrad | None] | None:
    """Returns a function that gives backward the `main_grad` behind `proxy`, or None if this is another kind of proxy.

    When that function gives a `MainGrad`, the block adds to it and returns no gradient for the proxy.
    """
    node = None if proxy is None else proxy.grad_fn
    return partial(_claim, node) if hasattr(node, "was_claimed") else None


def _claim(node: Any) -> MainGrad | None:
    if not torch_internals.will_run(node):
        return None
    into = main_grad_of(node.parameters, node.overwrite)
    node.was_claimed = into is not None
    return into


class _IntoMainGrad(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, overwrite: bool, *parameters: Any) -> Tensor:
        ctx.overwrite, ctx.parameters, ctx.was_claimed, first = overwrite, parameters, False, parameters[0]
        ctx.set_materialize_grads(False)  # The gradient may have been added already, or deferred.
        # Some trainers make `main_grad` only after the forward pass.
        dtype = getattr(getattr(first, "main_grad", None), "dtype", torch.float32)
        return torch.empty((), dtype=dtype, device=first.device).expand(sum(map(len, parameters)), first.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        was_claimed, ctx.was_claimed = ctx.was_claimed, False
        if grad is None and not was_claimed:
            return (None,) * (1 + len(ctx.parameters))
        return None, *add_to_main_grads(ctx.parameters, grad, ctx.overwrite)


def main_grad_of(parameters: Sequence[Tensor], overwrite: bool) -> MainGrad | None:
    """Returns the `main_grad` of these parameters, or None unless a GEMM can write all of them in place."""
    if not all(parameter.requires_grad for parameter in parameters):
        return None
    parts, device = tuple(map(_main_grad, parameters)), parameters[0].device
    if not (admission.are_plain(parts) and all(x.is_contiguous() and x.device == device for x in parts)):
        return None
    return MainGrad(parts, _overwrites(parameters, overwrite)) if len({x.dtype for x in parts}) == 1 else None


def add_to_main_grads(parameters: Sequence[Tensor], grad: Tensor | None, overwrite: bool) -> Sequence[Tensor | None]:
    """Adds each parameter's rows of `grad` to its `main_grad`, and returns what is left for its `grad`.

    That is nothing, or zeros for a trainer whose hook on the parameter must still fire. `grad` is None if its GEMM has
    added it.
    """
    heights, learned = list(map(len, parameters)), [parameter for parameter in parameters if parameter.requires_grad]
    if grad is not None:
        rows = [
            part for part, parameter in zip(grad.split(heights), parameters, strict=True) if parameter.requires_grad
        ]
        torch_internals.update_in_place(list(map(_main_grad, learned)), rows, _overwrites(parameters, overwrite))
    for parameter in learned:
        mark_added(parameter)
    if not any(hasattr(parameter, "grad_added_to_main_grad") for parameter in learned):
        return [None] * len(parameters)
    first = parameters[0]
    return torch.zeros(sum(heights), *first.shape[1:], dtype=first.dtype, device=first.device).split(heights)


def _overwrites(parameters: Sequence[Tensor], overwrite: bool) -> bool:
    return overwrite or bool(getattr(parameters[0], "overwrite_main_grad", False))  # TE asks only the first.


def _main_grad(parameter: Tensor) -> Tensor:
    target = _fsdp_buffer(parameter) if is_under_megatron_fsdp(parameter) else getattr(parameter, "main_grad", None)
    if not isinstance(target, Tensor) or target.shape != parameter.shape:
        raise RuntimeError(
            f"fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape {list(parameter.shape)}. "
            "Set it to torch.zeros_like(weight, dtype=torch.float32)"
        )
    return target


def _fsdp_buffer(parameter: Any) -> Tensor:
    """Returns the `main_grad` that Megatron-FSDP allocates on request, and frees once it has been reduced."""
    if not parameter._gbuf.is_data_distributed:
        raise NotImplementedError(
            "Megatron-FSDP would keep only the last microbatch's fused gradient, because it does not shard this "
            "weight's gradient. Sharding takes the strategy optim_grads or optim_grads_params, and a data-parallel "
            "group of several ranks. Without those, use Megatron's DDP"
        )
    return parameter.get_main_grad()


def mark_added(parameter: Any) -> None:
    """Tells a trainer such as Megatron that the parameter's `main_grad` has its gradient."""
    if hasattr(parameter, "grad_added_to_main_grad"):
        parameter.grad_added_to_main_grad = True
