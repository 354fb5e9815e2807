"""Goes through a model and converts its modules."""

import copy
import warnings
from collections import defaultdict
from typing import Any, Literal

from torch import nn

from ottava._convert import recognize
from ottava._convert.account import Account
from ottava._convert.choose import Choice, Patterns, split_name
from ottava._convert.modules import (
    MLP_LAYERS,
    Converted,
    ConvertedLinear,
    ConvertedMLP,
    ConvertedNorm,
    become,
    original_class,
    scaling,
)
from ottava._convert.neighbours import can_share, share_input
from ottava._convert.pretrained import mend_saving
from ottava._convert.recognize import features
from ottava._convert.work import fp8_share, other_work
from ottava._core import torch_internals
from ottava._core.formats import Cast
from ottava._nn.module import Composite, Module
from ottava._scaling.model_init import stored_cast
from ottava._scaling.plan import SharedInput
from ottava._scaling.region import Settings, checked_recipe, is_lean
from ottava._weights.fp8_weight import Fp8Weight, replace_contents
from ottava.recipe import Float8CurrentScaling, Recipe

# Neighbours with these names are likely to be called on one tensor. Each call checks whether they are.
_SAME_INPUT = (
    {"q_proj", "k_proj", "v_proj", "query", "key", "value", "q", "k", "v", "wq", "wk", "wv"},
    {"gate_proj", "up_proj", "wi_0", "wi_1", "w1", "w3"},
)
_HOST_BOUND_BELOW = 2048


