"""`fused_loss=True`: in a training call with labels, a language model's head gives `DeferredLogits`."""

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ottava._convert.head import obstacle
from ottava._convert.logits import DeferredLogits
from ottava._convert.modules import beyond_kernels
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._io.pretrained_keys import is_pretrained_model


class _Thread(threading.local):
    model: nn.Module | None = None  # The one whose head defers.


_thread = _Thread()


class _DeferringHead:
    """Stands for a head while the model's own `forward` runs."""

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> Tensor:
        reason = beyond_kernels(hidden) or obstacle(self._head)
        if not reason and getattr(self._head, "weight", hidden).device != hidden.device:
            reason = "the head is on another device than its input"
        if reason:
            _warn(reason)
            return self._head(hidden)
        return DeferredLogits.of(self._head, hidden)


class FusedLoss(nn.Module):
    """The base class that a language model gains. Its class keeps its name, its module and its signature."""

    _unfused: type[nn.Module]

    @property
    def lm_head(self) -> Any:
        head: Any = self._modules["lm_head"]
        return head if torch.compiler.is_compiling() or _thread.model is not self else _DeferringHead(head)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._unfused,), self.__getstate__()


def language_models(root: nn.Module) -> dict[str, nn.Module]:
    """Returns, by name, the Hugging Face models in `root` that have a linear `lm_head` and take labels."""
    return {
        name: model
        for name, model in root.named_modules()
        if is_pretrained_model(model)
        and hasattr(model._modules.get("lm_head"), "out_features")
        and "labels" in inspect.signature(type(model).forward).parameters
    }


def set_fused_loss(model: Any, fused: bool) -> None:
    """Gives a language model the fused loss, or takes it away."""
    if fused and not isinstance(model, FusedLoss):
        model.__class__ = _fused_class(model.__class__)
    elif not fused and "_unfused" in vars(type(model)):
        model.__class__ = type(model)._unfused


@functools.cache
def _fused_class(original: Any) -> Any:
    place = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        if not (self.training and torch.is_grad_enabled()):
            return original.forward(self, *args, **kwargs)
        if labels is None or torch.compiler.is_compiling() or getattr(self, "_is_replica", False):
            _warn("it is trained without labels" if labels is None else "it is under torch.compile or DataParallel")
            return original.forward(self, *args, **kwargs)
        outer, _thread.model = _thread.model, self
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            _thread.model = outer

    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (FusedLoss, original), {"forward": forward, "_unfused": original, **names})


@torch_internals.constant_under_dynamo
def _warn(reason: str) -> None:
    warn_once(f"A converted model computes all its logits, and not the fused loss, because {reason}.")


def _blank(original: type) -> nn.Module:
    return object.__new__(_fused_class(original))
