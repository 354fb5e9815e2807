"""Saves tensors for backward, and gets them back as the forward pass saw them.

Much can happen in between. A caller may swap a parameter's `.data`, and a hook on saved tensors may hand back a copy
with other strides. PyTorch's operators would notice, but a kernel would misread the memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ottava._core import torch_internals
from ottava._core.tensors import is_partitioned, is_under_megatron_fsdp
from ottava._ops import admission

_F = TypeVar("_F", bound=type[torch.autograd.Function])


class _View(NamedTuple):
    """A view of a parameter that Megatron-FSDP may move. The view itself would go on showing the old memory."""

    parameter: Tensor
    offset: int  # In elements, from the start of the parameter.

    @staticmethod
    def of(x: Tensor) -> "_View | None":
        """Returns the description of `x` if it is such a view."""
        base = torch_internals.base_of(x)
        if base is None or not is_under_megatron_fsdp(base):
            return None
        return _View(base, int(x.storage_offset() - base.storage_offset()))


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    view: _View | None

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        return _Layout(x.shape, x.dtype, x.device, x.stride(), _View.of(x))


def save(ctx: Any, tensors: Sequence[Tensor]) -> None:
    """Saves aliases of the tensors, which keep their memory if the original's `.data` is swapped, as in `F.linear`.

    The tensors themselves are saved if something looks at them: a hook, or the context of a compiled call. So is a
    parameter that ZeRO-3 or Megatron-FSDP releases until backward, and may then gather into other memory. These are
    checked when they come back.
    """
    is_looked_at = not issubclass(type(ctx), FunctionCtx) or torch_internals.saved_tensors_are_hooked()
    if is_looked_at or any(map(_may_be_released, tensors)):
        ctx.layouts = list(map(_Layout.of, tensors))
        ctx.save_for_backward(*tensors)
    else:
        ctx.layouts = None
        ctx.save_for_backward(*[x.detach() for x in tensors])


def _may_be_released(x: Tensor) -> bool:
    """Returns whether `x` is a parameter that ZeRO-3 or Megatron-FSDP manages, or a view of one."""
    if (base := torch_internals.base_of(x)) is not None:
        x = base
    return is_partitioned(x) or is_under_megatron_fsdp(x)


def checks_later_hooks(function: _F) -> _F:
    """Makes `restore` also check what comes back from a hook that is put on a tensor after `save`.

    Every autograd function that calls `save` has this decorator. It costs nothing until such a hook is registered.
    """

    def note_layouts(ctx: Any) -> None:
        if ctx.layouts is None:
            ctx.layouts = list(map(_Layout.of, ctx.saved_tensors))

    torch_internals.before_hooking_one_saved_tensor(function, note_layouts)
    return function


def keeps_layouts(ctx: Any) -> bool:
    """Returns whether `save` kept aliases, which come back with the strides and the alignment that they had."""
    return ctx.layouts is None


def restore(ctx: Any) -> Sequence[Tensor]:
    """Returns the saved tensors. Unless the graph is retained the node drops them, so each is freed after its use."""
    saved = torch_internals.take_saved_tensors(ctx)
    if ctx.layouts is None:
        return saved
    return [_as_saved(x, layout) for x, layout in zip(saved, ctx.layouts, strict=True)]


def _as_saved(x: Tensor, layout: _Layout) -> Tensor:
    if layout.view is not None:
        parameter, offset = layout.view
        x = parameter.as_strided(layout.shape, layout.strides, parameter.storage_offset() + offset)
    if x.shape != layout.shape:
        raise RuntimeError(
            f"A tensor that was saved for backward with shape {list(layout.shape)} has come back with shape "
            f"{list(x.shape)}. A parameter that is released after the forward pass must be gathered for backward"
        )
    if (x.dtype, x.device) != (layout.dtype, layout.device):
        x = x.to(layout.device, layout.dtype)
    if x.stride() == layout.strides:
        return x
    # Any gaps come back too, because a kernel may rely on them to align its rows.
    distinct = x[tuple(slice(None if stride else 1) for stride in layout.strides)]  # It may have been expanded.
    return admission.with_strides(distinct, layout.strides).expand(layout.shape)
