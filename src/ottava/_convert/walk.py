"""Goes through a model and converts its modules."""

import copy
import warnings
from collections import defaultdict
from typing import Any, Literal

from torch import nn

from ottava._convert import adapters, experts, fuse, published, recognize, recognize_decoder, storage
from ottava._convert.account import Account
from ottava._convert.choose import ROUTER, Choice, Patterns, split_name
from ottava._convert.decoder import ConvertedDecoderLayer, Layout, hook_unfused_layers
from ottava._convert.fused_loss import FusedLoss, language_models, set_fused_loss
from ottava._convert.modules import Converted, ConvertedLinear, ConvertedMLP, ConvertedNorm, become, scaling
from ottava._convert.neighbours import can_share, share_input
from ottava._convert.pretrained import mend_saving
from ottava._convert.recognize import features
from ottava._convert.subclasses import ConvertedSubclass
from ottava._convert.work import fp8_share, other_work
from ottava._core.tensors import is_dtensor
from ottava._nn.module import Composite, Module
from ottava._nn.moe.experts import ExpertsLayout
from ottava._scaling.region import Settings, checked_recipe, is_lean
from ottava._weights.fp8_weight import Fp8Weight
from ottava.recipe import Float8BlockScaling, Float8TokenScaling, Recipe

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
    fused_loss: bool = False,
    fp8_all_gather: bool = False,
) -> Account:
    """Makes a model's linear layers and experts run in FP8, and fuses its decoder layers, in place. Print the result.

    `recipe`, `enabled`, `memory` and `emulate` are those of `autocast`, and hold wherever no `autocast` is entered.
    The default recipe is `Float8TokenScaling`, or `Float8BlockScaling` for weights that come in FP8 blocks. `include`
    and `exclude` are shell patterns for module names. A GEMM with a side under `min_features` is left. `fp8_weights`
    stores weights in FP8 alone. With `fused_loss`, a language model's training loss never holds all the logits.
    `fp8_all_gather` makes FSDP2 gather the weights in FP8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    given, lean = recipe and copy.copy(checked_recipe(enabled, recipe)), is_lean(memory)
    choice, heads = Choice(model, include, exclude, min_features), language_models(model)
    if fused_loss and not heads:
        raise ValueError(
            "fused_loss needs a Hugging Face model that takes labels and has a linear lm_head. With any other model, "
            "call ottava.linear_cross_entropy yourself"
        )
    if fused_loss and any("forward" in vars(x) and not isinstance(x, FusedLoss) for x in heads.values()):
        raise ValueError(
            "fused_loss cannot reach a model whose forward has been replaced. Convert it before you wrap it, or leave "
            "fused_loss off, which changes nothing for a model that is not trained"
        )
    if fp8_all_gather and any(map(is_dtensor, model.parameters())):
        raise ValueError("fp8_all_gather must come before the model is sharded, by FSDP or tensor parallelism")
    adopted = published.adopt(model)
    has_blocks = any(isinstance(weight, Fp8Weight) and weight.format.block for weight in model.parameters())
    recipe = given or checked_recipe(enabled, Float8BlockScaling() if has_blocks else Float8TokenScaling())
    settings = Settings(recipe if enabled else None, lean, emulate)
    precision = f"They run in FP8 with {type(recipe).__name__}." if enabled else "They run in FP8 inside autocast only."
    account = Account(precision, unmatched=choice.unmatched())
    if account.unmatched:
        warnings.warn(f"These patterns match no module: {', '.join(map(repr, account.unmatched))}", stacklevel=2)

    decoders = {name: module for name, module in model.named_modules() if recognize_decoder.is_decoder_layer(module)}
    layouts = {layer: recognize_decoder.layout_of(layer) for layer in decoders.values()}
    layers, mlps, norms, stacks = _sorted_out(model, choice, _joint_outputs(layouts, choice), account)
    subclassed = {name: layers.pop(name) for name, layer in list(layers.items()) if recognize.has_own_forward(layer)}
    with_weights = layers | {name: module for name, (module, _) in stacks.items()}
    for layer in set(adopted) - set(with_weights.values()):  # Its own forward would widen it on every call.
        published.widen(layer)
    notes = storage.store_weights(model, with_weights, recipe if fp8_weights else None)
    for name, layer in layers.items():
        _convert_linear(layer, settings)
        account.converted[name] = f"FP8{notes[name]}"
    for name, (module, layout) in stacks.items():
        _convert_experts(model.get_submodule(split_name(name)[0]), module, layout, settings)
        runs_in = "high precision, under an adapter" if module._has_adapter_in_weights else "FP8"
        account.converted[name] = f"fused experts in {runs_in}{notes[name]}"
    for name, module in mlps.items():
        fuse.fuse_mlp(name, module, settings, account)
    for name, module in norms.items():
        _convert_norm(name, module, account)
    for name, module in decoders.items():
        is_untouched = not any(f"{part}.".startswith(f"{name}.".lstrip(".")) for part in account.converted)
        if is_untouched and isinstance(module, ConvertedDecoderLayer):
            account.left[name] = "converted before, and now none of its parts is included"
        else:
            fuse.fuse_decoder_layer(name, module, layouts[module], settings, account)
    hook_unfused_layers(decoders.values())
    _warn_if_dispatched(model, account)
    for name, layer in subclassed.items():  # They come after fusion, which would skip their own code.
        _convert_linear(layer, settings, ConvertedSubclass)
        account.converted[name] = "FP8, inside the forward of its own class"
    _share_inputs(model, layers, account)
    if fp8_all_gather:
        account.notes.append("FSDP2 gathers the converted weights in FP8.")
        for name, reason in storage.gather_in_fp8(model, recipe).items():
            account.converted[name] = f"{account.converted.get(name, 'FP8')}, but {reason}"
    for module in heads.values():
        set_fused_loss(module, fused_loss)
    if fused_loss:
        account.notes.append("In training with labels, the loss is fused with the output head.")
    if not set(adopted).isdisjoint(with_weights.values()):
        account.notes.append(published.FROZEN)
    if fp8_weights or adopted:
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


def _joint_outputs(layouts: dict[Any, Layout | None], choice: Choice) -> dict[nn.Module, int]:
    """Returns, for each projection that will be part of a fused layer's QKV GEMM, the outputs of that GEMM."""
    found: dict[nn.Module, int] = {}
    for layer, layout in layouts.items():
        if layout and fuse.has_known_mlp(layer) and layer.self_attn.config._attn_implementation == "sdpa":
            joint = {adapters.base_of(layer.self_attn._modules[name]): layout.heads.width for name in layout.qkv}
            parts = [*joint, *map(layer.get_submodule, recognize_decoder.norm_names(layout))]
            parts.append(adapters.base_of(layer.self_attn.o_proj))
            if recognize.is_mlp(layer.mlp):
                parts += layer.mlp, adapters.base_of(layer.mlp.down_proj)
            if not any(choice.objection(part, joint.get(part)) for part in parts):
                found |= joint
    return found


