"""One quantizer for each recipe. A quantizer is a function that returns the casts of a linear map."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ottava._core.fallback import warn_once
from ottava._core.formats import BLOCK_1D, BLOCK_2D, E4M3, E5M2, Cast, QuantFormat
from ottava._core.microscaling import MXFP8, NVFP4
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
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)

_EMULATED = "is multiplied in BF16, which gives its rounding and not its speed"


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


def _mxfp8(recipe: MXFP8BlockScaling) -> GemmCasts:
    return _in_mxfp8(recipe, MXFP8.block, (32, 32) if recipe.enable_2d_quantization else MXFP8.block)


class _BlocksInMXFP8(Float8BlockScaling):
    """Block scaling as Blackwell runs it: with the same values, and each scale repeated for MXFP8's GEMM."""


def _blocks_in_mxfp8(recipe: Float8BlockScaling) -> GemmCasts:
    return _in_mxfp8(recipe, BLOCK_1D, BLOCK_2D if recipe.w_block_scaling_dim == 2 else BLOCK_1D)


def _in_mxfp8(recipe: Recipe, block: tuple[int, int] | None, weight_block: tuple[int, int] | None) -> GemmCasts:
    forward = MXFP8._replace(block=block)
    grad = forward._replace(dtype=E5M2) if recipe.fp8_format is Format.HYBRID else forward
    return GemmCasts(Cast.to(forward), Cast.to(forward._replace(block=weight_block)), Cast.to(grad))


def _nvfp4(recipe: NVFP4BlockScaling) -> GemmCasts:
    tokens = Cast.to(NVFP4._replace(hadamard=not recipe.disable_rht))
    weight = Cast.to(NVFP4 if recipe.disable_2d_quantization else NVFP4._replace(block=(16, 16)))
    return GemmCasts(tokens, weight, tokens._replace(stochastic=not recipe.disable_stochastic_rounding))


# A recipe gets the first entry of which it is a subclass, so a subclass comes ahead of its base.
_QUANTIZERS: dict[type, Callable[[Any], GemmCasts]] = {
    DelayedScaling: _delayed,
    Float8CurrentScaling: _current,
    Float8TokenScaling: _token,
    _BlocksInMXFP8: _blocks_in_mxfp8,
    Float8BlockScaling: _block,
    MXFP8BlockScaling: _mxfp8,
    NVFP4BlockScaling: _nvfp4,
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
    casts = _quantizer(kind)(recipe)
    return casts._replace(grad=None, backward_override=recipe.backward_override) if recipe.backward_override else casts


def is_per_token(recipe: Recipe | None) -> bool:
    """Returns whether a recipe gives each token of a forward input a scale of its own."""
    cast = None if recipe is None else casts_of(recipe).input
    return cast is not None and cast.format.per_row


def is_microscaled(recipe: Recipe | None) -> bool:
    return isinstance(recipe, MXFP8BlockScaling | NVFP4BlockScaling | _BlocksInMXFP8)


def runnable(settings: Settings, device: torch.device) -> Recipe | None:
    """Returns the recipe that runs on `device` under these settings, and warns if it is not FP8 as it was asked for."""
    recipe, support = settings.recipe, hardware.support(device)
    if recipe is not None and (recipe.fp8_dpa or recipe.fp8_mha):
        warn_once("fp8_dpa and fp8_mha have no effect: attention runs in high precision.")
    if recipe is None or settings.emulate:
        return recipe
    if device.type == "cpu":
        warn_once("FP8 on the CPU is emulated: exactly rounded, and slow. autocast(emulate=True) hides this.")
    elif is_microscaled(recipe) and support.kernels:
        if reason := hardware.microscaled_gemm_problem(device):
            name = "Float8BlockScaling" if isinstance(recipe, _BlocksInMXFP8) else type(recipe).__name__
            warn_once(f"{name} {_EMULATED}, because {reason}.")
        elif recipe.fp8_format is Format.HYBRID:
            warn_once(f"In backward, {type(recipe).__name__} {_EMULATED}, because PyTorch has no such GEMM for E5M2.")
    elif support.no_fp8:
        instead = "fused kernels run" if support.kernels else "plain PyTorch runs"
        warn_once(f"FP8 was asked for, but {support.no_fp8}. In its place, {instead} in high precision.")
        return None
    elif support.no_block_scaling and isinstance(recipe, Float8BlockScaling):
        fits_mxfp8 = recipe.fp8_format is Format.E4M3 and not recipe.use_f32_scales
        override = recipe.backward_override
        # The chip decides and not a trial, which one rank alone may miss: the recipe decides the collectives.
        if fits_mxfp8 and hardware.chip(device.index).capability >= hardware.BLACKWELL:
            in_mxfp8 = _BlocksInMXFP8(w_block_scaling_dim=recipe.w_block_scaling_dim, backward_override=override)
            return runnable(settings._replace(recipe=in_mxfp8), device)
        warn_once(f"Block scaling was asked for, but {support.no_block_scaling}. Current scaling runs instead.")
        return Float8CurrentScaling(backward_override=override)
    return recipe


def runnable_settings(settings: Settings, recipe: Recipe, device: torch.device) -> Settings:
    """Returns the settings with which a recipe without state can run on `device`, and warns of any change."""
    if is_microscaled(recipe) and not settings.emulate and hardware.problem_on_demand("microscaling", device):
        settings = settings._replace(emulate=True)
    if settings.lean and recipe.backward_override:
        warn_once("memory='lean' has no effect with a backward_override, which keeps tensors in high precision.")
    elif settings.lean and not settings.emulate and (support := hardware.support(device)).kernels and support.no_fp8:
        warn_once(f"memory='lean' has no effect, because it keeps tensors in FP8, and {support.no_fp8}.")
    else:
        return settings
    return settings._replace(lean=False)
