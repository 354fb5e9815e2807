"""Run a small `TransformerLayer` as one block, if its children allow it.

The host bounds such a layer. So the outcome of its checks is kept, and found again by all that they depend on.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ottava import _ops, _torch_internals
from ottava._autograd import layer as block
from ottava._autograd.attention import Spec as AttentionSpec
from ottava._autograd.running import Call, is_small_layer
from ottava._nn import checks
from ottava._nn.masks import CAUSAL, UNMASKED, Sizes, checked_pattern, options_of
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.multihead import MultiheadAttention, by_token
from ottava._ops.attention import Allowed, select, select_dense
from ottava._ops.pattern import Pattern

_MOST_KNOWN, _MOST_SPECS = 4096, 8
_NEED_BLOCKS = (
    "encoder_output",
    "enc_dec_attn_mask",
    "inference_params",
    "core_attention_bias",
    "thd_attention_policies",
)
_OF_CONSTRUCTOR = "self_attn_mask_type", "window_size", "bottom_right_diagonal", "softcap"
_OF_MASKS = "alibi_slopes", "attention_mask", "cu_seqlens_q", "cu_seqlens_q_padded"
_SHAPE_ATTENTION = _OF_CONSTRUCTOR + _OF_MASKS
_flags = attrgetter("lean", "emulate", "sharded", "input_is_kept")
_kind = attrgetter("__class__", "shape", "dtype", "device", "requires_grad")


@dataclass
class _Fit:
    """What the checks found of a layer that can be one block, with an input of one kind."""

    sizes: Sizes
    options: block.Options
    pick: Callable[[list[Any]], Any]  # What `block.call` wants, out of the children's parameters and a None.
    usual: dict[Allowed, tuple[Pattern, AttentionSpec]] = field(default_factory=dict)  # With attention as it was built.
    specs: dict[Hashable, block.Spec] = field(default_factory=dict)


_known: dict[Hashable, _Fit | None] = {}


def prepare(layer: Any, arguments: dict[str, Any], rate: float) -> Call | None:
    """None means that nothing was done.

    `arguments` has those of the layer's `forward` by name, with the input cast. Any that is absent has its default.
    """
    x, attention, mlp = arguments["hidden_states"], *map(layer._modules.get, ("self_attention", "layernorm_mlp"))
    given = {name for name, value in arguments.items() if value is not None}
    if attention is None or mlp is None or not given.isdisjoint(_NEED_BLOCKS):
        return None
    members: list[Any] = [attention, mlp, *_torch_internals.descendants(attention)]
    tensors = [tensor for member in members for tensor in member._parameters.values() if tensor is not None]
    if _torch_internals.has_hooks(*members) or (fit := _fit(members, x, tensors)) is None:
        return None

    (qkv, core, proj), allowed = members[2:], Allowed.now()
    if arguments.get("core_attention_bias_type", "no_bias") != "no_bias" or not given.isdisjoint(_SHAPE_ATTENTION):
        pattern, attending = _attending(attention, core, x, fit.sizes, arguments)
    elif allowed in fit.usual:
        pattern, attending = fit.usual[allowed]
    else:
        pattern, attending = fit.usual[allowed] = _attending(attention, core, x, fit.sizes, {})
    if attending.backend is None:
        return None
    angles: tuple[Any, ...] = None, None
    if "rotary_pos_emb" in given:
        rotary = attention._rotary(arguments["rotary_pos_emb"], fit.sizes, None, x.device)
        if rotary.query.requires_grad or rotary.key.requires_grad:
            return None
        angles = by_token(rotary, pattern, fit.sizes, None)[:2]

    parameters, first_microbatch = fit.pick([*tensors, None]), arguments.get("is_first_microbatch")
    _, _, qkv_weight, _, proj_weight, *_ = parameters
    plans = [module._plan(x, qkv_weight, first_microbatch) for module in (qkv, proj, mlp)]
    key = attending, rate, torch.is_grad_enabled(), qkv_weight.stride(), proj_weight.stride(), *map(_flags, plans)
    if (spec := fit.specs.get(key)) is None:
        if len(fit.specs) == _MOST_SPECS:
            fit.specs.clear()
        spec = fit.specs[key] = block.spec_of(plans, x, parameters, fit.options, attending, rate)
    return block.call(spec, plans, x, parameters, angles + pattern.tensors)


def _attending(
    attention: Any, core: Any, x: Tensor, sizes: Sizes, arguments: dict[str, Any]
) -> tuple[Pattern, AttentionSpec]:
    given = {name: arguments[name] for name in (*_OF_MASKS, "core_attention_bias_type") if name in arguments}
    options = options_of(attention, *map(arguments.get, _OF_CONSTRUCTOR))._replace(**given)
    pattern = checked_pattern(options, sizes, attention.qkv_format == "thd", False, x.device)
    heads, dropout = attention._heads, core.attention_dropout if core.training else 0.0
    if pattern is CAUSAL or pattern is UNMASKED:
        queries, keys = ((sizes.batch, count, sizes.queries, heads.dim) for count in (heads.heads, heads.groups))
        backend = select_dense(x, queries, keys, pattern is CAUSAL, dropout)
    else:
        backend = select(x, channels=heads.dim)
    numbers = pattern._replace(scale=float(core.softmax_scale), batch_first=heads.batch_first).numbers
    return pattern, AttentionSpec(_ops.select(x), True, backend, dropout, numbers)


def _fit(members: list[Any], x: Tensor, tensors: list[Tensor]) -> _Fit | None:
    editions = [vars(member).get("_edition") for member in members]
    key: Any = *editions, _kind(x), *map(_kind, tensors), checks.autocast_dtype(x)
    try:
        return _known[key]
    except KeyError:
        if len(_known) == _MOST_KNOWN:
            _known.clear()
    return _known.setdefault(key, _checked(members, x))


def _checked(members: list[Any], x: Tensor) -> _Fit | None:
    attention, mlp = members[:2]
    if not (checks.can_bypass(attention, MultiheadAttention) and checks.can_bypass(mlp, LayerNormMLP)):
        return None
    if not (attention._is_fusable() and mlp._is_fusable()):
        return None
    if list(attention._modules) != ["layernorm_qkv", "core_attention", "proj"] or len(members) != 5:
        return None
    qkv, core, proj = attention._modules.values()
    if core.softmax_type != "vanilla" or any(module.fuse_wgrad_accumulation for module in (qkv, proj, mlp)):
        return None

    _, second_norm, fc1, fc2 = mlp._checked(x)
    sizes = attention._sizes(x, None, None)
    _, _, (weight, *split), _ = proj._checked(x, stand_in=True)
    _, first_norm, parts, _ = qkv._checked(x)
    matrices, tokens = (*parts, weight, fc1[0], fc2[0]), sizes.batch * sizes.queries
    if split or not (tokens and is_small_layer(tokens, sum(map(Tensor.numel, matrices))) and block.serves(*matrices)):
        return None

    norms = first_norm[2:], second_norm[2:]
    options = block.Options(*norms, attention._heads, bool(attention.rotary_pos_interleaved), mlp._activation)
    held = [(member, name) for member in members for name, own in member._parameters.items() if own is not None]
    used = _roles(qkv, proj, mlp)
    if not all(role is None or role in held for role in used):  # Pruning, for one, puts a plain tensor in its place.
        return None
    return _Fit(sizes, options, itemgetter(*[-1 if role is None else held.index(role) for role in used]))


def _roles(qkv: Any, proj: Any, mlp: Any) -> list[tuple[nn.Module, str] | None]:
    """The owner and the name of each parameter that `block.call` wants."""

    def norm(module: Any) -> list[Any]:
        return [(module, "layer_norm_weight"), None if module.layer_norm_bias is None else (module, "layer_norm_bias")]

    def linear(module: Any, weight: str, bias: str) -> list[Any]:
        return [(module, weight), (module, bias) if module.use_bias else None]

    roles = norm(qkv) + linear(qkv, qkv.weight_names[0], qkv.bias_names[0])
    roles += linear(proj, proj.weight_names[0], proj.bias_names[0])
    roles += norm(mlp) + linear(mlp, "fc1_weight", "fc1_bias") + linear(mlp, "fc2_weight", "fc2_bias")
    return roles + [(qkv, name) for name in qkv.weight_names[1:] + qkv.bias_names[1:] * qkv.use_bias]