def _warn_if_dispatched(model: nn.Module, account: Account) -> None:
    hooked = [name for name, module in model.named_modules() if "_hf_hook" in vars(module)]
    if any(account.left.get(name) == recognize.REPLACED_FORWARD for name in hooked):
        warnings.warn(
            "convert left modules whose forward Accelerate has replaced, as it does for a device_map that offloads or "
            "spans several devices. To run them in FP8, convert the model before it is dispatched",
            stacklevel=3,
        )


def _sorted_out(
    model: nn.Module, choice: Choice, joint_outputs: dict[nn.Module, int], account: Account
) -> tuple[dict[str, Any], ...]:
    """Returns by name the linear layers, the MLPs, the norms, and the experts with their layouts, that are to convert.

    The account gets those that are left.
    """
    layers, mlps, norms, stacks = {}, {}, {}, {}
    kinds = recognize.is_linear, recognize.is_norm, recognize.is_mlp, recognize.is_experts
    for name, module in model.named_modules():
        if isinstance(module, Module) and not isinstance(module, Composite):
            account.left[name] = "one of Ottava's own, which runs in FP8 inside autocast"
        elif not any(is_kind(module) for is_kind in kinds):
            if reason := other_work(module):
                account.left[name] = ROUTER if module in choice.routers else reason
        elif objection := choice.objection(module, joint_outputs.get(module)):
            account.left[name] = (
                f"converted before, and now {objection}" if isinstance(module, Converted) else objection
            )
        elif recognize.is_linear(module):
            layers[name] = module
        elif recognize.is_mlp(module):
            mlps[name] = module
        elif recognize.is_norm(module):
            norms[name] = module
        elif isinstance(layout := experts.layout_of(module), str):
            account.left[name] = layout
        else:
            stacks[name] = module, layout
    for name, module in model.named_modules():  # A fused MLP would go on running its layers with its own settings.
        is_left = isinstance(module, ConvertedMLP) and name in account.left
        if is_left and not layers.keys().isdisjoint(fuse.mlp_layer_names(name, module)):
            del account.left[name]
            mlps[name] = module
    return layers, mlps, norms, stacks


def _convert_norm(name: str, module: nn.Module, account: Account) -> None:
    kind = recognize.norm_kind(module)
    if kind is None:
        account.left[name] = "it does not compute a plain LayerNorm or RMSNorm over one dimension"
        return
    become(module, ConvertedNorm, **{f"_{field}": value for field, value in kind._asdict().items()})
    account.converted[name] = f"fused {'LayerNorm' if kind.centered else 'RMSNorm'}"


def _convert_linear(layer: Any, settings: Settings, mixin: type = ConvertedLinear) -> None:
    attributes = {"_transposed": recognize.is_conv1d(layer), "_stores_fp8": isinstance(layer.weight, Fp8Weight)}
    become(layer, mixin, _shared=None, _fused_scaling=None, **attributes, **scaling(1, settings))


def _convert_experts(parent: nn.Module, module: Any, layout: ExpertsLayout, settings: Settings) -> None:
    first, _ = recognize.matrices(module)
    state = scaling(2, settings, groups=len(first))
    become(module, experts.ConvertedExperts, _layout=layout, _stores_fp8=isinstance(first, Fp8Weight), **state)
    experts.watch_parent(parent)


def _share_inputs(model: nn.Module, layers: dict[str, Any], account: Account) -> None:
    """Lets neighbouring layers that are not part of one GEMM quantize their input once."""
    neighbours = defaultdict(list)
    for name, layer in layers.items():
        if layer._fused_scaling is None and (key := _input_of(name, layer)) is not None:
            neighbours[key].append(name)
    for (parent_name, *_), names in neighbours.items():
        parent, members = model.get_submodule(parent_name), [split_name(name)[1] for name in names]
        if len(members) > 1 and can_share(parent, members):
            shared = share_input(parent, members)
            for name in names:
                layers[name]._shared = shared
                account.converted[name] += ", input quantized once with its neighbours'"


def _input_of(name: str, layer: nn.Module) -> tuple[str, int, int] | None:
    """Returns a key that is equal for layers which may share an input."""
    parent, own = split_name(name)
    return next(((parent, i, features(layer)[0]) for i, names in enumerate(_SAME_INPUT) if own in names), None)
