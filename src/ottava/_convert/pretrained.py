"""`save_pretrained` for a model with FP8 weights. Left alone, `from_pretrained` would take their bytes for values."""

import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ottava._convert import readers, recognize
from ottava._convert.account import table
from ottava._core.tensors import is_dtensor
from ottava._io.pretrained_keys import (
    is_pretrained_model,
    loaded_keys,
    published_layout,
    published_scales,
    with_own_keys,
)
from ottava._weights.fp8_weight import Fp8Weight, stored_scale_shape
from ottava._weights.stored import SAVED_IN_BLOCKS, SCALES, frozen_shards, saved_weight, stored_weights

State = dict[str, Any]


def mend_saving(root: nn.Module) -> None:
    """Makes `save_pretrained` of each Hugging Face model in `root` write FP8 weights in a form that loads.

    A model that has `root` as a part is out of reach, so what looks like a part gets a warning.
    """
    modules: list[Any] = list(root.modules())
    models = [module for module in modules if is_pretrained_model(module)]
    for model in models:
        if not isinstance(vars(model).get("save_pretrained"), _SavePretrained):
            model.register_load_state_dict_pre_hook(_restore_keys)
        vars(model)["save_pretrained"] = _SavePretrained(model)
    is_theirs = any(type(module).__module__.startswith("transformers.") for module in modules)
    may_be_theirs = is_theirs or (recognize.is_linear(root) and "transformers" in sys.modules)
    is_whole = any(model.base_model is not model or model.can_generate() for model in models)
    if may_be_theirs and not is_whole and any(isinstance(weight, Fp8Weight) for weight in root.parameters()):
        warnings.warn(
            "If this is a part of a larger Hugging Face model, that model's save_pretrained will write FP8 weights "
            "that load wrongly. Convert the whole model, and choose its parts with include=.",
            stacklevel=3,
        )


