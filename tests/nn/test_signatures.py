"""Arguments have Transformer Engine's names, order and defaults.

Two defaults are None on purpose: `device`, which is "cuda" there, and a recipe's `fp8_gemm_*`.
"""

import ast
import inspect
import operator

import pytest

import ottava
from ottava.recipe import Format

# An argument marked with ! is required, and one with no value defaults to None.
SIGNATURES = {
    "Linear": """
        in_features! out_features! sequence_parallel=F fuse_wgrad_accumulation=F tp_group tp_size=1
        get_rng_state_tracker rng_tracker_name init_method bias=T return_bias=F params_dtype parallel_mode
        parameters_split device ub_overlap_ag=F ub_overlap_rs=F ub_overlap_rs_dgrad=F ub_bulk_dgrad=F ub_bulk_wgrad=F
        ub_name delay_wgrad_compute=F symmetric_ar_type save_original_input=F name
    """,
    "Linear.forward": "inp! is_first_microbatch fp8_output=F fp8_grad=F",
    "LayerNormLinear": """
        in_features! out_features! eps=1e-5 sequence_parallel=F fuse_wgrad_accumulation=F tp_group tp_size=1
        get_rng_state_tracker init_method bias=T normalization="LayerNorm" return_bias=F params_dtype parallel_mode
        return_layernorm_output=F return_layernorm_output_gathered=F parameters_split zero_centered_gamma=F device
        ub_overlap_ag=F ub_overlap_rs=F ub_overlap_rs_dgrad=F ub_bulk_wgrad=F ub_bulk_dgrad=F ub_name
        delay_wgrad_compute=F symmetric_ar_type name
    """,
    "LayerNormLinear.forward": "inp! is_first_microbatch fp8_output=F fp8_grad=F",
    "GroupedLinear": """
        num_gemms! in_features! out_features! sequence_parallel=F fuse_wgrad_accumulation=F tp_group tp_size=1
        get_rng_state_tracker rng_tracker_name init_method bias=T return_bias=F params_dtype parallel_mode device
        ub_overlap_rs=F ub_overlap_ag=F ub_name delay_wgrad_compute=F save_original_input=F single_grouped_weight=F
        single_grouped_bias=F name use_grouped_tensor
    """,
    "GroupedLinear.forward": "inp! m_splits! is_first_microbatch out dgrad_out",
    "Fp8Padding": "num_gemms! align_size",
    "Fp8Unpadding.forward": "inp! m_splits!",
    "moe_permute": 'inp! routing_map! num_out_tokens! max_token_num=-1 map_type="mask"',
    "moe_permute_with_probs": "inp! probs! routing_map! num_out_tokens!",
    "moe_permute_and_pad_with_probs": "inp! probs! routing_map! tokens_per_expert! align_size!",
    "moe_unpermute": 'inp! row_id_map! merging_probs restore_shape map_type="mask" probs pad_offsets',
    "moe_sort_chunks_by_index_with_probs": "inp! probs! split_sizes! sorted_index!",
    "router.fused_topk_with_score_function": """
        logits! topk! use_pre_softmax! num_groups! group_topk! scaling_factor! score_function! expert_bias!
        routing_map_format=0 topk_indices qb_histogram qb_bin_bounds qb_histogram_mode
    """,
    "router.fused_moe_aux_loss": "probs! tokens_per_expert! total_num_tokens! num_experts! topk! coeff!",
    "LayerNormMLP": """
        hidden_size! ffn_hidden_size! eps=1e-5 sequence_parallel=F return_bias=F get_rng_state_tracker tp_group
        tp_size=1 init_method bias=T normalization="LayerNorm" activation="gelu" activation_params
        output_layer_init_method fuse_wgrad_accumulation=F params_dtype return_layernorm_output=F
        return_layernorm_output_gathered=F seq_length micro_batch_size set_parallel_mode=F zero_centered_gamma=F
        device ub_overlap_ag=F name ub_overlap_rs=F ub_overlap_rs_dgrad=F ub_bulk_dgrad=F ub_bulk_wgrad=F
        delay_wgrad_compute=F symmetric_ar_type checkpoint=F
    """,
    "LayerNormMLP.forward": "inp! is_first_microbatch",
    "DotProductAttention": """
        num_attention_heads! kv_channels! num_gqa_groups attention_dropout=0.0 qkv_format="sbhd"
        attn_mask_type="causal" window_size bottom_right_diagonal softcap=0.0 sequence_parallel=F tp_size=1
        get_rng_state_tracker tp_group layer_number attention_type="self" cp_group cp_global_ranks cp_stream
        cp_comm_type="p2p" softmax_scale softmax_type="vanilla" return_max_logit=F name
    """,
    "DotProductAttention.forward": """
        query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded
        cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv attn_mask_type window_size bottom_right_diagonal softcap
        checkpoint_core_attention=F core_attention_bias_type="no_bias" core_attention_bias alibi_slopes
        fast_zero_fill=T inference_params pad_between_seqs fp8_output=F bf16_backward=F num_splits=1 score_mod
        score_mod_bprop score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer qkv_interleave_dim=-3
        thd_attention_policies thd_attention_policy_dispatch="auto"
    """,
    "MultiheadAttention": """
        hidden_size! num_attention_heads! kv_channels attention_dropout=0.1 layernorm_epsilon=1e-5 init_method
        output_layer_init_method layer_number attn_mask_type="causal" window_size bottom_right_diagonal softcap=0.0
        tp_group tp_size=1 num_gqa_groups fuse_wgrad_accumulation=F get_rng_state_tracker sequence_parallel=F
        params_dtype return_bias=F return_layernorm_output=F input_layernorm=F attention_type="self"
        set_parallel_mode=F fuse_qkv_params=F zero_centered_gamma=F qkv_weight_interleaved=T rotary_pos_interleaved=F
        ub_overlap_ag=F ub_overlap_rs=F ub_overlap_rs_dgrad=F ub_bulk_dgrad=F ub_bulk_wgrad=F bias=T
        normalization="LayerNorm" device qkv_format="sbhd" name qk_norm_type qk_norm_eps=1e-6 qk_norm_before_rope=F
        seq_length micro_batch_size softmax_type="vanilla"
    """,
    "MultiheadAttention.forward": """
        hidden_states! attention_mask encoder_output attn_mask_type window_size bottom_right_diagonal
        is_first_microbatch checkpoint_core_attention=F inference_params rotary_pos_emb
        core_attention_bias_type="no_bias" core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv
        cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv fast_zero_fill=T pad_between_seqs
        thd_attention_policies thd_attention_policy_dispatch="auto" softcap
    """,
    "TransformerLayer": """
        hidden_size! ffn_hidden_size! num_attention_heads! num_gqa_groups layernorm_epsilon=1e-5 hidden_dropout=0.1
        attention_dropout=0.1 init_method output_layer_init_method layer_number kv_channels
        self_attn_mask_type="causal" window_size bottom_right_diagonal softcap=0.0 enc_dec_attn_mask_type="no_mask"
        enc_dec_bottom_right_diagonal enc_dec_window_size tp_group tp_size=1 params_dtype get_rng_state_tracker
        fuse_wgrad_accumulation=F seq_length micro_batch_size sequence_parallel=F
        apply_residual_connection_post_layernorm=F output_layernorm=F parallel_attention_mlp=F layer_type="encoder"
        drop_path_rate=0.0 set_parallel_mode=F fuse_qkv_params=F rotary_pos_interleaved=F zero_centered_gamma=F
        qkv_weight_interleaved=T ub_tp_comm_overlap=F ub_overlap_ag=T ub_overlap_rs=T ub_overlap_rs_dgrad=F
        ub_bulk_dgrad=T ub_bulk_wgrad=T bias=T activation="gelu" activation_params normalization="LayerNorm" device
        attn_input_format="sbhd" name qk_norm_type qk_norm_eps=1e-6 qk_norm_before_rope=F softmax_type="vanilla"
    """,
    "TransformerLayer.forward": """
        hidden_states! attention_mask self_attn_mask_type window_size bottom_right_diagonal encoder_output
        enc_dec_attn_mask enc_dec_attn_mask_type enc_dec_window_size enc_dec_bottom_right_diagonal is_first_microbatch
        checkpoint_core_attention=F inference_params rotary_pos_emb core_attention_bias_type="no_bias"
        core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded
        max_seqlen_q max_seqlen_kv fast_zero_fill=T pad_between_seqs thd_attention_policies
        thd_attention_policy_dispatch="auto" softcap
    """,
    "RotaryPositionEmbedding": """
        dim! rotary_percent=1.0 seq_len_interpolation_factor pretrained_max_position_embeddings rotary_base=10000.0
        interleaved=F
    """,
    "RotaryPositionEmbedding.forward": "max_seq_len! offset=0",
    "_nn.rotary.apply_rotary_pos_emb": """
        t! freqs! tensor_format="sbhd" start_positions interleaved=F fused=F cu_seqlens cp_size=1 cp_rank=0
    """,
    "_nn.rotary.apply_fused_qkv_rotary_pos_emb": """
        qkv! q_freqs! k_freqs! qkv_split_arg_list! tensor_format="sbhd" start_positions interleaved=F cu_seqlens
        cp_size=1 cp_rank=0
    """,
    "_nn.inference.InferenceParams": """
        max_batch_size! max_sequence_length! num_heads_kv head_dim_k dtype head_dim_v is_paged=F total_num_pages
        page_size max_ctx_len qkv_format="bshd" custom_cache_manager
    """,
    "LayerNorm": "normalized_shape eps=1e-5 sequence_parallel params_dtype zero_centered_gamma=F hidden_size",
    "LayerNorm.forward": "input!",
    "RMSNorm": "normalized_shape eps=1e-5 sequence_parallel params_dtype zero_centered_gamma=F hidden_size",
    "RMSNorm.forward": "input!",
    "autocast": "enabled=T calibrating=F recipe amax_reduction_group _graph=F",
    "fp8_autocast": "enabled=T calibrating=F fp8_recipe fp8_group _graph=F",
    "is_fp8_available": "return_reason=F",
    "is_fp8_block_scaling_available": "return_reason=F",
    "is_mxfp8_available": "return_reason=F",
    "is_nvfp4_available": "return_reason=F",
    "is_bf16_available": "return_reason=F",
    "recipe.DelayedScaling": """
        margin=0 fp8_format=HYBRID amax_history_len=1024 amax_compute_algo="max" scaling_factor_compute_algo
        reduce_amax=T fp8_dpa=F fp8_mha=F backward_override
    """,
    "recipe.Float8CurrentScaling": """
        use_power_2_scales=F fp8_format=HYBRID fp8_gemm_fprop fp8_gemm_dgrad fp8_gemm_wgrad fp8_dpa=F fp8_mha=F
        backward_override
    """,
    "recipe.Float8BlockScaling": """
        use_f32_scales=F fp8_format=E4M3 x_block_scaling_dim=1 w_block_scaling_dim=2 grad_block_scaling_dim=1
        fp8_gemm_fprop fp8_gemm_dgrad fp8_gemm_wgrad fp8_dpa=F fp8_mha=F backward_override
    """,
    "recipe.MMParams": "use_split_accumulator=T",
}
NAMED_VALUES = {"T": True, "F": False, "HYBRID": Format.HYBRID, "E4M3": Format.E4M3, "": None}


def parsed(argument):
    if argument.endswith("!"):
        return argument[:-1], inspect.Parameter.empty
    name, _, value = argument.partition("=")
    return name, NAMED_VALUES[value] if value in NAMED_VALUES else ast.literal_eval(value)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(ottava)).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    assert positional == [parsed(argument) for argument in SIGNATURES[name].split()]
