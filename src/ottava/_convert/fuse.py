"""Fuses the MLPs and the decoder layers whose parts have been converted, and accounts for those that are not."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from ottava._convert import adapters, recognize
from ottava._convert.account import Account
from ottava._convert.decoder import ConvertedDecoderLayer, Layout
from ottava._convert.modules import ConvertedMLP, become, original_class, scaling
from ottava._convert.recognize_decoder import norm_names, projection_names
from ottava._core.tensors import is_partitioned
from ottava._nn.fusion import Feature
from ottava._scaling.region import Settings
from ottava._weights.weight import can_join, is_stored

_LOOKS_AT_TYPES = {"isinstance", "type", "hasattr", "getattr", "__class__"}
_APART = f"not fused: {Feature.STORED_PARTS.decision.reason}"


def child_names(name: str, module: nn.Module, children: Iterable[str]) -> list[str]:
    """Returns the full names of a module's children. For one that has a LoRA adapter, it is that of its base layer."""
    suffixes = {child: ".base_layer" if adapters.is_lora(module.get_submodule(child)) else "" for child in children}
    return [f"{name}.{child}{suffix}".lstrip(".") for child, suffix in suffixes.items()]


def mlp_layer_names(name: str, module: nn.Module) -> list[str]:
    """Returns the full names of a gated MLP's linear layers."""
    first, _ = recognize.mlp_names(module) or ((), "")
    return child_names(name, module, (*first, "down_proj"))


def fuse_mlp(name: str, module: Any, settings: Settings, account: Account) -> None:
    """Makes a gated MLP one block, or says in the account why not."""
    children, (first, act_name) = mlp_layer_names(name, module), recognize.mlp_names(module) or ((), "")
    if not all(child in account.converted for child in children):
        account.left[name] = "not fused: one of its layers is left, or has a forward or an adapter that cannot be fused"
    elif any(map(is_partitioned, module.parameters())):
        account.left[name] = "not fused: ZeRO-3 gathers each weight only for the call of its own layer"
    elif not recognize.has_mlp_layout(module, first):
        account.left[name] = "not fused: its output is not as wide as its input, or a layer is not an nn.Linear"
    elif not _can_share_a_gemm(module, first):
        account.left[name] = _APART
    elif (activation := recognize.mlp_activation(module, first, act_name)) is None:
        account.left[name] = "not fused: it does not compute a gated MLP that Ottava has"
    else:
        names = {"_first": first, "_act_name": act_name, "_act_kind": type(getattr(module, act_name))}
        become(module, ConvertedMLP, _activation=activation, **names, **scaling(2, settings))
        _take_over(module, children, "its MLP", account)
        account.converted[name] = "fused gated MLP in FP8"
        return
    module.__class__ = original_class(module)  # An earlier call may have fused it.


def fuse_decoder_layer(name: str, layer: Any, layout: Layout | None, settings: Settings, account: Account) -> None:
    """Makes a decoder layer run as fused blocks, or says in the account why not."""
    if layout is None:
        account.left[name] = "not fused: it does not compute a decoder layer that Ottava has"
    elif (implementation := layer.self_attn.config._attn_implementation) != "sdpa":
        account.left[name] = f"not fused: its attn_implementation is {implementation!r}, and not 'sdpa'"
    elif recognize.has_experts(layer.mlp) and not has_known_mlp(layer):
        account.left[name] = "not fused: its code looks at the type of its MLP, or of that one's result"
    elif "forward" in vars(layer):
        account.left[name] = f"not fused: {recognize.REPLACED_FORWARD}"
    elif any(recognize.has_own_forward(part) for part in layer.self_attn.modules()):
        account.left[name] = "not fused: one of its projections has a forward of its own"
    elif left := [part for part in _part_names(name, layer, layout) if part not in account.converted]:
        account.left[name] = f"not fused: its {left[0].removeprefix(name).lstrip('.')} is left"
    elif not _can_share_a_gemm(layer.self_attn, layout.qkv):
        account.left[name] = _APART
    else:
        projections = tuple(f"{part}." for part in ("mlp", *projection_names(layout)))
        children = {
            path: child
            for path, child in layer.named_modules()
            if (path == "mlp" and not recognize.has_experts(child)) or not f"{path}.".startswith(projections)
        }
        kinds = {
            tuple(path.split(".")): (getattr(child, "_mixin", None), original_class(child))
            for path, child in children.items()
            if path
        }
        become(layer, ConvertedDecoderLayer, _layout=layout, _kinds=kinds, **scaling(1, settings))
        layer._start()
        _take_over(layer, child_names(name, layer, projection_names(layout)[:-1]), "one QKV projection", account)
        account.converted[name] = "fused decoder layer in FP8"
        return
    layer.__class__ = original_class(layer)  # An earlier call may have fused it.


def has_known_mlp(layer: Any) -> bool:
    """Returns whether a fused layer can run this layer's MLP: as a block, or if it has experts, as the module it is.

    The layer was recognized with a stand-in for its MLP, so its code must not tell the two apart.
    """
    if not recognize.has_experts(layer.mlp):
        return recognize.is_mlp(layer.mlp)
    return _LOOKS_AT_TYPES.isdisjoint(inspect.unwrap(original_class(layer).forward).__code__.co_names)


def _can_share_a_gemm(owner: nn.Module, names: Iterable[str]) -> bool:
    return can_join([adapters.base_of(owner._modules[name]).weight for name in names])


def _part_names(name: str, layer: nn.Module, layout: Layout) -> list[str]:
    """Returns the full names of the modules that must have been converted. An MLP with experts is called as it is."""
    mlp = () if recognize.has_experts(layer.get_submodule("mlp")) else ("mlp",)
    return child_names(name, layer, (*projection_names(layout), *mlp, *norm_names(layout)))


def _take_over(owner: Any, names: list[str], what: str, account: Account) -> None:
    """Notes that `owner` runs the GEMMs of its `_layers`, which have these names."""
    layers = [adapters.base_of(layer) for layer in owner._layers()]
    owner._stores_fp8 = any(is_stored(layer.weight) for layer in layers)
    for name, layer in zip(names, layers, strict=True):
        layer._fused_scaling = owner._scaling
        account.converted[name] += f", as part of {what}"
