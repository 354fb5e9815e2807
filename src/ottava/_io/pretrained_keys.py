"""Translates between a Hugging Face model's own keys and those in its files.

`save_pretrained` writes the layout in which a model was first published, which is the one that vLLM reads. It renames
some weights, and splits or joins others: the experts of one 3-D parameter are saved one by one.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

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


def with_own_keys(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `state` with whatever is in the published layout put into the model's own. Other entries are kept."""
    own, result = model.state_dict(), dict(state)
    strangers = [key for key in state if isinstance(state[key], Tensor) and not _fits(own, key, state[key])]
    if not strangers:
        return result
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    gathered: dict[str, Any] = {}
    for key in sorted(strangers, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters)
        if target.removesuffix(SCALES) not in own or (target != key and target in state):
            continue
        if pattern is None:
            result[target] = result.pop(key)
        elif state[key].itemsize > 1 and not key.endswith(SCALES):  # Bytes would be parted from their scales.
            if target not in gathered:
                gathered[target] = copy.deepcopy(next(rule for rule in converters if pattern in rule.source_patterns))
            gathered[target].add_tensor(target, key, pattern, result.pop(key))
    for target, converter in gathered.items():
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"The parts of {target} do not fit together: {error}") from error
        result |= {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
    return result


def _fits(own: Mapping[str, Any], key: str, value: Tensor) -> bool:
    if key.endswith(SCALES):
        return key.removesuffix(SCALES) in own
    return key in own and getattr(own[key], "shape", None) == value.shape
