"""Run a small `TransformerLayer` as one block, if its children allow it.

The host bounds such a layer. So the outcome of its checks is kept, and found again by all that they depend on.
"""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava import _ops, _torch_internals
from ottava._autograd import attention as attention_block
from ottava._autograd import layer as block
from ottava._autograd.running import Call, is_small_layer
from ottava._nn import checks
from ottava._nn.masks import CAUSAL, UNMASKED, Sizes, checked_pattern, options_of
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.multihead import MultiheadAttention, by_token
from ottava._ops.attention import select, select_dense

_MOST_KNOWN, _MOST_SPECS = 4096, 8
_FOR_SEPARATE_BLOCKS = (
    "encoder_output",
    "enc_dec_attn_mask",
    "inference_params",
    "core_attention_bias",
    "thd_attention_policies",
)


class _Fit(NamedTuple):
    """What the checks found of a layer that can be one block."""

    sizes: Sizes
    options: block.Options
    pick: Callable[
        [list[Any]], tuple[Any, ...]
    ]  # From the children's tensors: `Parameters`, then the QKV's other parts.
    specs: dict[Hashable, block.Spec]


_known: dict[Hashable, _Fit | None] = {}


def prepare(layer: Any, arguments: dict[str, Any], rate: float) -> Call | None:
    """`arguments` are those of the layer's `forward`, with the input cast. None means that nothing was done."""
    x, get = arguments["hidden_states"], arguments.get
    if any(get(name) is not None for name in _FOR_SEPARATE_BLOCKS):
        return None
    attention, mlp = layer._modules["self_attention"], layer._modules["layernorm_mlp"]
    members: list[Any] = [attention, mlp, *_torch_internals.descendants(attention)]
    if _torch_internals.has_hooks(*members):
        return None
    tensors = [tensor for member in members for tensor in member._parameters.values()]
    kinds = [t is not None and (type(t), t.shape, t.dtype, t.device, t.requires_grad) for t in (x, *tensors)]
    key: Any = *[vars(member).get("_edition") for member in members], *kinds, checks.autocast_dtype(x)
    fit = _known.get(key, False)
    if fit is False:
        if len(_known) == _MOST_KNOWN:
            _known.clear()
        fit = _known[key] = _checked(members, x)
    if not isinstance(fit, _Fit):
        return None

    (qkv, core, proj), sizes, heads = members[2:], fit.sizes, attention._heads
    options = options_of(
        *(attention, get("self_attn_mask_type"), get("window_size"), get("bottom_right_diagonal"), get("softcap")),
        *(get("core_attention_bias_type", "no_bias"), None, get("alibi_slopes"), get("attention_mask")),
        *(get("cu_seqlens_q"), None, get("cu_seqlens_q_padded"), None, None),
    )
    pattern, angles = (
        checked_pattern(options, sizes, attention.qkv_format == "thd", False, x.device),
        get("rotary_pos_emb"),
    )
    dropout = core.attention_dropout if core.training else 0.0
    if pattern is CAUSAL or pattern is UNMASKED:
        queries, keys = ((sizes.batch, count, sizes.queries, heads.dim) for count in heads[:2])
        ops = select_dense(x, queries, keys, pattern is CAUSAL, dropout)
    else:
        ops = select(x, channels=heads.dim)
    rotary = None if angles is None else attention._rotary(angles, sizes, None, x.device)
    if ops is None or (rotary and (rotary.query.requires_grad or rotary.key.requires_grad)):
        return None
    tables = (None, None) if rotary is None else by_token(rotary, pattern, sizes, None)[:2]

    picked = fit.pick([*tensors, None])
    parameters = block.Parameters._make(picked[:12])
    first_microbatch = get("is_first_microbatch")
    plans = [module._plan(x, parameters.qkv_weight, first_microbatch) for module in (qkv, proj, mlp)]
    attending = ops, dropout, (*pattern.numbers[:-2], float(core.softmax_scale), heads.batch_first)
    choices = attending, rate, torch.is_grad_enabled(), parameters.qkv_weight.stride(), parameters.proj_weight.stride()
    choices += plans[0][1:] + plans[1][1:] + plans[2][1:]
    if (spec := fit.specs.get(choices)) is None:
        if len(fit.specs) == _MOST_SPECS:
            fit.specs.clear()
        spec = block.spec_of(
            plans, x, parameters, picked[12:], fit.options, attention_block.Spec(_ops.select(x), True, *attending), rate
        )
        fit.specs[choices] = spec
    return block.call(spec, plans, x, picked, (*tables, *pattern.tensors))


def _checked(members: list[Any], x: Tensor) -> _Fit | None:
    attention, mlp = members[:2]
    if not (checks.can_bypass(attention, MultiheadAttention) and checks.can_bypass(mlp, LayerNormMLP)):
        return None
    if not (attention._is_fusable() and mlp._is_fusable()):
        return None
    if list(attention._modules) != ["layernorm_qkv", "core_attention", "proj"]:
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
    held = [(member, name) for member in members for name in member._parameters]
    used = _roles(qkv, proj, mlp)
    if not all(role is None or role in held for role in used):  # Pruning, for one, puts a plain tensor in its place.
        return None
    return _Fit(sizes, options, itemgetter(*[-1 if role is None else held.index(role) for role in used]), {})


def _roles(qkv: Any, proj: Any, mlp: Any) -> list[tuple[nn.Module, str] | None]:
    """The owner and the name of each of the `Parameters`, and then of the QKV projection's other parts."""

    def bias(module: Any, name: str) -> tuple[nn.Module, str] | None:
        return (module, name) if module.use_bias else None

    return [
        *(
            (qkv, "layer_norm_weight"),
            (qkv, "layer_norm_bias"),
            (qkv, qkv.weight_names[0]),
            bias(qkv, qkv.bias_names[0]),
        ),
        *((proj, proj.weight_names[0]), bias(proj, proj.bias_names[0])),
        *((mlp, "layer_norm_weight"), (mlp, "layer_norm_bias")),
        *((mlp, "fc1_weight"), bias(mlp, "fc1_bias"), (mlp, "fc2_weight"), bias(mlp, "fc2_bias")),
        *[(qkv, name) for name in qkv.weight_names[1:] + qkv.bias_names[1:] * qkv.use_bias],
    ]
