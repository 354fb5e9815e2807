"""`fp8_weights=True`: replaces the weights of the modules that are converted by their FP8 form."""

from typing import Any

from torch import nn

from ottava._convert import recognize
from ottava._core import torch_internals
from ottava._core.formats import BLOCK, Cast
from ottava._scaling.model_init import stored_cast
from ottava._weights.fp8_weight import Fp8Weight, is_stackable, replace_contents
from ottava.recipe import Recipe


def store_weights(model: nn.Module, modules: dict[str, Any], recipe: Recipe | None) -> dict[str, str]:
    """Stores the weights of these linear layers and experts in FP8 for `recipe`, if one is given.

    Returns what the account has to add about each. If a weight cannot be replaced, it raises before any has been.
    """
    notes = dict.fromkeys(modules, "")
    if recipe is not None:
        _check_storable(modules)
        cast, converted = _cast_for(recipe), set(modules.values())
        read_elsewhere = {
            id(p) for module in model.modules() if module not in converted for p in module.parameters(False)
        }
        for name, module in modules.items():
            weights = recognize.matrices(module)
            if any(id(weight) in read_elsewhere for weight in weights):
                notes[name] = ", but not its weight, which is tied to a module that is left"
            elif any(weight.ndim == 3 and not is_stackable(cast.format, weight.shape[1]) for weight in weights):
                notes[name] = f", but not its weights, whose heights are not multiples of {BLOCK}"
            else:
                for weight in [weight for weight in weights if not isinstance(weight, Fp8Weight)]:
                    replace_contents(weight, Fp8Weight.of(weight, cast, recognize.is_conv1d(module)))
    stored = [name for name, module in modules.items() if isinstance(recognize.matrices(module)[0], Fp8Weight)]
    return notes | dict.fromkeys(stored, ", weight stored in FP8")


def _cast_for(recipe: Recipe) -> Cast:
    """Returns the cast of stored weights. With scales that are powers of two, neighbours can share a GEMM exactly."""
    format = stored_cast(recipe).format
    return Cast.to(format._replace(power_of_two=True) if format.per_tensor else format)


def _check_storable(modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        for weight in recognize.matrices(module):
            if (
                hasattr(weight, "device_mesh")
                or recognize.is_partitioned(weight)
                or torch_internals.is_fully_sharded(module)
            ):
                raise ValueError(
                    f"The weight of {name!r} is sharded, by ZeRO-3, FSDP or tensor parallelism, so it cannot be stored "
                    "in FP8. Convert the model without fp8_weights"
                )
            replace_contents(weight, weight.detach())
