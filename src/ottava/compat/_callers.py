"""What Lightning expects of Transformer Engine's classes. They change only once Ottava has taken its name."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn


def adapt(api: ModuleType) -> None:
    for name in api.__all__:
        kind = getattr(api, name)
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            kind.__module__ = _Home(kind.__module__)
    _take_torch_arguments(api.Linear, _linear)
    _take_torch_arguments(api.LayerNorm, _layer_norm)


class _Home(str):
    """A `__module__` that reads as Transformer Engine's on an instance, and stays Ottava's on the class.

    Lightning asks the instances, to tell whether a model is converted. Pickle and `inspect` ask the class, so a
    pickled model still loads without the alias.
    """

    def __get__(self, instance: object, owner: type | None = None) -> str:
        return str(self) if instance is None else "transformer_engine.pytorch"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _take_torch_arguments(kind: Any, translate: Callable[..., dict[str, Any]]) -> None:
    """Lightning's `init_module` puts `kind` in `torch.nn`. There, `Linear(a, b, False)` must mean no bias."""
    initialize, signature = kind.__init__, inspect.signature(translate)

    @functools.wraps(initialize)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        if getattr(nn, kind.__name__) is kind and _fits(signature, args, kwargs):
            args, kwargs = (), translate(*args, **kwargs)
        initialize(self, *args, **kwargs)

    kind.__init__ = __init__


def _fits(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _linear(
    in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    sizes = {"in_features": in_features, "out_features": out_features}
    return sizes | {"bias": bias, "device": device, "params_dtype": dtype}


def _layer_norm(
    normalized_shape: Any,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
    bias: bool = True,
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> dict[str, Any]:
    if not (elementwise_affine and bias):
        raise NotImplementedError(
            "Ottava's LayerNorm has replaced torch.nn.LayerNorm, and always has a weight and a bias. "
            "Build this norm outside init_module, or as torch.nn.modules.LayerNorm"
        )
    return {"normalized_shape": normalized_shape, "eps": eps, "device": device, "dtype": dtype}
