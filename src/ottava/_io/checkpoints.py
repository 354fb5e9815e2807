"""Loads a whole checkpoint or none of it, and exports one for other libraries. See docs/checkpoints.md."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ottava._compile.trace import Compilable
from ottava._io.files import read_state_dict
from ottava._io.pretrained_keys import is_pretrained_model, with_own_keys
from ottava._nn import checks
from ottava._nn.module import Composite, Module
from ottava._nn.scaled import Scaled
from ottava._scaling.region import checked_recipe
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.stored import SCALES, frozen_shards, saved_weight
from ottava.recipe import DelayedScaling, Recipe

_EXTRA_STATE = "_extra_state"
_UNNAMED = re.compile(r"_(checkpoint|fsdp)_wrapped_module\.")  # PyTorch's wrappers leave these out of a state dict.


def export_state_dict(model: nn.Module, target: Literal["torch", "te"] = "torch") -> dict[str, Any]:
    """Returns a state dict without FP8 weights that stock PyTorch modules, or Transformer Engine's, load strictly."""
    checks.one_of("target", target, ("torch", "te"))
    state = model.state_dict()
    for prefix, module in _by_prefix(model).items():
        if frozen_shards(module):
            raise ValueError("FP8 weights cannot be exported once they are sharded. Load them into a whole model first")
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, Fp8Weight):
                state[prefix + name] = weight.dequantize().contiguous()
                del state[prefix + name + SCALES]
        if isinstance(module, Module) and not isinstance(module, Composite):
            if target == "torch":
                del state[prefix + _EXTRA_STATE]
            else:
                state[prefix + _EXTRA_STATE] = torch.empty(0, dtype=torch.uint8, device="cpu")
    return state


def declare_recipe(model: nn.Module, recipe: Recipe | None = None) -> None:
    """Gives the model the state that it would have after training under `recipe`, with no history in it.

    `torch.distributed.checkpoint` loads in place, so the tensors must have their sizes beforehand.
    """
    recipe = checked_recipe(True, recipe)
    for module in model.modules():
        if isinstance(module, Scaled) and isinstance(recipe, DelayedScaling):
            module._scaling.ensure_scales(recipe.amax_history_len, module._parameter_device())


def load_checkpoint(model: nn.Module, source: str | os.PathLike[str] | Mapping[str, Any], strict: bool = True) -> None:
    """Loads a state dict, a file, or a folder that `save_pretrained` wrote. No code from it is run.

    It is checked in full first. If it is damaged or does not fit, this raises ValueError and changes nothing.
    """
    state = dict(source) if isinstance(source, Mapping) else read_state_dict(Path(source))
    if is_pretrained_model(model):
        state = with_own_keys(model, state)
    ours = {prefix: module for prefix, module in _by_prefix(model).items() if isinstance(module, Compilable)}
    optional = {prefix + name for prefix in ours for name in (_EXTRA_STATE, f"fused_attention.{_EXTRA_STATE}")}
    own = model.state_dict(keep_vars=True)
    # A stock layer has no use for the scales that one of ours saved in its place.
    optional |= {key.removesuffix("weight") + _EXTRA_STATE for key in own if key.endswith("weight")} - own.keys()
    expected = {key: value for key, value in own.items() if key not in optional and not _is_scale_in(own, key)}
    if strict:
        _check_keys(expected, [key for key in state if key not in optional and not _is_scale_in(state, key)])
    elif state and own.keys().isdisjoint(state):
        raise ValueError(f"The model has none of the checkpoint's keys, such as {next(iter(state))!r}")
    foreign = [key for key in expected if key.endswith(_EXTRA_STATE) and key in state]
    tensors = {key: value for key, value in expected.items() if key in state and key not in foreign}
    for key in tensors:
        _check_tensor(key, state[key], expected[key])
        weight = _in_fp8(state, key)
        if weight is not None and key + SCALES not in own:
            state[key] = weight.dequantize(dtype=expected[key].dtype)
            del state[key + SCALES]
    _check_ties(tensors, state)
    for prefix, module in ours.items():
        if isinstance(module, Scaled):
            module._check_saved(state, prefix)
    try:  # Only their modules can judge these.
        model.load_state_dict({key: state[key] for key in foreign}, strict=False)
    except Exception as error:
        model.load_state_dict({key: own[key] for key in foreign}, strict=False)
        raise ValueError(f"One of {', '.join(foreign)} cannot be loaded: {error}") from error
    model.load_state_dict(state, strict=False)


def _by_prefix(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules by the prefix of their keys. One that a wrapper holds takes the wrapper's place."""
    return {_UNNAMED.sub("", name and f"{name}."): part for name, part in model.named_modules(remove_duplicate=False)}


def _is_scale_in(state: Mapping[str, Any], key: str) -> bool:
    return key.endswith(SCALES) and key.removesuffix(SCALES) in state


def _check_keys(expected: Mapping[str, Any], keys: list[str]) -> None:
    """Raises if keys are missing or unexpected. A tied weight needs only one of its names."""
    given = {id(expected[key]) for key in keys if isinstance(expected.get(key), Tensor)}
    missing = sorted(key for key in expected.keys() - set(keys) if id(expected[key]) not in given)
    surplus = [key for key in keys if key not in expected]
    faults = [
        f"{words} {', '.join(map(repr, found[:3]))}{f' and {len(found) - 3} more' if len(found) > 3 else ''}"
        for words, found in (("the checkpoint lacks", missing), ("the model has no use for", surplus))
        if found
    ]
    if faults:
        raise ValueError(f"The keys differ: {'; '.join(faults)}")


def _check_ties(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    first_names: dict[int, str] = {}
    for key, tensor in own.items():
        first = first_names.setdefault(id(tensor), key)
        if first != key and not _same(_values(state, first), _values(state, key)):
            raise ValueError(f"{first} and {key} are tied in the model, and differ in the checkpoint")


def _same(a: Tensor, b: Tensor) -> bool:
    """Returns whether two values are equal. NaN equals NaN here, so that a run that diverged can be opened."""
    b = b.to(a)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _values(state: Mapping[str, Any], key: str) -> Tensor:
    weight = _in_fp8(state, key)
    return state[key] if weight is None else weight.dequantize()


def _in_fp8(state: Mapping[str, Any], key: str) -> Fp8Weight | None:
    return saved_weight(state, key, torch.float32) if state[key].is_floating_point() else None


def _check_tensor(key: str, found: Any, own: Tensor) -> None:
    if not isinstance(found, Tensor) or found.layout != torch.strided or found.is_meta or found.is_quantized:
        raise ValueError(f"{key} must be a dense tensor with data")
    if found.shape != own.shape or (found.is_floating_point(), found.is_complex()) != (
        own.is_floating_point(),
        own.is_complex(),
    ):
        raise ValueError(
            f"{key} is {found.dtype} {list(found.shape)}, and the model's is {own.dtype} {list(own.shape)}"
        )
    if own.is_meta:
        raise ValueError(f"The model's {key} is on the meta device. Call model.to_empty(device=...) first")
    if own.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"The model's {key} was made in inference mode, so it can be loaded only there")
