"""Prepares a small `TransformerLayer` to run as one autograd node, if `fusion` allows that.

Host time limits such a layer's speed. So the outcome of its checks is cached, under a key with all that they depend on.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor, nn

from ottava._blocks import layer as layer_block
from ottava._blocks.attention import Attention
from ottava._blocks.function import BlockCall
from ottava._blocks.gemm import Affine
from ottava._blocks.tree import Flat, Structure, flatten
from ottava._core import torch_internals
from ottava._core.tensors import autocast_dtype, is_under_megatron_fsdp
from ottava._nn import fusion
from ottava._nn.fusion import Decision, Feature, LayerParts, Path
from ottava._nn.masks import CAUSAL, UNMASKED, Sizes, checked_pattern
from ottava._nn.module import Module
from ottava._nn.multihead import AttentionCall, by_token
from ottava._ops.attention import Allowed, select, select_dense
from ottava._ops.pattern import Pattern
from ottava._scaling.plan import GemmPlan

_MOST_CACHED = 4096
# The arguments of `forward` that keep a layer from being one node, and those that change its pattern of attention.
_FEATURES = {
    "encoder_output": Feature.CROSS_ATTENTION,
    "enc_dec_attn_mask": Feature.CROSS_ATTENTION,
    "inference_params": Feature.KV_CACHE,
    "core_attention_bias": Feature.LEARNED_SCORES,
}
_PATTERN_ARGUMENTS = {
    *("self_attn_mask_type", "window_size", "bottom_right_diagonal", "softcap"),
    *("alibi_slopes", "attention_mask", "cu_seqlens_q", "cu_seqlens_q_padded"),
}
_kind = attrgetter("__class__", "shape", "dtype", "device", "requires_grad")


@dataclass
class _Checked:
    """What the checks found of a layer that can be one node, for an input of one kind."""

    sizes: Sizes
    structure: Structure  # That of the block's `Parameters`.
    pick: Callable[[list[Tensor]], Any]  # Takes their tensors out of all the layer's parameters.
    # The pattern and the backend of a call that has no attention options.
    default_attention: dict[Allowed, tuple[Pattern, Flat | None]] = field(default_factory=dict)


_cache: dict[Hashable, tuple[Decision, _Checked | None]] = {}


def prepare(layer: Any, arguments: dict[str, Any], dropout: float) -> BlockCall | None:
    """Returns the layer's call as one block, or None if it is to run otherwise. Either way it notes the decision.

    `arguments` has those of the layer's `forward` by name, with the input cast. Any that is absent has its default.
    """
    x, given = arguments["hidden_states"], {name for name, value in arguments.items() if value is not None}
    modules: list[Any] = torch_internals.descendants(layer)
    tensors = [tensor for module in modules for tensor in module._parameters.values() if tensor is not None]
    features = () if given.isdisjoint(_FEATURES) else tuple(f for name, f in _FEATURES.items() if name in given)
    decision, checked = _examined(layer, modules, tensors, x, features)
    fusion.note(layer, decision)
    if checked is None:
        return None

    children = layer._modules
    attention, mlp, allowed = children["self_attention"], children["layernorm_mlp"], Allowed.now()
    if arguments.get("core_attention_bias_type", "no_bias") != "no_bias" or not given.isdisjoint(_PATTERN_ARGUMENTS):
        pattern, how = _attention(attention, x, checked.sizes, arguments)
    else:
        if allowed not in checked.default_attention:
            checked.default_attention[allowed] = _attention(attention, x, checked.sizes, {})
        pattern, how = checked.default_attention[allowed]
    if how is None:
        return _refuse(layer, Feature.SDPA)
    rotary = None
    if "rotary_pos_emb" in given:
        rotary = attention._rotary(arguments["rotary_pos_emb"], checked.sizes, None, x.device)
        if rotary.query.requires_grad or rotary.key.requires_grad:
            return _refuse(layer, Feature.LEARNED_SCORES)
        rotary = by_token(rotary, pattern, checked.sizes, None)

    owners = attention._modules["layernorm_qkv"], attention._modules["proj"], mlp
    qkv, proj, both = [owner._plan(x, tensors[0], arguments.get("is_first_microbatch")) for owner in owners]
    plan = qkv._replace(gemms=qkv.gemms + proj.gemms + both.gemms)
    return layer_block.call(
        plan, layer_block.Inputs(x, Flat(checked.structure, checked.pick(tensors)), how, rotary, dropout)
    )


def _refuse(layer: nn.Module, feature: Feature) -> BlockCall | None:
    fusion.note(layer, fusion.choose(LayerParts(features=[feature])))
    return None


def _attention(module: Any, x: Tensor, sizes: Sizes, arguments: dict[str, Any]) -> tuple[Pattern, Flat | None]:
    """Returns the pattern of a call, and how the block is to run its attention, or None if only SDPA can."""
    arguments = {name: value for name, value in arguments.items() if not name.startswith("cu_seqlens_kv")}
    options = AttentionCall.of(module, arguments | {"attn_mask_type": arguments.get("self_attn_mask_type")}).options
    pattern = checked_pattern(options, sizes, module.qkv_format == "thd", False, x.device)
    heads, core = module._heads, module.core_attention
    dropout = core.attention_dropout if core.training else 0.0
    if pattern is CAUSAL or pattern is UNMASKED:
        queries, keys = ((sizes.batch, count, sizes.queries, heads.dim) for count in (heads.heads, heads.groups))
        backend = select_dense(x, queries, keys, pattern is CAUSAL, dropout)
    else:
        backend = select(x, channels=heads.dim)
    scaled = pattern._replace(scale=float(core.softmax_scale), batch_first=heads.batch_first)
    return pattern, None if backend is None else flatten(Attention(backend, scaled, dropout))


def _examined(
    layer: Any, modules: list[Any], tensors: list[Tensor], x: Tensor, features: tuple[Feature, ...]
) -> tuple[Decision, _Checked | None]:
    """Returns what `_examine` does, from the cache unless a child has a hook, which may come and go unseen."""
    if torch_internals.has_hooks(*modules):
        return _examine(layer, modules, tensors, x, features)
    versions = [vars(module).get("_config_version") for module in (layer, *modules)]
    sharded = *map(torch_internals.is_fully_sharded, modules), *map(is_under_megatron_fsdp, tensors)
    first_places: dict[int, int] = {}
    ties = tuple(map(first_places.setdefault, map(id, tensors), itertools.count()))
    key = *versions, _kind(x), *map(_kind, tensors), autocast_dtype(x), features, sharded, ties
    if (found := _cache.get(key)) is None:
        if len(_cache) == _MOST_CACHED:
            _cache.clear()
        found = _cache[key] = _examine(layer, modules, tensors, x, features)
    return found


def _examine(
    layer: Any, modules: list[Any], tensors: list[Tensor], x: Tensor, features: tuple[Feature, ...]
) -> tuple[Decision, _Checked | None]:
    """Decides how the layer runs. If that is as one node, it also checks the input and the parameters."""
    if not all(module._reads_only_parameters() for module in modules if isinstance(module, Module)):
        features += (Feature.COMPUTED_WEIGHT,)
    weights = [tensor for tensor in tensors if tensor.ndim == 2]
    decision = fusion.choose(LayerParts((), features, weights, x.shape[:-1].numel()).plus(layer._parts()))
    if decision.path != Path.ONE_NODE:
        return decision, None

    attention, mlp = layer.self_attention, layer.layernorm_mlp
    second, sizes = mlp._checked(x), attention._sizes(x, None, None)
    proj, first = attention.proj._checked(x, stand_in=True), attention.layernorm_qkv._checked(x)

    def affine(owner: Any, weight: list[Tensor], bias: list[Tensor]) -> Affine:
        return owner._affine(GemmPlan(), weight, bias, None)  # Only a stored weight depends on the plan.

    parameters = layer_block.Parameters(
        attention_norm=first.norm,
        qkv=affine(attention.layernorm_qkv, first.weight, first.bias),
        heads=attention._heads,
        proj=affine(attention.proj, proj.weight, proj.bias),
        proj_input_is_kept=attention.proj.save_original_input,
        mlp_norm=second.norm,
        fc1=affine(mlp, [second.fc1], second.fc1_bias),
        activation=mlp._activation,
        fc2=affine(mlp, [second.fc2], second.fc2_bias),
    )
    (structure, used), places = flatten(parameters), {id(tensor): place for place, tensor in enumerate(tensors)}
    return decision, _Checked(sizes, structure, itemgetter(*[places[id(tensor)] for tensor in used]))
