"""DotProductAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._nn import checks
from ottava._nn.base import Module
from ottava._ops.attention import attend
from ottava._scaling.eager import not_compiled

Window = tuple[int, int] | None
_OTHER_MASKS = (
    "padding",
    "padding_causal",
    "causal_padding",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


def is_causal(mask_type: str, window_size: Window) -> bool:
    mask_type = mask_type.replace(",", "_")
    if mask_type in _OTHER_MASKS:
        raise NotImplementedError(f"Ottava does not support the mask type {mask_type!r} yet")
    checks.one_of("The mask type", mask_type, ("causal", "no_mask"))
    if window_size is not None and tuple(window_size) not in ((-1, -1), (-1, 0 if mask_type == "causal" else -1)):
        raise NotImplementedError("Ottava does not support window_size yet")
    return mask_type == "causal"


def is_batch_first(qkv_format: str) -> bool:
    if qkv_format == "thd":
        raise NotImplementedError("Ottava does not support the format 'thd' yet")
    checks.one_of("The format", qkv_format, ("sbhd", "bshd"))
    return qkv_format == "bshd"


def merged(context: Tensor, batch_first: bool) -> Tensor:
    """From `[batch, heads, sequence, dim]` to the hidden states' layout."""
    return context.permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3)).flatten(2)


def _aligned(x: Tensor) -> Tensor:
    """The fused attention kernels load 16 bytes at a time, and assume that each head starts at such a step."""
    *strides, last = x.stride()
    if last == 1 and not any(elements * x.itemsize % 16 for elements in (x.storage_offset(), *strides)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class DotProductAttention(Module):
    """`softmax(q @ k.T * softmax_scale) @ v` over `[sequence, batch, heads, dim]`, or batch first with "bshd".

    The result has its heads merged. Attention always runs in high precision.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        checks.single_device(tp_group, tp_size, get_rng_state_tracker)
        checks.unsupported(
            attention_type=attention_type == "cross",
            softcap=softcap,
            cp_group=cp_group,
            softmax_type=softmax_type != "vanilla",
            return_max_logit=return_max_logit,
        )
        checks.one_of("attention_type", attention_type, ("self", "cross"))
        is_causal(attn_mask_type, window_size)
        is_batch_first(qkv_format)
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if groups < 1 or num_attention_heads < 1 or num_attention_heads % groups:
            raise ValueError(f"{num_attention_heads} heads cannot be shared equally among {groups} GQA groups")
        self._dims = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        if min(self._dims) < 1:
            raise ValueError(f"A head must have at least one channel, not {kv_channels}")
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout = checks.rate("attention_dropout", attention_dropout)
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.layer_number, self.name = layer_number, name
        self.softmax_scale = self._dims[0] ** -0.5 if softmax_scale is None else softmax_scale

    @not_compiled
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Tensor:
        checks.unsupported(
            attention_mask=attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            softcap=softcap,
            core_attention_bias_type=core_attention_bias_type != "no_bias",
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params,
            fp8_output=fp8_output,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            qkv_layer=qkv_layer,
            kv_layer=kv_layer,
            thd_attention_policies=thd_attention_policies,
        )
        if query_layer is None or key_layer is None or value_layer is None:
            raise TypeError("query_layer, key_layer and value_layer are all required")
        batch_first = is_batch_first(qkv_format or self.qkv_format)
        self._check_shapes(query_layer, key_layer, value_layer, batch_first)
        dtype, order = checks.autocast_dtype(query_layer), (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
        query, key, value = (
            _aligned(x.to(dtype or x.dtype)).permute(order) for x in (query_layer, key_layer, value_layer)
        )
        causal = is_causal(attn_mask_type or self.attn_mask_type, window_size)
        return merged(self._attend(query, key, value, causal), batch_first)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(prefix + "fused_attention._extra_state", None)  # Older Transformer Engines saved this.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        return attend(query, key, value, causal, self.attention_dropout if self.training else 0.0, self.softmax_scale)

    def _check_shapes(self, query: Tensor, key: Tensor, value: Tensor, batch_first: bool) -> None:
        heads, groups, (dim, value_dim) = self.num_attention_heads, self.num_gqa_groups, self._dims
        tails, batch = ((heads, dim), (groups, dim), (groups, value_dim)), 0 if batch_first else 1
        if (
            any(x.shape[2:] != tail for x, tail in zip((query, key, value), tails, strict=True))
            or key.shape[:2] != value.shape[:2]
            or query.shape[batch] != key.shape[batch]
        ):
            raise ValueError(
                f"Queries, keys and values must be 4-D, share a batch size, and end in {', '.join(map(str, tails))}, "
                f"but they are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
