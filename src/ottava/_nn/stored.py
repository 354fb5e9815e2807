"""How a module saves, loads and moves the weights that it stores in FP8. See docs/checkpoints.md."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ottava._fp8_weight import Fp8Weight, scales_shape
from ottava._records import E4M3, Cast, Matrix

SCALES = "_scale_inv"  # After a weight's key, the key of its inverse scales.


def stored_weights(module: nn.Module) -> dict[str, Fp8Weight]:
    parameters: dict[str, Any] = module._parameters
    return {name: weight for name, weight in parameters.items() if isinstance(weight, Fp8Weight)}


def save(module: nn.Module, destination: dict[str, Any], prefix: str) -> None:
    for name, weight in stored_weights(module).items():
        destination[prefix + name] = weight.codes.contiguous()
        destination[prefix + name + SCALES] = weight.inverse_scales.contiguous()
        vars(module).setdefault(name + SCALES, None)  # A distributed checkpoint looks each key up on its module.


def saved_weight(state_dict: Mapping[str, Any], key: str, dtype: torch.dtype) -> Fp8Weight | None:
    """The weight at `key`, if it was saved in FP8. Raises ValueError if its parts do not fit together."""
    values, scales = state_dict.get(key), state_dict.get(key + SCALES)
    if not isinstance(values, Tensor) or (scales is None and values.itemsize > 1):
        return None
    if values.dtype != E4M3 or values.ndim != 2:
        raise ValueError(f"{key} must be a matrix in high precision, or in {E4M3} beside {key}{SCALES}")
    if not isinstance(scales, Tensor):
        raise ValueError(f"{key} is in FP8, and its scales, {key}{SCALES}, are missing")
    block = Matrix.stored(values, scales).block
    if scales.shape != scales_shape(values.shape, block) or scales.dtype != torch.float32:
        raise ValueError(
            f"{key}{SCALES} is {scales.dtype} {list(scales.shape)}, which cannot scale {list(values.shape)}"
        )
    if not scales.is_meta and not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{key}{SCALES} has a scale that is not finite and positive")
    cast = Cast(E4M3, torch.finfo(E4M3).max, power_of_two=bool(block), block=block)
    return Fp8Weight(values, scales.to(values.device), cast, dtype)


def prepare_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
    """Join saved bytes with their scales, so that PyTorch can copy them into either kind of parameter."""
    for name, parameter in module._parameters.items():
        key = prefix + name
        if parameter is None or key not in state_dict:
            continue
        if (weight := saved_weight(state_dict, key, parameter.dtype)) is not None:
            state_dict[key] = weight if isinstance(parameter, Fp8Weight) else weight.dequantize()
            del state_dict[key + SCALES]
        if isinstance(parameter, Fp8Weight):
            parameter.history.was_read = False  # What is loaded was not computed from it.
        source = state_dict[key]
        if assign and isinstance(parameter, Fp8Weight) and getattr(source, "shape", None) == parameter.shape:
            state_dict[key] = parameter.changed_like(source.new_empty(0), blank=True).copy_(source.detach())


@contextmanager
def moved_apart(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Hide the FP8 weights from `Module._apply`, which would widen them, and change their device or dtype here."""
    weights = stored_weights(module)
    module._parameters.update(dict.fromkeys(weights))
    try:
        yield
    finally:
        module._parameters.update(weights)  # type: ignore[arg-type]
    for weight in weights.values():
        probe = change(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if (probe.device, probe.dtype) != (weight.device, weight.dtype):
            weight.move_like(probe)
