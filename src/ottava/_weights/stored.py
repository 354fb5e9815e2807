"""How a module saves, loads and moves the weights that it stores in FP8. See docs/checkpoints.md."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ottava._core.formats import BLOCK_2D, E4M3, Cast, QuantFormat
from ottava._core.tensors import local_part, with_local_part
from ottava._weights.fp8_weight import Fp8Weight, are_powers_of_two, stored_scale_shape
from ottava._weights.guards import check_saved_by_peft
from ottava._weights.sharded import ToGatherInFp8, without_gathering

SCALES = "_scale_inv"  # After a weight's key, the key of its inverse scales.
_SCALE_DTYPES = torch.float32, torch.bfloat16  # Some published checkpoints have the second.
SAVED_IN_BLOCKS = QuantFormat(E4M3, BLOCK_2D, power_of_two=True)


def stored_weights(module: nn.Module) -> dict[str, Fp8Weight]:
    """Returns a module's own parameters that are stored in FP8, by name."""
    parameters: dict[str, Any] = module._parameters
    return {name: weight for name, weight in parameters.items() if isinstance(weight, Fp8Weight)}


def save(module: nn.Module, destination: dict[str, Any], prefix: str) -> None:
    """Replaces each FP8 weight in a state dict by two plain tensors: its codes and its inverse scales."""
    for name, weight in stored_weights(module).items():
        check_saved_by_peft(prefix + name)
        destination[prefix + name] = weight.codes.contiguous()
        destination[prefix + name + SCALES] = weight.inverse_scales.contiguous()
        vars(module).setdefault(name + SCALES, None)  # A distributed checkpoint looks each key up on its module.
    for name, (parameter, part) in _gathered_weights(module).items():
        destination[prefix + name] = with_local_part(parameter, part.held.detach())
        if part.is_frozen:
            destination[prefix + name + SCALES] = part.gathering.inverse_scales
            vars(module).setdefault(name + SCALES, None)


def frozen_shards(module: nn.Module) -> dict[str, Tensor]:
    """Returns by name a module's own parameters that are stored in FP8 and sharded."""
    return {name: parameter for name, (parameter, part) in _gathered_weights(module).items() if part.is_frozen}


def _gathered_weights(module: nn.Module) -> dict[str, tuple[Tensor, ToGatherInFp8]]:
    """Returns by name a module's own parameters that FSDP gathers in FP8, each with this rank's part of it."""
    parts = {name: (p, local_part(p.detach())) for name, p in module._parameters.items() if p is not None}
    return {name: (p, part) for name, (p, part) in parts.items() if isinstance(part, ToGatherInFp8)}


def saved_weight(state_dict: Mapping[str, Any], key: str, dtype: torch.dtype) -> Fp8Weight | None:
    """Returns the weight at `key` if it was saved in FP8. Raises ValueError if its parts do not fit together."""
    values, scales = state_dict.get(key), state_dict.get(key + SCALES)
    if not isinstance(values, Tensor) or (scales is None and values.itemsize > 1):
        return None
    if values.dtype != E4M3 or values.ndim not in (2, 3):
        raise ValueError(f"{key} must be a matrix in high precision, or in {E4M3} beside {key}{SCALES}")
    if not isinstance(scales, Tensor):
        raise ValueError(f"{key} is in FP8, and its scales, {key}{SCALES}, are missing")
    format = SAVED_IN_BLOCKS if scales.ndim == values.ndim else QuantFormat(E4M3)  # Nothing else in the file says it.
    if scales.shape != stored_scale_shape(format, values.shape) or scales.dtype not in _SCALE_DTYPES:
        raise ValueError(
            f"{key}{SCALES} is {scales.dtype} {list(scales.shape)}, which cannot scale {list(values.shape)}"
        )
    if not scales.is_meta and not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{key}{SCALES} has a scale that is not finite and positive")
    return Fp8Weight(values, scales.to(values.device, format.scale_dtype), Cast.to(format), dtype)


def prepare_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
    """Joins saved bytes with their scales, so that PyTorch can copy them into either kind of parameter."""
    gathered = _gathered_weights(module)
    for name, parameter in module._parameters.items():
        key = prefix + name
        if parameter is None or key not in state_dict:
            continue
        if name in gathered and gathered[name][1].is_frozen:
            _prepare_frozen_shard(gathered[name][1], state_dict, key, assign)
            continue
        if (weight := saved_weight(state_dict, key, parameter.dtype)) is not None:
            state_dict[key] = weight if isinstance(parameter, Fp8Weight) else weight.dequantize()
            del state_dict[key + SCALES]
        if isinstance(parameter, Fp8Weight):
            parameter.history.was_read = False  # What is loaded was not computed from it.
        source = state_dict[key]
        if assign and isinstance(parameter, Fp8Weight) and getattr(source, "shape", None) == parameter.shape:
            state_dict[key] = parameter.changed_like(source.new_empty(0), blank=True).copy_(source.detach())
        elif assign and name in gathered and isinstance(source, Tensor):
            values = without_gathering(local_part(source.detach()))
            state_dict[key] = with_local_part(source, ToGatherInFp8(values, gathered[name][1].gathering))


def _prepare_frozen_shard(part: ToGatherInFp8, state_dict: dict[str, Any], key: str, assign: bool) -> None:
    """Takes the scales of a sharded FP8 weight, and leaves its codes in a form that PyTorch can copy or assign."""
    saved: Any = saved_weight(state_dict, key, part.dtype)
    own: Any = part.gathering.inverse_scales
    if saved is None or saved.inverse_scales.shape != own.shape or local_part(saved.codes).shape != part.shape:
        raise ValueError(
            f"{key} is stored in FP8 and sharded, so it loads only from shards in FP8 with the same kind of scales. "
            "Load any other form before fully_shard"
        )
    format = part.gathering.cast.format
    if format.per_tensor and format.power_of_two and not are_powers_of_two(saved.inverse_scales):
        raise ValueError(f"{key}{SCALES} is no power of two, as the sharded weight's is. Load it before fully_shard")
    del state_dict[key + SCALES]
    gathering = part.gathering._replace(
        inverse_scales=saved.inverse_scales if assign else own.copy_(saved.inverse_scales)
    )
    state_dict[key] = with_local_part(saved.codes, ToGatherInFp8(local_part(saved.codes), gathering, part.dtype))


@contextmanager
def moved_apart(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Hides the FP8 weights from `Module._apply`, which would widen them, and changes their device or dtype here."""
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
