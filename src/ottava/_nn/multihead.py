"""MultiheadAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava import _autograd
from ottava._nn import checks
from ottava._nn.attention import DotProductAttention, Window, is_batch_first, is_causal, merged
from ottava._nn.base import Device, Initializer
from ottava._nn.linear import LayerNormLinear, Linear, Projection
from ottava._nn.rotary import Angles, checked_rotary
from ottava._ops import twins
from ottava._records import Heads, Rotary
from ottava._scaling.eager import not_compiled


class MultiheadAttention(torch.nn.Module):
    """[norm], the QKV projection, [rotary embedding], attention, and the output projection."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        checks.single_device(tp_group, tp_size, get_rng_state_tracker)
        checks.one_of("attention_type", attention_type, ("self", "cross"))
        checks.unsupported(attention_type=attention_type == "cross", qk_norm_type=qk_norm_type)
        dim = kv_channels or hidden_size // max(num_attention_heads, 1)
        core = DotProductAttention(
            *(num_attention_heads, dim, num_gqa_groups, attention_dropout, qkv_format, attn_mask_type, window_size),
            softcap=softcap,
            layer_number=layer_number,
            softmax_type=softmax_type,
        )
        heads, groups = core.num_attention_heads, core.num_gqa_groups
        self._heads = Heads(
            heads, groups, dim, bool(fuse_qkv_params and qkv_weight_interleaved), is_batch_first(qkv_format)
        )
        self.hidden_size, self.num_attention_heads, self.num_gqa_groups = hidden_size, heads, groups
        self.attn_mask_type, self.qkv_format = attn_mask_type, qkv_format
        self.layer_number, self.name = layer_number, name
        self.input_layernorm, self.rotary_pos_interleaved = input_layernorm, rotary_pos_interleaved
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output and input_layernorm

        shared: dict[str, Any] = {"bias": bias, "params_dtype": params_dtype, "device": device}
        shared["fuse_wgrad_accumulation"] = fuse_wgrad_accumulation
        split = None if fuse_qkv_params else {"query": heads * dim, "key": groups * dim, "value": groups * dim}
        if input_layernorm:
            self.layernorm_qkv = LayerNormLinear(
                *(hidden_size, self._heads.width, layernorm_epsilon),
                init_method=init_method,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                parameters_split=split,
                zero_centered_gamma=zero_centered_gamma,
                **shared,
            )
        else:
            self.qkv = Linear(hidden_size, self._heads.width, init_method=init_method, parameters_split=split, **shared)
        self.core_attention = core
        self.proj = Linear(
            heads * dim, hidden_size, init_method=output_layer_init_method, return_bias=return_bias, **shared
        )

    @not_compiled
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
        *,
        _residual_dropout: float | None = None,
    ) -> Any:
        checks.unsupported(
            attention_mask=attention_mask,
            encoder_output=encoder_output,
            inference_params=inference_params,
            core_attention_bias_type=core_attention_bias_type != "no_bias",
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            thd_attention_policies=thd_attention_policies,
            softcap=softcap,
        )
        if hidden_states.ndim != 3:
            raise ValueError(f"hidden_states must have 3 dimensions, but its shape is {list(hidden_states.shape)}")
        heads, mask_type = self._heads, attn_mask_type or self.attn_mask_type
        causal, sequence = is_causal(mask_type, window_size), hidden_states.shape[heads.batch_first]
        rotary = checked_rotary(rotary_pos_emb, self.rotary_pos_interleaved, sequence, heads.dim, hidden_states.device)
        if _residual_dropout is None and not self._is_fusable():
            return self._call_children(hidden_states, rotary, mask_type, is_first_microbatch)

        operands = self._qkv()._operands(hidden_states, is_first_microbatch)
        query, key, value, x = _autograd.project_heads(*operands, heads, rotary)
        context = merged(self.core_attention._attend(query, key, value, causal), heads.batch_first)
        if _residual_dropout is None:
            return self.proj(context, is_first_microbatch)
        return _autograd.project(*self.proj._operands(context, is_first_microbatch), _residual_dropout, x)

    def _qkv(self) -> Projection:
        return self.layernorm_qkv if self.input_layernorm else self.qkv

    def _is_fusable(self) -> bool:
        return (
            not self.return_layernorm_output
            and checks.can_bypass(self._qkv(), LayerNormLinear if self.input_layernorm else Linear)
            and checks.can_bypass(self.core_attention, DotProductAttention)
            and checks.can_bypass(self.proj, Linear)
        )

    def _call_children(self, x: Tensor, rotary: Rotary | None, mask_type: str, is_first_microbatch: bool | None) -> Any:
        """The same result with each child called as a module, for those that have hooks or have been replaced."""
        caching = {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}
        packed = self._qkv()(x, **caching)
        packed, *normalized = packed if self.return_layernorm_output else (packed,)
        order = (0, 2, 1, 3) if self._heads.batch_first else (2, 0, 1, 3)
        query, key, value = (part.permute(order) for part in twins.split_heads(packed, self._heads, rotary))
        output = self.proj(self.core_attention(query, key, value, attn_mask_type=mask_type), **caching)
        if not normalized:
            return output
        return (*output, *normalized) if self.return_bias else (output, *normalized)
