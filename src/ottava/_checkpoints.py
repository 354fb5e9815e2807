"""Load a whole checkpoint or none of it, and export one for other libraries. See docs/checkpoints.md."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ottava._files import read_state_dict
from ottava._fp8_weight import Fp8Weight
from ottava._nn import checks
from ottava._nn.base import Module
from ottava._nn.scaled import Scaled, check_saved
from ottava._nn.stored import SCALES, saved_weight
from ottava._scaling.region import checked_recipe
from ottava.recipe import DelayedScaling, Recipe

_EXTRA_STATE = "_extra_state"


def export_state_dict(model: nn.Module, target: Literal["torch", "te"] = "torch") -> dict[str, Any]:
    """A state dict that stock PyTorch modules, or Transformer Engine's, load strictly. Its weights are not FP8."""
    checks.one_of("target", target, ("torch", "te"))
    state = model.state_dict()
    for prefix, module in _prefixed(model):
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, Fp8Weight):
                state[prefix + name] = weight.dequantize().contiguous()
                del state[prefix + name + SCALES]
        if isinstance(module, Module) and target == "torch":
            del state[prefix + _EXTRA_STATE]
        elif isinstance(module, Module):
            state[prefix + _EXTRA_STATE] = torch.empty(0, dtype=torch.uint8, device="cpu")
    return state


def declare_recipe(model: nn.Module, recipe: Recipe | None = None) -> None:
    """Give the model the state that it would have after training under `recipe`, with no history in it.

    `torch.distributed.checkpoint` loads in place, so the tensors must have their sizes beforehand.
    """
    recipe = checked_recipe(True, recipe)
    for module in model.modules():
        if isinstance(module, Scaled) and isinstance(recipe, DelayedScaling):
            module._scaling.declare(recipe.amax_history_len, module._home())


def load_checkpoint(model: nn.Module, source: str | os.PathLike[str] | Mapping[str, Any], strict: bool = True) -> None:
    """Load a state dict, a file, or a folder that `save_pretrained` wrote. No code from it is run.

    It is checked in full first. If it is damaged or does not fit, this raises ValueError and changes nothing.
    """
    state = dict(source) if isinstance(source, Mapping) else read_state_dict(Path(source))
    expected = _slots(model)
    for key in [key for key in state if key + SCALES in state and key in expected]:
        owner = model.get_submodule(key.rpartition(".")[0])
        if not isinstance(owner, Scaled) and (weight := saved_weight(state, key, expected[key].dtype)) is not None:
            state[key] = weight.dequantize()
            del state[key + SCALES]
    if strict:
        _check_keys(expected, state)
    for key, tensor in expected.items():
        found = state.get(key, tensor)
        if not isinstance(found, Tensor) or found.shape != tensor.shape or (found.is_meta and key in state):
            described = f"{found.device.type} tensor {list(found.shape)}" if isinstance(found, Tensor) else type(found)
            raise ValueError(f"{key} must be a tensor {list(tensor.shape)} with data, not a {described}")
        if key in state and tensor.is_meta:
            raise ValueError(f"The model's {key} is on the meta device. Call model.to_empty(device=...) first")
        if key in state and tensor.is_floating_point() and tensor.itemsize > 1:
            saved_weight(state, key, tensor.dtype)  # FP8 without its scales raises.
    check_saved(model, state, "")
    model.load_state_dict(state, strict=False)


def _prefixed(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name and f"{name}.", module) for name, module in model.named_modules(remove_duplicate=False)]


def _slots(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, under each of their names."""
    saved = model.state_dict(keep_vars=True)
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {key: tensor for key, tensor in own.items() if key in saved}


def _check_keys(expected: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """A tied weight needs only one of its names."""
    given = {id(expected[key]) for key in state if key in expected}
    missing = [key for key, tensor in expected.items() if id(tensor) not in given]
    surplus = [key for key in state if key.removesuffix(SCALES) not in expected and not key.endswith(_EXTRA_STATE)]
    faults = [
        f"{verb} {', '.join(map(repr, keys[:3]))}{f' and {len(keys) - 3} more' if len(keys) > 3 else ''}"
        for verb, keys in (("the checkpoint lacks", missing), ("the model has no use for", surplus))
        if keys
    ]
    if faults:
        raise ValueError(f"The keys differ: {'; '.join(faults)}")