def _restore_keys(model: nn.Module, state: State, prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take what `save_pretrained` wrote, which is how the `Trainer` resumes."""
    if not prefix:
        restored = with_own_keys(model, state)
        state.clear()
        state.update(restored)


class _SavePretrained:
    """Writes FP8 weights in the form that transformers and vLLM both read, and widens those that either would not."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavePretrained, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:  # The reference is weak, so that deleting a model frees its GPU memory at once.
            raise ReferenceError("The model is gone. Keep it in a variable while you call save_pretrained")
        save = type(model).save_pretrained
        call = inspect.signature(save).bind(model, *args, **kwargs).arguments
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return save(model, *args, **kwargs)
        state = dict(model.state_dict() if call.get("state_dict") is None else call["state_dict"])
        if not (weights := _take_fp8_weights(model, state)):
            return save(model, *args, **kwargs)
        if getattr(model, "hf_quantizer", None) is not None:
            raise RuntimeError(
                "save_pretrained cannot describe Ottava's FP8 weights beside those of another quantization method. "
                "Save state_dict() with safetensors"
            )
        with ExitStack() as stack:
            if _was_dequantized(model):
                stack.enter_context(_temporarily(model, "_weight_conversions", None))
            published = kwargs.get("save_original_format", True) and _can_be_told_apart(model, state)
            config = _put_back(model, state, weights, published)
            if config is not None:
                stack.enter_context(_temporarily(model.config, "quantization_config", config))
            options = kwargs | {"save_original_format": published}
            if len(args) > 2:  # The state dict is the third parameter.
                return save(model, *args[:2], state, *args[3:], **options)
            return save(model, *args, **options | {"state_dict": state})


def _take_fp8_weights(model: nn.Module, state: State) -> dict[str, Fp8Weight]:
    """Returns the model's FP8 weights as `state` has them, and removes their scales from it."""
    weights = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in (stored_weights(module) | frozen_shards(module)).items():
            key = f"{prefix}.{name}"
            if is_dtensor(state.get(key)):
                raise ValueError(f"{key} is sharded. Pass state_dict=, from get_model_state_dict with full_state_dict")
            if (weight := saved_weight(state, key, parameter.dtype)) is not None:
                weights[key] = weight
            state.pop(key + SCALES, None)
    return weights


def _put_back(model: nn.Module, state: State, weights: dict[str, Fp8Weight], published: bool) -> State | None:
    """Puts each weight into `state` in a form that can be read. Returns the configuration, if any stays in FP8."""
    reasons = _reasons_to_widen(model, state, weights, published)
    widened: dict[int, Any] = {}
    for key, weight in weights.items():
        if key not in reasons:
            state |= _saved_scales(model, key, weight, published) or {}
            continue
        if (address := weight.codes.data_ptr()) not in widened:  # Tied weights stay tied.
            widened[address] = weight.dequantize().contiguous().cpu()
        state[key] = widened[address]
    if reasons:
        rows = "\n".join(table({key.removesuffix(".weight"): reason for key, reason in reasons.items()}))
        warnings.warn(
            f"{len(reasons)} of the {len(weights)} FP8 weights are saved in high precision, so that transformers and "
            f"vLLM can read them. To keep all in FP8, save state_dict() with safetensors.\n{rows}",
            stacklevel=3,
        )
    if not (kept := weights.keys() - reasons.keys()):
        return None
    matrices = [key for key, x in (model.state_dict() | state).items() if getattr(x, "ndim", 0) > 1]
    matrices = [key for key in matrices if key not in kept and not key.endswith(SCALES)]
    others = _saved_keys(model, {key: state[key] for key in matrices if key in state}, published)
    matrices += [key for key, (_, shape) in others.items() if len(shape) > 1]
    layers = {key.rpartition(".")[0] for key in kept}
    return readers.quantization_config(model, layers, matrices)


def _saved_scales(model: nn.Module, key: str, weight: Fp8Weight, published: bool) -> State | None:
    """Returns the entries that have a scale for each 128x128 block of a weight, or None if they cannot be saved."""
    scales = weight.inverse_scales if weight.format.block else weight.inverse_scales[..., None]
    scales = scales.expand(stored_scale_shape(SAVED_IN_BLOCKS, weight.shape)).contiguous()
    if weight.ndim == 2:
        return {key + SCALES: scales}
    return published_scales(model, key, weight, scales) if published else None


def _saved_keys(model: nn.Module, state: State, published: bool) -> dict[str, Any]:
    return published_layout(model, state) if published else {key: (key, ()) for key in state}


def _reasons_to_widen(model: nn.Module, state: State, weights: dict[str, Fp8Weight], published: bool) -> dict[str, str]:
    renamed = {source: key for key, (source, _) in _saved_keys(model, state, published).items()}
    holders = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    reasons = {}
    for key, weight in weights.items():
        name = key.rpartition(".")[0]
        if reason := readers.objection(model, name, model.get_submodule(name), weight):
            reasons[key] = reason
        elif holders[id(model.get_parameter(key))] > 1:
            reasons[key] = "its weight is tied, and its scales would not be"
        elif weight.ndim == 3 and _saved_scales(model, key, weight, published) is None:
            reasons[key] = "save_pretrained does not split its experts into matrices of whole blocks"
        elif weight.ndim == 2 and key not in renamed:
            reasons[key] = "save_pretrained splits, joins or permutes its weight"
    scales = {key + SCALES: state[key] for key in weights if key not in reasons and weights[key].ndim == 2}
    saved_scales = {source: key for key, (source, _) in _saved_keys(model, scales, published).items()}
    loaded_scales = loaded_keys(model, saved_scales.values())
    for key in weights:
        if key + SCALES not in scales:
            continue
        if saved_scales.get(key + SCALES) != renamed[key] + SCALES:
            reasons[key] = "save_pretrained renames its weight and not its scales"
        elif loaded_scales[renamed[key] + SCALES] != key + SCALES:
            reasons[key] = "from_pretrained renames its scales, and then does not find them"
    with_a_widened_stack = {key.rpartition(".")[0] for key in reasons if weights[key].ndim == 3}
    for key in weights:
        if key.rpartition(".")[0] in with_a_widened_stack:
            reasons.setdefault(key, "the other weight of these experts is in high precision")
    for name in readers.broken_groups(model, {key.removesuffix(".weight") for key in weights if key not in reasons}):
        reasons[f"{name}.weight"] = "vLLM joins it with its neighbours, which must all be whole FP8 blocks"
    return reasons


def _can_be_told_apart(model: nn.Module, state: State) -> bool:
    """Returns whether a reader can see which layout it has.

    A weight that is permuted under its own key would hide that.
    """
    layout = published_layout(model, state).items()
    return not any(source != key and key in state and state[key].shape == shape for key, (source, shape) in layout)


def _was_dequantized(model: nn.Module) -> bool:
    """Returns whether transformers remembers that it widened FP8 files. Some releases would then round as they save."""
    rules = getattr(model, "_weight_conversions", None) or ()
    return any(type(step).__name__ == "Fp8Dequantize" for rule in rules for step in getattr(rule, "operations", ()))


@contextmanager
def _temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)
