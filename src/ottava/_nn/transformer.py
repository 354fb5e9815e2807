"""TransformerLayer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _autograd
from ottava._nn import checks
from ottava._nn.attention import Window
from ottava._nn.base import Device, Initializer
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.multihead import MultiheadAttention
from ottava._nn.rotary import Angles
from ottava._scaling.eager import not_compiled


class TransformerLayer(torch.nn.Module):
    """`x += dropout(attention(norm(x)))`, then `x += dropout(mlp(norm(x)))`. Both dropouts default to 0.1."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        checks.single_device(tp_group, tp_size, get_rng_state_tracker)
        checks.one_of("layer_type", layer_type, ("encoder", "decoder"))
        checks.unsupported(
            apply_residual_connection_post_layernorm=apply_residual_connection_post_layernorm,
            output_layernorm=output_layernorm,
            parallel_attention_mlp=parallel_attention_mlp,
            layer_type=layer_type == "decoder",
            drop_path_rate=drop_path_rate,
        )
        self.hidden_dropout = checks.rate("hidden_dropout", hidden_dropout)
        self.layer_number, self.name = layer_number, name
        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": params_dtype,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "normalization": normalization,
            "device": device,
        }
        self.self_attention = MultiheadAttention(
            *(hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon),
            layer_number=layer_number,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            softcap=softcap,
            num_gqa_groups=num_gqa_groups,
            return_bias=True,
            input_layernorm=True,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            softmax_type=softmax_type,
            **shared,
        )
        self.layernorm_mlp = LayerNormMLP(
            *(hidden_size, ffn_hidden_size, layernorm_epsilon),
            return_bias=True,
            activation=activation,
            activation_params=activation_params,
            **shared,
        )

    @not_compiled
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        if enc_dec_attn_mask is not None:
            checks.unsupported(enc_dec_attn_mask=enc_dec_attn_mask)
        attention, mlp, rate = self.self_attention, self.layernorm_mlp, self.hidden_dropout if self.training else 0.0
        x = hidden_states
        if (dtype := checks.autocast_dtype(x)) is not None:
            x = x.to(dtype)
        options = {
            "attention_mask": attention_mask,
            "encoder_output": encoder_output,
            "attn_mask_type": self_attn_mask_type,
            "window_size": window_size,
            "is_first_microbatch": is_first_microbatch,
            "inference_params": inference_params,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "thd_attention_policies": thd_attention_policies,
            "softcap": softcap,
        }
        if checks.can_bypass(attention, MultiheadAttention) and attention._is_fusable():
            x = attention.forward(x, **options, _residual_dropout=rate)
        else:
            x = _join(x, attention(x, **options), rate)
        if checks.can_bypass(mlp, LayerNormMLP):
            return _autograd.mlp(*mlp._operands(x, is_first_microbatch), rate, residual=True)
        return _join(x, mlp(x, is_first_microbatch=is_first_microbatch), rate)


def _join(x: Tensor, branch: Tensor | tuple[Tensor, Tensor], rate: float) -> Tensor:
    """Add a branch that was called as a module. As in Transformer Engine, it returns its bias apart."""
    if isinstance(branch, tuple):
        branch = branch[0] + branch[1] if branch[1].numel() else branch[0]
    return x + F.dropout(branch, rate)
