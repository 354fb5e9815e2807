"""Replaces weights by ones that are stored in FP8, or that FSDP2 gathers in FP8."""

from typing import Any

from torch import Tensor, nn

from ottava._convert import recognize
from ottava._convert.modules import WithGemms
from ottava._core import torch_internals
from ottava._core.formats import BLOCK, Cast
from ottava._core.tensors import is_dtensor, is_partitioned
from ottava._nn.scaled import Scaled
from ottava._scaling.model_init import stored_cast
from ottava._scaling.region import checked_recipe
from ottava._weights.fp8_weight import Fp8Weight, is_stackable, replace_contents
from ottava._weights.sharded import Gathering, ToGatherInFp8, without_gathering
from ottava.recipe import Recipe

Weights = dict[str, list[Any]]  # The matrices of each module, by its name.


def store_weights(model: nn.Module, modules: dict[str, Any], recipe: Recipe | None) -> dict[str, str]:
    """Stores the weights of these linear layers and experts in FP8 for `recipe`, if one is given.

    Returns what the account has to add about each. If a weight cannot be replaced, it raises before any has been.
    """
    notes = dict.fromkeys(modules, "")
    if recipe is not None:
        weights, cast = {name: recognize.matrices(module) for name, module in modules.items()}, _cast_for(recipe)
        _check_replaceable(modules, weights, "stored")
        left = _left(model, modules, weights, cast)
        notes |= {name: f", but not its weight, {reason}" for name, reason in left.items()}
        for name in modules.keys() - left:
            for weight in [weight for weight in weights[name] if not isinstance(weight, Fp8Weight)]:
                replace_contents(weight, Fp8Weight.of(weight, cast, recognize.is_conv1d(modules[name])))
    stored = [name for name, module in modules.items() if isinstance(recognize.matrices(module)[0], Fp8Weight)]
    return notes | dict.fromkeys(stored, ", weight stored in FP8")


def gather_in_fp8(model: nn.Module, recipe: Recipe | None = None) -> dict[str, str]:
    """Makes FSDP2 gather the weights of Ottava's modules, and of converted ones, in FP8. Call it before `fully_shard`.

    `recipe` is the one that they will run with. Returns by name the modules that are left, each with the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    cast = _cast_for(checked_recipe(True, recipe))
    scaled = {name: module for name, module in model.named_modules() if isinstance(module, Scaled)}
    weights = {name: own for name, module in scaled.items() if (own := _gemm_weights(module))}
    modules: dict[str, Any] = {name: scaled[name] for name in weights}
    _check_replaceable(modules, weights, "gathered")
    left = _left(model, modules, weights, cast)
    left |= {name: "which is transposed" for name, module in modules.items() if recognize.is_conv1d(module)}
    left |= {name: "which its own forward reads" for name, x in modules.items() if recognize.has_own_forward(x)}
    for name in modules.keys() - left:
        for weight in [weight for weight in weights[name] if not isinstance(weight, Fp8Weight)]:
            replace_contents(weight, ToGatherInFp8(without_gathering(weight.detach()), Gathering(cast, Fp8Weight)))
    for module in scaled.values():
        if isinstance(module, WithGemms):
            module._stores_fp8 |= any(isinstance(weight, ToGatherInFp8) for weight in module.parameters())
    return {name: f"its weight, {reason}, is gathered in high precision" for name, reason in left.items()}


def _gemm_weights(module: nn.Module) -> list[Tensor]:
    return [p for name, p in module.named_parameters(recurse=False) if p.ndim > 1 and not name.endswith("bias")]


def _left(model: nn.Module, modules: dict[str, Any], weights: Weights, cast: Cast) -> dict[str, str]:
    """Returns by name the modules whose weights cannot be in FP8 alone, each with a clause that says why."""
    taken, left = set(modules.values()), {}
    read_elsewhere = {id(p) for module in model.modules() if module not in taken for p in module.parameters(False)}
    for name, own in weights.items():
        are_stacked = own[0].ndim == 3 or len(getattr(modules[name], "weight_names", ())) > 1
        if any(id(weight) in read_elsewhere for weight in own):
            left[name] = "which is tied to a module that is left"
        elif are_stacked and not all(is_stackable(cast.format, weight.shape[-2]) for weight in own):
            left[name] = f"whose height is not a multiple of {BLOCK}"
    return left


def _cast_for(recipe: Recipe) -> Cast:
    """Returns the cast of stored weights. With scales that are powers of two, neighbours can share a GEMM exactly."""
    format = stored_cast(recipe).format
    return Cast.to(format._replace(power_of_two=True) if format.per_tensor else format)


def _check_replaceable(modules: dict[str, Any], weights: Weights, how: str) -> None:
    for name, module in modules.items():
        for weight in weights[name]:
            if is_dtensor(weight) or is_partitioned(weight) or torch_internals.is_fully_sharded(module):
                raise ValueError(
                    f"The weight of {name!r} is sharded already, by ZeRO-3, FSDP or tensor parallelism, so it cannot "
                    f"be {how} in FP8"
                )
            replace_contents(weight, weight.detach())
