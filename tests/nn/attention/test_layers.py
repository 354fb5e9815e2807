"""`MultiheadAttention`, `TransformerLayer` and the rotary functions against the explicit reference."""

import pytest
import torch

import ottava
from harness import exact_attention as explicit
from harness.attention_cases import moved, placed, results, split
from harness.compare import distance
from harness.exact_attention import padding, totals
from harness.modules import angles, arguments, assert_equal, build, region
from ottava._nn.rotary import apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb

RANDOM = torch.Generator().manual_seed(0)
ROPE = {"rotary_pos_emb": 3 * torch.randn(9, 1, 1, 12, generator=RANDOM)}
ENCODED = {"encoder_output": torch.randn(8, 2, 64, generator=RANDOM)}
CROSS, DECODER = ENCODED | {"attention_type": "cross"}, ENCODED | {"layer_type": "decoder"}
FUSED = {"fuse_qkv_params": True, "num_gqa_groups": 2}
PADS = padding(".xxxxx", "xxx..."), padding("xxxxx...", "xxxxxxxx")
PACKED = {"cu_seqlens_q": totals(5, 1, 3), "cu_seqlens_q_padded": totals(5, 2, 4)}
POST_NORM = {"apply_residual_connection_post_layernorm": True}

ATTENTION = {
    "cross": CROSS | {"attn_mask_type": "padding", "attention_mask": PADS},
    "cross with a norm": CROSS | ROPE | {"input_layernorm": True, "qk_norm_type": "RMSNorm"},
    "cross, interleaved": CROSS | FUSED | {"attn_mask_type": "no_mask"},
    "cross, fused": CROSS | FUSED | {"qkv_weight_interleaved": False, "input_layernorm": True},
    "packed": PACKED | ROPE | FUSED | {"qkv_format": "thd", "attn_mask_type": "padding_causal"},
    "learnable": {"softmax_type": "learnable", "softcap": 2.0, "window_size": (2, 0), "qkv_format": "bshd"},
} | {
    f"{kind} {'before' if before else 'after'}": ROPE
    | FUSED
    | {"qk_norm_type": kind, "qk_norm_before_rope": before, "qk_norm_eps": 0.1, "rotary_pos_interleaved": before}
    for kind in ("RMSNorm", "LayerNorm", "L2Normalization")
    for before in (False, True)
}
LAYERS = {
    "bert": {"output_layernorm": True, "self_attn_mask_type": "padding", "attention_mask": PADS[0]},
    "residual after the norm": POST_NORM,
    "both norms moved": POST_NORM | {"output_layernorm": True, "normalization": "RMSNorm"},
    "parallel": {"parallel_attention_mlp": True, "core_attention_bias_type": "alibi"},
    "decoder": DECODER | ROPE | {"softcap": 2.0, "softmax_type": "learnable", "qk_norm_type": "RMSNorm"},
    "padded decoder": DECODER | POST_NORM | {"enc_dec_attn_mask_type": "padding", "enc_dec_attn_mask": PADS},
    "windowed decoder": DECODER
    | {"window_size": (1, 0), "enc_dec_window_size": (1, 1), "enc_dec_bottom_right_diagonal": False},
    "packed decoder": PACKED
    | ROPE
    | {"layer_type": "decoder", "encoder_output": ENCODED["encoder_output"][:, 0], "cu_seqlens_kv": totals(2, 4, 2)}
    | {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding"},
    "bias": {
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": torch.randn(1, 4, 6, 6, generator=RANDOM),
    },
}
CASES = [("MultiheadAttention", name) for name in ATTENTION] + [("TransformerLayer", name) for name in LAYERS]


def prepared(kind, options, device):
    at_init, at_call = split(getattr(ottava, kind), placed(options, device, torch.float32))
    qkv_format = options.get("qkv_format", options.get("attn_input_format", "sbhd"))
    x = torch.randn({"sbhd": (6, 2, 64), "bshd": (2, 6, 64), "thd": (12, 64)}[qkv_format])
    return build(kind, device=device, **at_init), moved(x, device, torch.float32), at_call


def check(kind, name, device, hooked=False):
    options = (ATTENTION if kind == "MultiheadAttention" else LAYERS)[name]
    module, x, call = prepared(kind, options, device)
    for child in module.modules() if hooked else ():
        child.register_forward_hook(lambda *_: None)
    ours = results(module(x, **call), {"x": x} | call | dict(module.named_parameters()))

    given = arguments(kind) | placed(options, "cpu", torch.float64)
    x, parameters = moved(x, "cpu", torch.float64), dict(module.named_parameters())
    parameters = {name: moved(p, "cpu", torch.float64) for name, p in parameters.items()}
    y = (
        explicit.layer(x, parameters, given)
        if kind == "TransformerLayer"
        else explicit.multihead(x, parameters, given)[0]
    )
    exact = results(y, {"x": x} | given | parameters)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=2e-5, check_dtype=False, check_device=False)


@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_module_matches_the_reference(kind, name, hooked, device):
    check(kind, name, device, hooked)


