"""Takes over the FP8 layers that transformers makes of a published checkpoint, with their bytes as they are."""

import copy
from typing import Any

import torch
from torch import nn

from ottava._core.formats import BLOCK_2D, E4M3, Cast, QuantFormat
from ottava._weights.fp8_weight import Fp8Weight, is_stackable
from ottava._weights.stored import SCALES, stored_weights

FROZEN = (
    "The weights that came in FP8 are frozen, so train adapters over them. To train them all, or to merge an adapter, "
    "load the model with quantization_config=FineGrainedFP8Config(dequantize=True)."
)
_HOME = "transformers.integrations.finegrained_fp8"
_BLOCKS = Cast.to(QuantFormat(E4M3, BLOCK_2D))


def adopt(root: nn.Module) -> list[Any]:
    """Makes each of transformers' FP8 layers and experts a plain one with frozen `Fp8Weight`s, and returns them.

    If one is not in the block form, all stay as they are, because transformers must then go on saving the model.
    """
    layers: list[Any] = [module for module in root.modules() if is_foreign(module)]
    owners: list[Any] = [module for module in root.modules() if vars(module).get("hf_quantizer") is not None]
    if not (layers and owners and all(map(_is_in_blocks, layers))):
        return []
    dtype, originals = owners[0].get_input_embeddings().weight.dtype, _original_experts(owners[0])
    for layer in layers:
        for name in _scaled_weights(layer):
            codes, scales = getattr(layer, name).detach(), layer._parameters.pop(name + SCALES).detach()
            stored = Fp8Weight(codes.contiguous(), scales.float().contiguous(), _BLOCKS, dtype)
            setattr(layer, name, nn.Parameter(stored, requires_grad=False))
        layer._parameters.pop("activation_scale", None)
        if (original := originals.get(layer)) is None:
            layer.__class__ = nn.Linear
        else:
            layer.__class__, not_its_own = type(original), {*vars(nn.Module()), "config"}
            vars(layer).update({key: x for key, x in vars(original).items() if key not in not_its_own})
    for owner in owners:
        owner.hf_quantizer.remove_quantization_config(owner)
    return layers


def _original_experts(model: Any) -> dict[nn.Module, nn.Module]:
    """Returns, for each module of FP8 experts, the one that it replaced. Those come from a model without memory."""
    replaced = {name: x for name, x in model.named_modules() if is_foreign(x) and type(x).__name__ == "FP8Experts"}
    if not replaced:
        return {}
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config))
    return {module: blank.get_submodule(name) for name, module in replaced.items()}


def widen(layer: Any) -> None:
    """Gives an adopted module that is not to be converted plain weights, which stay frozen."""
    for name, weight in stored_weights(layer).items():
        setattr(layer, name, nn.Parameter(weight.dequantize(), requires_grad=False))


def is_foreign(layer: nn.Module) -> bool:
    """Returns whether this is still one of transformers' FP8 layers."""
    return type(layer).__module__ == _HOME


def _scaled_weights(layer: nn.Module) -> list[str]:
    return [name for name in layer._parameters if layer._parameters.get(name + SCALES) is not None]


def _is_in_blocks(layer: Any) -> bool:
    weights = [getattr(layer, name) for name in _scaled_weights(layer)]
    if type(layer).__name__ not in ("FP8Linear", "FP8Experts") or "forward" in vars(layer) or not weights:
        return False
    if any(x.dtype != E4M3 or (x.ndim == 3 and not is_stackable(_BLOCKS.format, x.shape[1])) for x in weights):
        return False
    return tuple(layer.block_size or ()) == BLOCK_2D and layer.activation_scheme == "dynamic"
