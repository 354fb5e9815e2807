"""One quantizer for each recipe. A quantizer is a function that returns the casts of a linear map."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ottava._core.fallback import warn_once
from ottava._core.formats import BLOCK_1D, BLOCK_2D, E4M3, E5M2, Cast, QuantFormat
from ottava._core.operands import Accumulate
from ottava._runtime import hardware
from ottava._scaling.plan import Accumulation, GemmCasts
from ottava._scaling.region import Settings
from ottava.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8TokenScaling,
    Format,
    MMParams,
    Recipe,
)


@functools.lru_cache(maxsize=64)
def _casts(
    fp8_format: Format, headroom: float = 1.0, power_of_two: bool = False, block: tuple[int, int] | None = None
) -> tuple[Cast, Cast]:
    """Returns the casts of the forward tensors and of the gradients."""
    forward = QuantFormat(E4M3, block, power_of_two)
    grad = forward._replace(dtype=E5M2) if fp8_format is Format.HYBRID else forward
    return Cast(forward, forward.max / headroom), Cast(grad, grad.max / headroom)


def _accumulate(choice: MMParams | None, default: Accumulate) -> Accumulate:
    return default if choice is None else "promoted" if choice.use_split_accumulator else "fast"


def _delayed(recipe: DelayedScaling) -> GemmCasts:
    forward, grad = _casts(recipe.fp8_format, headroom=2.0**recipe.margin)
    return GemmCasts(forward, forward, grad)


def _current(recipe: Float8CurrentScaling | Float8TokenScaling) -> GemmCasts:
    forward, grad = _casts(recipe.fp8_format, power_of_two=bool(recipe.use_power_2_scales))
    choices = recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad
    return GemmCasts(forward, forward, grad, Accumulation(*map(_accumulate, choices, Accumulation())))


def _token(recipe: Float8TokenScaling) -> GemmCasts:
    return _by_row(_current(recipe))


@functools.lru_cache(maxsize=64)
def _by_row(casts: GemmCasts) -> GemmCasts:
    return casts._replace(input=casts.input and Cast.to(casts.input.format._replace(per_row=True)))


def _block(recipe: Float8BlockScaling) -> GemmCasts:
    forward, grad = _casts(recipe.fp8_format, power_of_two=not recipe.use_f32_scales, block=BLOCK_1D)
    weight = Cast.to(forward.format._replace(block=BLOCK_2D)) if recipe.w_block_scaling_dim == 2 else forward
    return GemmCasts(forward, weight, grad, Accumulation("promoted", "promoted", "promoted"))


_QUANTIZERS: dict[type, Callable[[Any], GemmCasts]] = {
    DelayedScaling: _delayed,
    Float8CurrentScaling: _current,
    Float8TokenScaling: _token,
    Float8BlockScaling: _block,
}


@functools.cache
def _quantizer(kind: type) -> Callable[[Any], GemmCasts]:
    for known, quantizer in _QUANTIZERS.items():
        if issubclass(kind, known):
            return quantizer
    raise NotImplementedError(f"Ottava does not support the recipe {kind.__name__}")


def casts_of(recipe: Recipe) -> GemmCasts:
    """Returns the casts that a recipe gives a linear map."""
    kind: type = type(recipe)
    return _quantizer(kind)(recipe)


def runnable(settings: Settings, device: torch.device) -> Recipe | None:
    """Returns the recipe that runs on `device` under these settings, and warns if it is not FP8 as it was asked for."""
    recipe, path = settings.recipe, hardware.path(device)
    if recipe is None or settings.emulate:
        return recipe
    if device.type == "cpu":
        warn_once("FP8 on the CPU is emulated: exactly rounded, and slow. autocast(emulate=True) hides this.")
    elif path.no_fp8:
        instead = "fused kernels run" if path.kernels else "plain PyTorch runs"
        warn_once(f"FP8 was asked for, but {path.no_fp8}. In its place, {instead} in high precision.")
        return None
    elif path.no_block_scaling and isinstance(recipe, Float8BlockScaling):
        warn_once(f"Block scaling was asked for, but {path.no_block_scaling}. Current scaling runs instead.")
        return Float8CurrentScaling()
    return recipe
