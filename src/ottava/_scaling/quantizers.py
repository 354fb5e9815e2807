"""One quantizer for each recipe: the casts of a linear map, before any state is attached to them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ottava import _device
from ottava._records import E4M3, Accumulate, Cast
from ottava._scaling.plan import Accumulation, GemmPlan
from ottava._scaling.region import Settings
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, MMParams, Recipe


@functools.lru_cache(maxsize=64)
def _casts(fp8_format: Format, headroom: float = 1.0, power_of_two: bool = False, block: int = 0) -> tuple[Cast, Cast]:
    grad_dtype = torch.float8_e5m2 if fp8_format is Format.HYBRID else E4M3
    forward_max, grad_max = fp8_format.value
    return (
        Cast(E4M3, forward_max / headroom, 0.0, power_of_two, block),
        Cast(grad_dtype, grad_max / headroom, 0.0, power_of_two, block),
    )


def _accumulate(choice: MMParams | None, default: Accumulate) -> Accumulate:
    return default if choice is None else "promoted" if choice.use_split_accumulator else "fast"


def _delayed(recipe: DelayedScaling) -> GemmPlan:
    forward, grad = _casts(recipe.fp8_format, headroom=2.0**recipe.margin)
    return GemmPlan(forward, forward, grad)


def _current(recipe: Float8CurrentScaling) -> GemmPlan:
    forward, grad = _casts(recipe.fp8_format, power_of_two=bool(recipe.use_power_2_scales))
    choices = recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad
    return GemmPlan(forward, forward, grad, Accumulation(*map(_accumulate, choices, Accumulation())))


def _block(recipe: Float8BlockScaling) -> GemmPlan:
    forward, grad = _casts(recipe.fp8_format, power_of_two=not recipe.use_f32_scales, block=1)
    weight = forward._replace(block=recipe.w_block_scaling_dim)
    return GemmPlan(forward, weight, grad, Accumulation("promoted", "promoted", "promoted"))


_QUANTIZERS: dict[type, Callable[[Any], GemmPlan]] = {
    DelayedScaling: _delayed,
    Float8CurrentScaling: _current,
    Float8BlockScaling: _block,
}


@functools.cache
def _quantizer(kind: type) -> Callable[[Any], GemmPlan]:
    for known, quantizer in _QUANTIZERS.items():
        if issubclass(kind, known):
            return quantizer
    raise NotImplementedError(f"Ottava does not support the recipe {kind.__name__}")


def gemm_plan(recipe: Recipe) -> GemmPlan:
    kind: type = type(recipe)
    return _quantizer(kind)(recipe)


def runnable(settings: Settings, device: torch.device) -> Recipe | None:
    """The recipe that runs on `device` when these settings are asked for. Warns if it is not FP8 as asked."""
    recipe, path = settings.recipe, _device.path(device)
    if recipe is None or settings.emulate:
        return recipe
    if device.type == "cpu":
        _device.warn_once("FP8 on the CPU is emulated: exactly rounded, and slow. autocast(emulate=True) hides this.")
    elif path.no_fp8:
        instead = "fused kernels run" if path.kernels else "plain PyTorch runs"
        _device.warn_once(f"FP8 was asked for, but {path.no_fp8}. In its place, {instead} in high precision.")
        return None
    elif path.no_block_scaling and isinstance(recipe, Float8BlockScaling):
        _device.warn_once(f"Block scaling was asked for, but {path.no_block_scaling}. Current scaling runs instead.")
        return Float8CurrentScaling()
    return recipe
