"""Reads PEFT's LoRA layers, so that a fused block can run an adapter beside the GEMM of its base layer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ottava._blocks.low_rank import LowRank
from ottava._core import torch_internals
from ottava._core.sizes import ALIGNMENT
from ottava._core.tensors import joined
from ottava._nn.fusion import Child

_LORA = "peft.tuners.lora.layer"


class _Adapter(NamedTuple):
    down: Any  # The modules, as PEFT holds them.
    up: Any
    dropout: Any
    scale: float


def is_lora(layer: object) -> bool:
    """Returns whether this is PEFT's LoRA wrapper of a linear layer, and no subclass of it."""
    return type(layer).__module__ == _LORA and type(layer).__name__ == "Linear"


def is_param_wrapper(layer: object) -> bool:
    """Returns whether this is PEFT's LoRA wrapper of a parameter, which adds the adapter to it during a call."""
    return type(layer).__module__ == _LORA and type(layer).__name__ == "ParamWrapper"


def is_parametrized_by_lora(module: nn.Module) -> bool:
    """Returns whether PEFT has an adapter added to a weight of this module at the moment."""
    steps = module._modules.get("parametrizations")
    return steps is not None and any(type(step).__module__ == _LORA for step in steps.modules())


def unwrapped(layer: Any) -> Any:
    """Returns the module inside any `ParamWrapper`s. PEFT nests one for each weight that it adapts."""
    return layer.get_base_layer() if is_param_wrapper(layer) else layer


def adapter_settings(module: nn.Module) -> list[tuple[Any, ...]]:
    """Returns, for each of PEFT's wrappers in a module, whether its adapters are disabled and which are active."""
    wrappers: list[Any] = [each for each in module.modules() if hasattr(type(each), "active_adapters")]
    return [(each.disable_adapters, *each.active_adapters) for each in wrappers]


def base_of(layer: Any) -> Any:
    """Returns the layer inside a LoRA wrapper, or else `layer` itself."""
    return layer._modules["base_layer"] if is_lora(layer) else layer


def is_plain(layer: Any) -> bool:
    """Returns whether a call of `layer` adds nothing to its base layer's result but plain LoRA."""
    if not is_lora(layer):
        return True
    if layer.merged:
        return not layer.disable_adapters  # Such a call unmerges.
    has_variant = not layer.disable_adapters and not layer.lora_variant.keys().isdisjoint(layer.active_adapters)
    return not has_variant and all(getattr(adapter.up, "bias", None) is None for adapter in _active(layer))


def children(name: str, layer: Any, kind: type) -> list[Child]:
    """Returns the modules that a call of `layer` would call. Its base layer must be of this `kind`."""
    if not is_lora(layer):
        return [Child(name, layer, kind)]
    found = [Child(name, layer, type(layer)), Child(name, base_of(layer), kind)]
    for down, up, dropout, _ in _active(layer):
        kinds = (
            (down, nn.Linear),
            (up, nn.Linear),
            (dropout, nn.Identity if type(dropout) is nn.Identity else nn.Dropout),
        )
        found += [Child(f"the adapter of {name}", *pair) for pair in kinds]
    return found


def low_rank(layers: Sequence[Any], dtype: torch.dtype) -> LowRank | None:
    """Returns the adapters of layers that share a GEMM as one, in differentiable steps, or None if they have none."""
    if not any(map(is_lora, layers)):
        return None
    ends = list(itertools.accumulate(len(base_of(layer).weight) for layer in layers))
    placed = [(adapter, end) for layer, end in zip(layers, ends, strict=True) for adapter in _active(layer)]
    if not placed:
        is_reference = any(map(_has_disabled_adapter, layers)) and not torch_internals.may_have_backward()
        return _zero_adapter(layers[0], ends[-1], dtype) if is_reference else None
    downs = [adapter.down.weight for adapter, _ in placed]
    rates = [float(getattr(a.dropout, "p", 0.0)) if a.dropout.training else 0.0 for a, _ in placed]
    ups = [adapter.up.weight * adapter.scale for adapter, _ in placed]
    if len(layers) > 1:  # Each adapter's columns are zero outside the rows of its own layer.
        ups = [F.pad(up, (0, 0, end - len(up), ends[-1] - end)) for up, (_, end) in zip(ups, placed, strict=True)]
    if not any(rates):  # The input is then read once for all.
        downs, rates = [joined(downs)], [0.0]
    up = joined(ups, dim=1).to(dtype).contiguous()
    return LowRank(tuple(down.to(dtype).contiguous() for down in downs), up, tuple(rates))


def _zero_adapter(layer: Any, height: int, dtype: torch.dtype) -> LowRank:
    """Returns an adapter that adds nothing, to run in the place of disabled ones in a pass without gradients.

    A block with an adapter rounds at other points than one without, and FP8 magnifies that difference to its own full
    error. But DPO and GRPO need a new adapter to give exactly the results of the disabled one. With gradients
    it would cost memory, and a checkpoint could take it for an adapter that has been enabled again by the recompute.
    """
    weight = base_of(layer).weight
    zeros = functools.partial(torch.zeros, dtype=dtype, device=weight.device)
    return LowRank((zeros(ALIGNMENT, weight.shape[1]),), zeros(height, ALIGNMENT), (0.0,))


def _has_disabled_adapter(layer: Any) -> bool:
    return is_lora(layer) and layer.disable_adapters and any(name in layer.lora_A for name in layer.active_adapters)


def _active(layer: Any) -> list[_Adapter]:
    """Returns the adapters that a call of `layer` adds to its base layer's result."""
    if not is_lora(layer) or layer.disable_adapters or layer.merged:
        return []
    downs, ups, dropouts = (layer._modules[name] for name in ("lora_A", "lora_B", "lora_dropout"))
    names = [name for name in layer.active_adapters if name in downs]
    return [_Adapter(downs[name], ups[name], dropouts[name], layer.scaling[name]) for name in names]
