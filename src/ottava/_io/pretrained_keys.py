"""Translates between a Hugging Face model's own keys and those in its files.

`save_pretrained` writes the layout in which a model was first published, which is the one that vLLM reads. It renames
some weights, and splits or joins others: the experts of one 3-D parameter are saved one by one.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ottava._core.formats import BLOCK
from ottava._weights.stored import SCALES


def is_pretrained_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def published_layout(model: nn.Module, state: Mapping[str, Any]) -> dict[str, tuple[str | None, torch.Size]]:
    """Returns each key that `save_pretrained` would write for `state`, with its source and its shape.

    The source is the key in `state`, or None if the tensor is split, joined or permuted on the way.
    """
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {key: torch.empty(x.shape, device="meta") for key, x in state.items() if isinstance(x, Tensor)}
    sources = {id(blank): key for key, blank in blanks.items()}
    return {key: (sources.get(id(x)), x.shape) for key, x in revert_weight_conversion(model, dict(blanks)).items()}


def published_scales(model: nn.Module, key: str, stack: Tensor, scales: Tensor) -> dict[str, Tensor] | None:
    """Returns the block scales of a stack of experts, split and named as `save_pretrained` does its weight.

    The result is None if a part is not a matrix of whole blocks, or if `save_pretrained` would change these keys again.
    A stack that stays 3-D will not do, because transformers ignores its scales where there is no FP8 GPU.
    """
    from transformers.core_model_loading import revert_weight_conversion

    layout, result = published_layout(model, {key: stack}), {}
    for name, part in revert_weight_conversion(model, {key: scales}).items():
        shape = layout[name][1]
        if len(shape) != 2 or any(size % BLOCK for size in shape):
            return None
        result[name + SCALES] = part.reshape([size // BLOCK for size in shape]).clone()
    is_final = all(name == source for name, (source, _) in published_layout(model, result).items())
    return result if is_final else None


def loaded_keys(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Returns the name that `from_pretrained` gives to each of these keys of a file."""
    from transformers.core_model_loading import rename_source_key

    rules = _loading_rules(model)
    return {key: rename_source_key(key, *rules)[0] for key in keys}


def with_own_keys(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `state` with whatever is in the published layout put into the model's own. Other entries are kept."""
    own, result = model.state_dict(), dict(state)
    strangers = [key for key in state if isinstance(state[key], Tensor) and not _fits(own, key, state[key])]
    if not strangers:
        return result
    from transformers import core_model_loading as loading

    renamings, converters = _loading_rules(model)
    gathered: dict[tuple[str, str], Any] = {}
    for key in sorted(strangers, key=loading.dot_natural_key):
        source = key.removesuffix(SCALES)  # Scales go where their weight goes.
        (target, pattern), suffix = loading.rename_source_key(source, renamings, converters), key.removeprefix(source)
        if target not in own or (target != source and target + suffix in state):
            continue
        if pattern is None:
            result[target + suffix] = result.pop(key)
            continue
        rule = next(rule for rule in converters if pattern in rule.source_patterns)
        if (state[key].itemsize > 1 and not suffix) or _only_stacks_experts(rule, own[target]):
            if (target, suffix) not in gathered:
                gathered[target, suffix] = copy.deepcopy(rule)
            gathered[target, suffix].add_tensor(target, source, pattern, result.pop(key))
    for (target, suffix), converter in gathered.items():
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"The parts of {target + suffix} do not fit together: {error}") from error
        result |= {key + suffix: value[0] if isinstance(value, list) else value for key, value in made.items()}
    return result


def _loading_rules(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """Returns the rules by which `from_pretrained` renames tensors, and those by which it splits or joins them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    rules = get_model_conversion_mapping(model)
    return [x for x in rules if isinstance(x, WeightRenaming)], [x for x in rules if isinstance(x, WeightConverter)]


def _only_stacks_experts(rule: Any, target: Tensor) -> bool:
    """Returns whether a rule can be given FP8 bytes and their scales alike. Any other would part the two."""
    return target.ndim == 3 and all(
        type(step).__name__ in ("MergeModulelist", "Concatenate") for step in rule.operations
    )


def _fits(own: Mapping[str, Any], key: str, value: Tensor) -> bool:
    if key.endswith(SCALES):
        return key.removesuffix(SCALES) in own
    return key in own and getattr(own[key], "shape", None) == value.shape
