"""The GEMMs of a model, whichever kind of module runs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ottava._convert.adapters import base_of
from ottava._convert.decoder import ConvertedDecoderLayer
from ottava._convert.experts import ConvertedExperts
from ottava._convert.modules import ConvertedLinear, ConvertedMLP
from ottava._convert.recognize import features
from ottava._nn.fusion import can_fuse
from ottava._nn.linear import LinearBase
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.moe.experts import Experts
from ottava._nn.moe.grouped_linear import GroupedLinear
from ottava._nn.scaled import Scaled


class Gemm(NamedTuple):
    name: str  # Within its module. Empty if it is the only one.
    inputs: int
    outputs: int
    weights: tuple[Tensor, ...]
    owners: tuple[str, ...] = ()  # If it joins several layers, their names within its module.


def scaled_modules(model: nn.Module) -> dict[str, Scaled]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return {name: module for name, module in model.named_modules() if isinstance(module, Scaled)}


def running_modules(model: nn.Module) -> dict[str, Scaled]:
    """Returns the modules that run GEMMs. A fused module stands for its layers, unless it calls them one by one."""
    modules = scaled_modules(model)
    idle: set[Scaled] = set()
    for module in modules.values():
        if isinstance(module, ConvertedMLP | ConvertedDecoderLayer):
            layers = [layer for layer in map(base_of, module._layers()) if isinstance(layer, Scaled)]
            ran_apart = any(layer._scaling.latest is not None for layer in layers)
            ran_fused = module._scaling.latest is not None
            fused = can_fuse(module._parts()) if ran_apart == ran_fused else ran_fused
            idle.update(layers if fused and layers else [module])
    return {name: module for name, module in modules.items() if module not in idle}


def gemms_of(module: Scaled) -> tuple[Gemm, ...]:
    if isinstance(module, ConvertedDecoderLayer):
        return (_joined("self_attn.qkv_proj", module._layers(), [f"self_attn.{name}" for name in module._layout.qkv]),)
    if isinstance(module, ConvertedMLP):
        *gated, down = module._layers()
        return _joined("gate_up_proj", gated, module._first), _converted(down)._replace(name="down_proj")
    if isinstance(module, ConvertedLinear):
        return (_converted(module),)
    if isinstance(module, Experts | ConvertedExperts):
        layout = module._layout
        weights = [_parameters(module, name) for name in layout.weights]
        hidden, ffn = layout.features(getattr(module, layout.weights[0]))
        names = [name.removesuffix("_weight") for name in layout.weights]
        first = Gemm(names[0], hidden, ffn * (1 + layout.activation.gated), weights[0])
        return first, Gemm(names[1], ffn, hidden, weights[1])
    if isinstance(module, LayerNormMLP):
        hidden, ffn = module.hidden_size, module.ffn_hidden_size
        first = Gemm("fc1", hidden, ffn * (1 + module._activation.gated), _parameters(module, "fc1_weight"))
        return first, Gemm("fc2", ffn, hidden, _parameters(module, "fc2_weight"))
    assert isinstance(module, LinearBase | GroupedLinear)
    return (Gemm("", module.in_features, module.out_features, _parameters(module, *module.weight_names)),)


def _joined(name: str, layers: list[Any], owners: Sequence[str]) -> Gemm:
    parts = list(map(_converted, layers))
    weights = tuple(weight for part in parts for weight in part.weights)
    return Gemm(name, parts[0].inputs, sum(part.outputs for part in parts), weights, tuple(owners))


def _converted(layer: Any) -> Gemm:
    layer = getattr(layer, "base_layer", layer)  # It may have an adapter of any kind.
    sizes = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else features(layer)
    return Gemm("", *sizes, _parameters(layer, "weight"))


def _parameters(module: nn.Module, *names: str) -> tuple[Tensor, ...]:
    """Returns a layer's parameters without reading attributes, which would compute a parametrized weight."""
    return tuple(parameter for name in names if (parameter := module._parameters.get(name)) is not None)
