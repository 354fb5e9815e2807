"""Logits that are not computed until something needs them.

A model's own code runs on them. They note what it does, so long as that is a reshape, a scale or a softcap, and turn
its call of `F.cross_entropy` into the fused loss. So no model's treatment of its logits has to be known beforehand.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ottava._convert.head import Head, is_linear, sharding_hooks
from ottava._convert.lazy import METADATA, name_of
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._core.tensors import autocast_dtype
from ottava._nn.loss import checked_loss, chunked_loss, linear_loss

_ADVICE = "Convert the model without fused_loss, or call it without labels"
_SAME_VALUES = {"float", "to", "contiguous", "view", "reshape", "flatten"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_REFUSED = _WRITES | {"register_hook", "retain_grad"}


class _Steps(NamedTuple):
    """What has been done to the head's results `z`: they are `scale * z`, or with a cap, `cap * tanh(scale * z)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "_Steps":
        return _Steps(self.scale * factor) if self.cap is None else _Steps(self.scale, self.cap * factor)


class DeferredLogits(Tensor):
    """Stands for the result of a head on `hidden`. It has no memory, and cannot be written to."""

    _head: Head
    _hidden: Tensor
    _steps: _Steps
    _logits: Tensor | None = None  # Once they have been read.

    def __new__(cls, head: Head, hidden: Tensor, steps: _Steps, dtype: torch.dtype) -> "DeferredLogits":
        geometry = hidden.new_empty(()).expand(*hidden.shape[:-1], head.module.out_features)
        self = torch_internals.wrapper_like(cls, geometry, dtype)
        self._head, self._hidden, self._steps = head, hidden, steps
        return self

    @staticmethod
    def of(module: nn.Module, hidden: Tensor) -> "DeferredLogits":
        """Returns what stands for `module(hidden)`."""
        mixed = autocast_dtype(hidden)
        return DeferredLogits(Head(module, mixed), hidden, _Steps(), mixed or hidden.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if name in METADATA:
            return torch_internals.without_torch_function(function, *args, **kwargs)
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, DeferredLogits):
            if name in _REFUSED or (name.endswith("_") and not name.endswith("__")):
                raise RuntimeError(
                    f"The logits of a fused loss cannot be changed in place or watched, as by {name}. {_ADVICE}"
                )
            if first._logits is None and (result := first._deferred(function, name, args, kwargs)) is not None:
                return result
        args, kwargs = torch_internals.map_tensors(
            lambda x: x._computed(name) if isinstance(x, cls) else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"The logits of a fused loss have no memory, which {operator} needs. {_ADVICE}")

    def _deferred(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the result of a function of these logits, if that needs none of their values."""
        if function is F.cross_entropy:
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            return self._loss(**call.arguments)
        if any(isinstance(x, Tensor) for x in torch_internals.flatten((args[1:], kwargs))[0]):
            return None
        hidden, steps, dtype = self._hidden, self._steps, self.dtype
        if name in ("mul", "div", "__rmul__") and len(args) == 2 and not kwargs and args[1] > 0:
            steps = steps.times(1 / args[1] if name == "div" else args[1])
        elif name == "tanh" and steps.cap is None:
            steps = steps._replace(cap=1.0)
        elif name == "__getitem__" and (index := _token_index(args[1], self.ndim)) is not None:
            hidden = hidden[index]
        elif name in _SAME_VALUES and (
            name != "to" or args[1:] + tuple(kwargs.values()) in ((dtype,), (torch.float32,))
        ):
            like = function(torch.empty(self.shape, dtype=dtype, device="meta"), *args[1:], **kwargs)
            if like.shape[-1:] != self.shape[-1:] or like.dtype not in (dtype, torch.float32):
                return None
            hidden, dtype = hidden.reshape(*like.shape[:-1], hidden.shape[-1]), like.dtype
        else:
            return None
        return DeferredLogits(self._head, hidden, steps, dtype)

    def _loss(self, target: Tensor, ignore_index: int, reduction: Any, label_smoothing: float, **others: Any) -> Any:
        """Returns the fused loss, given the arguments of `F.cross_entropy`, or None if it does not take them."""
        if (
            self.ndim != 2
            or target.is_floating_point()
            or any(others[n] is not None for n in others.keys() - {"input"})
        ):
            return None
        head, (scale, cap) = self._checked_head(), self._steps
        head.require_unchanged()
        if not head.has_same_parameters():
            return None
        loss = checked_loss(ignore_index, label_smoothing, cap, scale * (cap or 1.0), z_loss=0.0)
        module = head.module

        def of(hidden: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
            if is_linear(module):
                return linear_loss(hidden, module.weight, module.bias, target, loss, reduction)
            return chunked_loss(call, module.out_features, hidden, target, loss, reduction)

        def without_hooks(hidden: Tensor) -> Tensor:
            head.require_unchanged()
            return type(module).forward(module, hidden)

        with self._autocast():
            if not sharding_hooks(module):
                return self._watched(of(self._hidden, head))
            # Ranks have different numbers of chunks, and must each call the module once. So it returns the loss.
            vars(module)["forward"] = partial(of, call=without_hooks)
            try:
                return self._watched(module(self._hidden))
            finally:
                del vars(module)["forward"]

    def _computed(self, reader: str) -> Tensor:
        """Returns the values, with their graph."""
        if torch_internals.inside_autograd_function():
            raise RuntimeError(f"The logits of a fused loss cannot pass through a custom autograd function. {_ADVICE}")
        if self._logits is None:
            head, (scale, cap) = self._checked_head(), self._steps
            with torch.enable_grad(), self._autocast():
                logits = self._watched(head(self._hidden))
                logits = logits if scale == 1 else logits * scale
                self._logits = (logits if cap is None else logits.tanh() * cap).to(self.dtype)
            warn_once(f"The logits of a model with a fused loss are computed after all, because {reader} reads them.")
        return self._logits

    def _watched(self, result: Tensor) -> Tensor:
        """Returns something that was computed by the head, whose backward pass will make the head stale."""
        if result.requires_grad:
            result.register_hook(lambda _, head=self._head: setattr(head, "is_stale", True))
        return result

    def _checked_head(self) -> Head:
        if self._head.is_stale:
            raise RuntimeError(
                "The logits of a fused loss are computed when they are read, so read them before backward, while the "
                "weights are still the same"
            )
        return self._head

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._head.autocast, enabled=self._head.autocast is not None)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredLogits(shape={list(self.shape)}, dtype={self.dtype})"


def _token_index(index: Any, ndim: int) -> tuple[Any, ...] | None:
    """Returns an index as a tuple if it picks whole tokens by slices and integers, and otherwise None."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or type(part) in (slice, int) for part in parts):
        return None
    reaches_classes = len(parts) >= ndim or ... in parts
    return parts if not reaches_classes or parts[-1] == slice(None) else None