@pytest.mark.parametrize("name", ["packed", "L2Normalization before", "cross with a norm"])
def test_attention_matches_the_reference_on_the_kernels(name, kernel_device):
    check("MultiheadAttention", name, kernel_device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_in_fp8_under_torch_autocast(name, device):
    module, x, call = prepared("TransformerLayer", LAYERS[name], device)
    expected = results(module(x, **call), {"x": x})
    with torch.autocast(device.type, torch.bfloat16), region("current", device):
        y = module(x, **call)
    assert y.dtype == torch.bfloat16
    for key, found in results(y, {"x": x}).items():
        assert 0.01 < distance(found, expected[key]) < 0.25


def test_keys_are_in_the_order_of_transformer_engine():
    options = {"qk_norm_type": "L2Normalization", "softmax_type": "learnable", "bias": False}
    state = build("MultiheadAttention", attention_type="cross", dtype=torch.bfloat16, **options).state_dict()
    expected = """
        q_norm._extra_state k_norm._extra_state query_layer.weight query_layer._extra_state key_value.key_weight
        key_value.value_weight key_value._extra_state core_attention.softmax_offset core_attention._extra_state
        proj.weight proj._extra_state
    """
    assert list(state) == expected.split()
    assert state["core_attention.softmax_offset"].dtype == torch.float32


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("silenced", ["proj", "fc2"])
def test_drop_path_drops_whole_sequences(silenced, qkv_format):
    options = {"attn_input_format": qkv_format, "self_attn_mask_type": "padding", "drop_path_rate": 0.25}
    layer, x = build("TransformerLayer", **options), torch.randn(200, 2, 64)
    for name, parameter in layer.named_parameters():
        if silenced in name:
            parameter.detach().zero_()

    def branch():
        given = x.flatten(0, 1) if qkv_format == "thd" else explicit.from_batch_first(x, qkv_format)
        y = layer(given, cu_seqlens_q=totals(*[2] * 200))
        return explicit.batch_first(y, qkv_format).reshape(x.shape) - x

    dropped, _, whole = branch(), layer.eval(), branch()
    kept = dropped.any((1, 2), keepdim=True)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.1)
    torch.testing.assert_close(dropped, whole * kept / 0.75)


@pytest.mark.parametrize(
    ("at_init", "at_call", "message"),
    [
        ({"parallel_attention_mlp": True, "output_layernorm": True}, {}, "parallel_attention_mlp"),
        ({"parallel_attention_mlp": True, "layer_type": "decoder"}, {}, "parallel_attention_mlp"),
        ({"parallel_attention_mlp": True} | POST_NORM, {}, "parallel_attention_mlp"),
        ({"fuse_wgrad_accumulation": True}, {}, "fuse_qkv_params"),
        ({"qk_norm_type": "L1"}, {}, "qk_norm_type"),
        ({"softmax_type": "hard"}, {}, "softmax_type"),
        ({"drop_path_rate": 2}, {}, "drop_path_rate"),
        ({"layer_type": "decoder"}, {}, "needs encoder_output"),
        ({}, {"cu_seqlens_kv": totals(3, 2)}, "takes its lengths from cu_seqlens_q"),
        ({}, ENCODED, "encoder_output"),
        ({}, {"enc_dec_attn_mask": PADS}, "enc_dec_attn_mask"),
        ({"layer_type": "decoder"}, {"encoder_output": torch.zeros(8, 3, 64)}, "encoder_output is"),
        ({"attn_input_format": "thd"}, {}, "hidden_states must have 2 dimensions"),
    ],
)
def test_a_bad_combination_raises(at_init, at_call, message):
    with pytest.raises(ValueError, match=message):
        build("TransformerLayer", **at_init)(torch.zeros(6, 2, 64), **at_call)


@pytest.mark.parametrize("past", [None, [4, 0, 2]])
@pytest.mark.parametrize(("qkv_format", "interleaved"), [("sbhd", False), ("bshd", True), ("thd", False)])
def test_apply_rotary_pos_emb(qkv_format, interleaved, past, either_device):
    packed, table = qkv_format == "thd", angles(9, 6)
    x = explicit.from_batch_first(torch.randn(*((1, 9) if packed else (3, 5)), 2, 10), qkv_format)
    options = {"qkv_format": qkv_format, "rotary_pos_interleaved": interleaved, "cu_seqlens_q": totals(2, 1, 5)}
    exact, x = moved(x, "cpu", torch.float64), moved(x, either_device, torch.float32)
    expected = results(explicit.rotated(exact, table, options, past=past), {"x": exact})
    table, starts, lengths = moved((table, past and torch.tensor(past), options["cu_seqlens_q"]), either_device)
    y = apply_rotary_pos_emb(x, table, qkv_format, starts, interleaved, cu_seqlens=lengths if packed else None)
    for name, found in results(y, {"x": x}).items():
        real = slice(8 if packed else None)
        assert distance(found.cpu()[real], expected[name][real]) < 2e-6


def test_fused_qkv_rotation_splits_and_rotates():
    qkv, query_angles, key_angles = torch.randn(5, 2, 3, 32), angles(5, 8), angles(5, 8)
    query, key, value = apply_fused_qkv_rotary_pos_emb(qkv, query_angles, key_angles, [16, 8, 8])
    torch.testing.assert_close(query, explicit.rotated(qkv[..., :16].reshape(5, 2, 6, 8), query_angles, {}))
    torch.testing.assert_close(key, explicit.rotated(qkv[..., 16:24], key_angles, {}))
    assert_equal(value, qkv[..., 24:])


def test_a_position_beyond_the_angles_raises():
    with pytest.raises(ValueError, match="freqs has angles for 6 positions"):
        apply_rotary_pos_emb(torch.zeros(5, 2, 1, 8), angles(6, 8), start_positions=torch.tensor([0, 2]))


def test_a_cast_leaves_the_rotary_angles_exact(device):
    rope = ottava.RotaryPositionEmbedding(64).to(device)
    expected = rope(8192)
    assert torch.equal(rope.to("cpu", torch.float16).to(device, torch.bfloat16)(8192), expected)


def test_angles_that_are_no_tensors_are_refused():
    layer = ottava.MultiheadAttention(32, 2, device="cpu")
    with pytest.raises(TypeError, match="rotary_pos_emb must be"):
        layer(torch.randn(4, 2, 32), rotary_pos_emb=(None, None))