def convert(
    model: nn.Module,
    *,
    recipe: Recipe | None = None,
    enabled: bool = True,
    memory: Literal["default", "lean"] = "default",
    emulate: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    min_features: int = 512,
    fp8_weights: bool = False,
) -> Account:
    """Makes a model's linear layers run in FP8 and fuses its norms and MLPs, in place. Print the result to see how.

    `recipe`, `enabled`, `memory` and `emulate` are those of `autocast`, and hold wherever no `autocast` is entered.
    The default recipe is `Float8CurrentScaling`, which has no state. `include` and `exclude` are shell patterns for
    module names. A linear layer with a side under `min_features` is left. `fp8_weights` stores weights in FP8 alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    recipe = copy.copy(checked_recipe(enabled, Float8CurrentScaling() if recipe is None else recipe))
    settings = Settings(recipe if enabled else None, is_lean(memory), emulate)
    choice = Choice(model, include, exclude, min_features)
    precision = f"They run in FP8 with {type(recipe).__name__}." if enabled else "They run in FP8 inside autocast only."
    account = Account(precision, unmatched=choice.unmatched())
    if account.unmatched:
        warnings.warn(f"These patterns match no module: {', '.join(map(repr, account.unmatched))}", stacklevel=2)

    layers, mlps, norms = {}, {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Module) and not isinstance(module, Composite):
            account.left[name] = "one of Ottava's own, which runs in FP8 inside autocast"
        elif not (recognize.is_linear(module) or recognize.is_norm(module) or recognize.is_mlp(module)):
            if reason := other_work(module):
                account.left[name] = reason
        elif objection := choice.objection(module):
            account.left[name] = (
                f"converted before, and now {objection}" if isinstance(module, Converted) else objection
            )
        elif recognize.is_linear(module):
            layers[name] = module
        elif recognize.is_mlp(module):
            mlps[name] = module
        else:
            norms[name] = module
    for name, module in model.named_modules():  # A fused MLP would go on running its layers with its own settings.
        if isinstance(module, ConvertedMLP) and name in account.left and not layers.keys().isdisjoint(_layers_of(name)):
            del account.left[name]
            mlps[name] = module

    if fp8_weights:
        _check_storable(layers)
    _convert_layers(model, layers, settings, stored_cast(recipe) if fp8_weights else None, account)
    for name, module in mlps.items():
        _convert_mlp(name, module, settings, account)
    for name, module in norms.items():
        _convert_norm(name, module, account)
    if fp8_weights:
        mend_saving(model)
    account.share = fp8_share(model)
    if layers and any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        account.notes.append(
            "In eval mode without gradients, nn.TransformerEncoderLayer skips its layers for a path of PyTorch's own, "
            "which is not FP8. torch.backends.mha.set_fastpath_enabled(False) stops that."
        )
    if enabled and layers and max(min(features(layer)) for layer in layers.values()) < _HOST_BOUND_BELOW:
        account.notes.append(
            f"No layer has both sides of {_HOST_BOUND_BELOW} or more. The host then takes longer to launch FP8's "
            "extra kernels than the GPU saves, so expect a gain only with very many tokens, or in a CUDA graph."
        )
    return account


def _check_storable(layers: dict[str, Any]) -> None:
    """Raises if one of the weights cannot be stored in FP8, before any is."""
    for name, layer in layers.items():
        if _is_sharded(layer):
            raise ValueError(
                f"The weight of {name!r} is sharded, by ZeRO-3, FSDP or tensor parallelism, so it cannot be stored in "
                "FP8. Convert the model without fp8_weights"
            )
        replace_contents(layer.weight, layer.weight.detach())


def _is_sharded(layer: Any) -> bool:
    is_dtensor = hasattr(layer.weight, "device_mesh")
    return is_dtensor or recognize.is_partitioned(layer.weight) or torch_internals.is_fully_sharded(layer)


def _convert_norm(name: str, module: nn.Module, account: Account) -> None:
    kind = recognize.norm_kind(module)
    if kind is None:
        account.left[name] = "it does not compute a plain LayerNorm or RMSNorm over one dimension"
        return
    become(module, ConvertedNorm, **{f"_{field}": value for field, value in kind._asdict().items()})
    account.converted[name] = f"fused {'LayerNorm' if kind.centered else 'RMSNorm'}"


def _convert_layers(
    model: nn.Module, layers: dict[str, Any], settings: Settings, storage: Cast | None, account: Account
) -> None:
    readers = {name: _input_of(name, layer) for name, layer in layers.items()}
    neighbours = defaultdict(list)
    for name, key in readers.items():
        if key is not None:
            neighbours[key].append(split_name(name)[1])
    shared: dict[Any, SharedInput] = {
        key: share_input(parent, members)
        for key, members in neighbours.items()
        if len(members) > 1 and can_share(parent := model.get_submodule(key[0]), members)
    }
    converted = set(layers.values())
    read_elsewhere = {id(p) for module in model.modules() if module not in converted for p in module.parameters(False)}
    for name, layer in layers.items():
        transposed, text = recognize.is_conv1d(layer), "FP8"
        if storage is not None and id(layer.weight) in read_elsewhere:
            text += ", but not its weight, which is tied to a module that is left"
        elif storage is not None and not isinstance(layer.weight, Fp8Weight):
            replace_contents(layer.weight, Fp8Weight.of(layer.weight, storage, transposed))
        text += ", weight stored in FP8" if isinstance(layer.weight, Fp8Weight) else ""
        text += ", input quantized once with its neighbours'" if readers[name] in shared else ""
        become(
            layer,
            ConvertedLinear,
            _transposed=transposed,
            _shared=shared.get(readers[name]),
            _fused_scaling=None,
            _stores_fp8=isinstance(layer.weight, Fp8Weight),
            **scaling(1, settings),
        )
        account.converted[name] = text


def _input_of(name: str, layer: nn.Module) -> tuple[str, int, int] | None:
    """Returns a key that is equal for layers which may share an input."""
    parent, own = split_name(name)
    return next(((parent, i, features(layer)[0]) for i, names in enumerate(_SAME_INPUT) if own in names), None)


def _layers_of(mlp: str) -> list[str]:
    return [f"{mlp}.{child}".lstrip(".") for child in MLP_LAYERS]


def _convert_mlp(name: str, module: Any, settings: Settings, account: Account) -> None:
    children = _layers_of(name)
    if not all(child in account.converted for child in children):
        account.left[name] = "not fused: one of its layers is left, or has an adapter"
    elif any(isinstance(parameter, Fp8Weight) for parameter in module.parameters()):
        account.left[name] = "not fused: its weights are stored in FP8, each with its own scale"
    elif any(map(recognize.is_partitioned, module.parameters())):
        account.left[name] = "not fused: ZeRO-3 gathers each weight only for the call of its own layer"
    elif not recognize.has_mlp_layout(module):
        account.left[name] = "not fused: its output is not as wide as its input, or a layer is not an nn.Linear"
    elif (activation := recognize.mlp_activation(module)) is None:
        account.left[name] = "not fused: it does not compute a gated MLP that Ottava has"
    else:
        become(module, ConvertedMLP, _activation=activation, _act_kind=type(module.act_fn), **scaling(2, settings))
        for child in MLP_LAYERS:
            getattr(module, child)._fused_scaling = module._scaling
        account.converted[name] = "fused gated MLP in FP8"
        account.converted.update(dict.fromkeys(children, "FP8, as part of its MLP"))
        return
    module.__class__ = original_class(module)  # An earlier call may have fused it.
