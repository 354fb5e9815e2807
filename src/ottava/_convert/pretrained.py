"""`save_pretrained` for a model with FP8 weights. Left alone, `from_pretrained` would take their bytes for values."""

import sys
import warnings
import weakref
from typing import Any

from torch import nn

from ottava._checkpoints import export_state_dict
from ottava._convert import recognize
from ottava._fp8_weight import Fp8Weight
from ottava._nn.stored import SCALES
from ottava._records import BLOCK


def mend_saving(root: nn.Module) -> None:
    """A model that has `root` as a part is out of reach, so what looks like a part gets a warning."""
    modules: list[Any] = list(root.modules())
    models = [module for module in modules if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)]
    for model in models:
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


class _SavePretrained:
    """Describes the weights in the saved configuration as Hugging Face's own FP8 format, which they are."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavePretrained, (self._model(),)

    def __call__(self, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        model: Any = self._model()
        save, state = type(model).save_pretrained, model.state_dict() if state_dict is None else state_dict
        if getattr(model, "_hf_peft_config_loaded", False) or not any(key.endswith(SCALES) for key in state):
            return save(model, *args, state_dict=state_dict, **kwargs)
        if (description := _description(model)) is None:
            warnings.warn(
                "Hugging Face cannot read these FP8 weights, so they are saved in high precision. To keep them in FP8, "
                "save state_dict() with safetensors.",
                stacklevel=2,
            )
            return save(model, *args, state_dict=export_state_dict(model), **kwargs)
        model.config.quantization_config = description
        try:
            return save(model, *args, state_dict=state, **{"save_original_format": False} | kwargs)
        finally:
            del model.config.quantization_config


def _description(model: nn.Module) -> dict[str, Any] | None:
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if recognize.is_linear(layer)}
    stored = {name: layer for name, layer in layers.items() if isinstance(layer.weight, Fp8Weight)}
    blocks = {layer.weight.cast.block for layer in stored.values()}
    if len(blocks) != 1 or any(map(recognize.is_conv1d, stored.values())):
        return None
    if any(blocks) and any(size % BLOCK for layer in stored.values() for size in layer.weight.shape):
        return None
    # It would take a parameter of experts for FP8 too.
    experts = [name for name, part in model.named_modules() if any(p.ndim == 3 for p in part.parameters(False))]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK] if any(blocks) else None,
        "modules_to_not_convert": [name for name in layers if name not in stored] + experts,
    }
