"""Takes over the FP8 layers that transformers makes of a published checkpoint, with their bytes as they are."""

from typing import Any

from torch import nn

from ottava._core.formats import BLOCK_2D, E4M3, Cast, QuantFormat
from ottava._weights.fp8_weight import Fp8Weight

FROZEN = (
    "The weights that came in FP8 are frozen, so train adapters over them. To train them all, or to merge an adapter, "
    "load the model with quantization_config=FineGrainedFP8Config(dequantize=True)."
)
_HOME = "transformers.integrations.finegrained_fp8"
_OWN_ATTRIBUTES = ("weight_scale_inv", "activation_scale")


def adopt(root: nn.Module) -> list[Any]:
    """Makes each of transformers' FP8 layers an `nn.Linear` with a frozen `Fp8Weight`, and returns them.

    If one is not in the block form, all stay as they are, because transformers must then go on saving the model.
    """
    layers: list[Any] = [module for module in root.modules() if is_foreign(module)]
    owners: list[Any] = [module for module in root.modules() if vars(module).get("hf_quantizer") is not None]
    if not (layers and owners and all(map(_is_in_blocks, layers))):
        return []
    dtype = owners[0].get_input_embeddings().weight.dtype
    for layer in layers:
        codes, scales = layer.weight.detach(), layer.weight_scale_inv.detach().float().contiguous()
        for name in _OWN_ATTRIBUTES:
            layer._parameters.pop(name, None)
        layer.__class__ = nn.Linear
        stored = Fp8Weight(codes.contiguous(), scales, Cast.to(QuantFormat(E4M3, BLOCK_2D)), dtype)
        layer.weight = nn.Parameter(stored, requires_grad=False)
    for owner in owners:
        owner.hf_quantizer.remove_quantization_config(owner)
    return layers


def widen(layer: Any) -> None:
    """Gives an adopted layer that is not to be converted a plain weight, which stays frozen."""
    layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)


def is_foreign(layer: nn.Module) -> bool:
    """Returns whether this is still one of transformers' FP8 layers."""
    return type(layer).__module__ == _HOME


def _is_in_blocks(layer: Any) -> bool:
    if type(layer).__name__ != "FP8Linear" or "forward" in vars(layer) or layer.weight.dtype != E4M3:
        return False
    return tuple(layer.block_size or ()) == BLOCK_2D and layer.activation_scheme == "dynamic"
