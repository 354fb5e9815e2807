"""TransformerLayer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._blocks import mlp as mlp_block
from ottava._blocks.function import BlockCall
from ottava._compile.trace import one_operator
from ottava._core.tensors import autocast_dtype
from ottava._nn import checks, fused_layer, fusion
from ottava._nn.fusion import Child, Feature, LayerParts, in_use
from ottava._nn.masks import Window
from ottava._nn.mlp import LayerNormMLP
from ottava._nn.module import Composite, Device, Initializer
from ottava._nn.multihead import AttentionCall, MultiheadAttention
from ottava._nn.norm import LayerNorm, RMSNorm
from ottava._nn.rotary import Angles
from ottava._ops.layouts import locate
from ottava._ops.pattern import Side

_BRANCHES: dict[str, type[MultiheadAttention | LayerNormMLP]] = {
    "self_attention": MultiheadAttention,
    "inter_attention": MultiheadAttention,
    "layernorm_mlp": LayerNormMLP,
}


class TransformerLayer(Composite):
    """A transformer layer: `x += dropout(attention(norm(x)))`, then `x += dropout(mlp(norm(x)))`.

    Both dropouts default to 0.1. A "decoder" has cross-attention to `encoder_output` between the two branches.
    """

    _casts_input = True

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
        parallel = self._shard(set_parallel_mode, tp_group, tp_size, sequence_parallel, None)
        if parallel.sequence and drop_path_rate:
            raise NotImplementedError("Ottava does not support drop_path_rate with sequence_parallel")
        checks.one_of("layer_type", layer_type, ("encoder", "decoder"))
        post_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or post_norm or output_layernorm):
            raise ValueError(
                "parallel_attention_mlp cannot be used with layer_type='decoder', output_layernorm or "
                "apply_residual_connection_post_layernorm"
            )
        self.layer_type, self.apply_residual_connection_post_layernorm = layer_type, post_norm
        self.output_layernorm, self.parallel_attention_mlp = output_layernorm, parallel_attention_mlp
        self.drop_path_rate, self.attn_input_format = checks.rate("drop_path_rate", drop_path_rate), attn_input_format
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
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": post_norm,
            "set_parallel_mode": set_parallel_mode,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        attention = partial(
            MultiheadAttention,
            *(hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon),
            layer_number=layer_number,
            softcap=softcap,
            num_gqa_groups=num_gqa_groups,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            softmax_type=softmax_type,
            **shared,
        )
        self.self_attention = attention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
        )
        if layer_type == "decoder":
            self.inter_attention = attention(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
            )
        self.layernorm_mlp = LayerNormMLP(
            *(hidden_size, ffn_hidden_size, layernorm_epsilon),
            activation=activation,
            activation_params=activation_params,
            **shared,
        )
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size,
                layernorm_epsilon,
                sequence_parallel=parallel.sequence,
                zero_centered_gamma=zero_centered_gamma,
                dtype=params_dtype,
                device=device,
            )

    @one_operator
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
        if (dtype := autocast_dtype(hidden_states)) is not None:
            hidden_states = hidden_states.to(dtype)
        if (call := self._one_node_call(locals())) is not None:
            return call.apply()
        is_decoder = self.layer_type == "decoder"
        if (encoder_output is None) == is_decoder or (enc_dec_attn_mask is not None and not is_decoder):
            raise ValueError("layer_type='decoder' needs encoder_output. No other takes that or enc_dec_attn_mask")
        if is_decoder and inference_params is not None:
            raise NotImplementedError("Ottava does not support inference_params with layer_type='decoder'")
        x = hidden_states
        rate, drops_path = (self.hidden_dropout, self.drop_path_rate > 0) if self.training else (0.0, False)
        drop_path = partial(self._drop_path, cu_seqlens_q, cu_seqlens_q_padded) if drops_path else None
        shared = {
            "is_first_microbatch": is_first_microbatch,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "softcap": softcap,
        }
        options = shared | {
            "attention_mask": attention_mask,
            "attn_mask_type": self_attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "inference_params": inference_params,
        }
        mlp = self.layernorm_mlp
        # The MLP is checked before attention launches anything, unless a hook may yet bring its weights.
        checked = mlp._checked(x) if fusion.can_fuse(LayerParts([Child("", mlp, LayerNormMLP)])) else None
        if self.parallel_attention_mlp:
            both = self.self_attention(x, **options) + mlp(x, is_first_microbatch=is_first_microbatch)
            return _join(x, both, rate, drop_path)

        x = self._attend("self_attention", x, options, rate, drop_path)
        if is_decoder:
            options = shared | {
                "attention_mask": enc_dec_attn_mask,
                "encoder_output": encoder_output,
                "attn_mask_type": enc_dec_attn_mask_type,
                "window_size": enc_dec_window_size,
                "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
                "cu_seqlens_kv": cu_seqlens_kv,
                "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            }
            x = self._attend("inter_attention", x, options, rate, None)
        if drop_path is None and checked is not None and fusion.can_fuse(mlp._parts()):
            is_alike = (x.shape, x.dtype, x.device) == (checked.x.shape, checked.x.dtype, checked.x.device)
            plan, inputs = mlp._block_inputs(
                checked._replace(x=x) if is_alike else mlp._checked(x), is_first_microbatch
            )
            x = mlp_block.mlp(plan, inputs._replace(dropout=rate, residual=True))
        else:
            x = _join(x, mlp(x, is_first_microbatch=is_first_microbatch), rate, drop_path)
        return self.layernorm(x) if self.output_layernorm else x

    def _one_node_call(self, arguments: dict[str, Any]) -> BlockCall | None:
        checks.unsupported(thd_attention_policies=arguments.get("thd_attention_policies"))
        if (
            self.layer_type != "decoder"
            and arguments.get("cu_seqlens_kv") is not None
            and arguments.get("cu_seqlens_q") is None
        ):
            raise ValueError("Self-attention takes its lengths from cu_seqlens_q. Pass that with cu_seqlens_kv")
        return fused_layer.prepare(self, arguments, self.hidden_dropout if self.training else 0.0)

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of the whole layer, whatever its arguments are."""
        features = {
            Feature.PARALLEL_BRANCHES: self.parallel_attention_mlp,
            Feature.DROP_PATH: self.training and self.drop_path_rate > 0,
            Feature.CROSS_ATTENTION: self.layer_type == "decoder",
            Feature.POST_NORM: self.output_layernorm,
        }
        parts = LayerParts(features=in_use(features))
        for name, kind in _BRANCHES.items():
            parts = parts.plus(self._parts_of(name, kind)) if name in self._modules else parts
        return parts

    def _parts_of(self, name: str, kind: type[MultiheadAttention | LayerNormMLP]) -> LayerParts:
        child = self._modules[name]
        parts = LayerParts([Child(name, child, kind)])
        return parts.plus(child._parts()) if isinstance(child, kind) else parts

    def _attend(self, name: str, x: Tensor, options: dict[str, Any], rate: float, drop_path: "DropPath") -> Tensor:
        """Returns `x` plus the branch of the attention with this name."""
        attention = getattr(self, name)
        if drop_path is None and fusion.can_fuse(self._parts_of(name, MultiheadAttention)):
            return attention._with_residual(x, AttentionCall.of(attention, options), rate)
        return _join(x, attention(x, **options), rate, drop_path)

    def _drop_path(self, totals: Tensor | None, starts: Tensor | None, branch: Tensor) -> Tensor:
        """Returns a branch after dropout of whole sequences."""
        if totals is not None and self.attn_input_format == "thd":
            tokens = locate(Side(totals, totals if starts is None else starts), 1, len(branch), branch.device)
            return branch * F.dropout(branch.new_ones(len(totals) - 1, 1), self.drop_path_rate)[tokens.sequence[0]]
        shape = (len(branch), 1, 1) if self.attn_input_format == "bshd" else (branch.shape[1], 1)
        return branch * F.dropout(branch.new_ones(shape), self.drop_path_rate)


DropPath = Callable[[Tensor], Tensor] | None


def _join(x: Tensor, branch: Any, rate: float, drop_path: DropPath) -> Tensor:
    """Returns the residual plus a branch that was called as a module.

    As in Transformer Engine it returns its bias apart, and then its norm's output if that is to be the residual.
    """
    if isinstance(branch, tuple):
        branch, bias, x = (*branch, x)[:3]
        branch = branch + bias if bias.numel() else branch
    branch = F.dropout(branch, rate)
    return x + (branch if drop_path is None else drop_path(branch))
