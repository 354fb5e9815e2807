"""Goes through a model and converts its modules."""

import copy
import warnings
from collections import defaultdict
from typing import Any, Literal

from torch import nn

from ottava._convert import adapters, fuse, published, recognize, recognize_decoder
from ottava._convert.account import Account
from ottava._convert.choose import Choice, Patterns, split_name
from ottava._convert.decoder import ConvertedDecoderLayer, Layout
from ottava._convert.fused_loss import FusedLoss, language_models, set_fused_loss
from ottava._convert.modules import Converted, ConvertedLinear, ConvertedMLP, ConvertedNorm, become, scaling
from ottava._convert.neighbours import can_share, share_input
from ottava._convert.pretrained import mend_saving
from ottava._convert.recognize import features
from ottava._convert.work import fp8_share, other_work
from ottava._core import torch_internals
from ottava._core.formats import Cast
from ottava._nn.module import Composite, Module
from ottava._scaling.model_init import stored_cast
from ottava._scaling.region import Settings, checked_recipe, is_lean
from ottava._weights.fp8_weight import Fp8Weight, replace_contents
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
) -> Account:
    """Makes a model's linear layers run in FP8 and fuses its decoder layers, in place. Print the result to see how.

    `recipe`, `enabled`, `memory` and `emulate` are those of `autocast`, and hold wherever no `autocast` is entered.
    The default recipe is `Float8TokenScaling`, or `Float8BlockScaling` for weights that come in FP8 blocks. `include`
    and `exclude` are shell patterns for module names. A GEMM with a side under `min_features` is left. `fp8_weights`
    stores weights in FP8 alone. With `fused_loss`, a language model's training loss never holds all the logits.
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
            "fused_loss cannot reach a model whose forward has been replaced. Convert it before you wrap it"
        )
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
    layers, mlps, norms = _sorted_out(model, choice, _joint_outputs(layouts, choice), account)
    if fp8_weights:
        _check_storable(layers)
    for layer in set(adopted) - set(layers.values()):  # Its own forward would widen it on every call.
        published.widen(layer)
    _convert_layers(model, layers, settings, _storage(recipe) if fp8_weights else None, account)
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
    _share_inputs(model, layers, account)
    for module in heads.values():
        set_fused_loss(module, fused_loss)
    if fused_loss:
        account.notes.append("In training with labels, the loss is fused with the output head.")
    if not set(adopted).isdisjoint(layers.values()):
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
        if layout and recognize.is_mlp(layer.mlp) and layer.self_attn.config._attn_implementation == "sdpa":
            joint = {adapters.base_of(layer.self_attn._modules[name]): layout.heads.width for name in layout.qkv}
            parts = [x for x in layer.modules() if recognize.is_norm(x) or recognize.is_mlp(x) or x in joint]
            parts += [adapters.base_of(x) for x in (layer.self_attn.o_proj, layer.mlp.down_proj)]
            if not any(choice.objection(part, joint.get(part)) for part in parts):
                found |= joint
    return found


def _sorted_out(
    model: nn.Module, choice: Choice, joint_outputs: dict[nn.Module, int], account: Account
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Returns the linear layers, the MLPs and the norms to convert, by name. The account gets those that are left."""
    layers, mlps, norms = {}, {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Module) and not isinstance(module, Composite):
            account.left[name] = "one of Ottava's own, which runs in FP8 inside autocast"
        elif not (recognize.is_linear(module) or recognize.is_norm(module) or recognize.is_mlp(module)):
            if reason := other_work(module):
                account.left[name] = reason
        elif objection := choice.objection(module, joint_outputs.get(module)):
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
        is_left = isinstance(module, ConvertedMLP) and name in account.left
        if is_left and not layers.keys().isdisjoint(fuse.mlp_layer_names(name, module)):
            del account.left[name]
            mlps[name] = module
    return layers, mlps, norms


def _storage(recipe: Recipe) -> Cast:
    """Returns the cast of stored weights. With scales that are powers of two, neighbours can share a GEMM exactly."""
    format = stored_cast(recipe).format
    return Cast.to(format._replace(power_of_two=True) if format.per_tensor else format)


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
    converted = set(layers.values())
    read_elsewhere = {id(p) for module in model.modules() if module not in converted for p in module.parameters(False)}
    for name, layer in layers.items():
        transposed, text = recognize.is_conv1d(layer), "FP8"
        if storage is not None and id(layer.weight) in read_elsewhere:
            text += ", but not its weight, which is tied to a module that is left"
        elif storage is not None and not isinstance(layer.weight, Fp8Weight):
            replace_contents(layer.weight, Fp8Weight.of(layer.weight, storage, transposed))
        text += ", weight stored in FP8" if isinstance(layer.weight, Fp8Weight) else ""
        become(
            layer,
            ConvertedLinear,
            _transposed=transposed,
            _shared=None,
            _fused_scaling=None,
            _stores_fp8=isinstance(layer.weight, Fp8Weight),
            **scaling(1, settings),
        )
        account.converted[name] = text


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
