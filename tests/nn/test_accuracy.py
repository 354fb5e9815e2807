"""Outputs and gradients against the reference, on the CPU."""

import pytest
import torch

import ottava
from harness import exact_modules as reference
from harness.exact_modules import ACTIVATIONS, E4M3, E5M2, Rounding
from harness.modules import (
    BF16,
    FP16,
    FP32,
    GEMM_MODULES,
    LLAMA,
    MODES,
    MODULES,
    RECIPES,
    angles,
    assert_equal,
    build,
    check,
    reference_step,
    region,
    step,
)
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", GEMM_MODULES)
def test_module(kind, mode):
    check(kind, mode, shape=(70, 2, 192), inner=160)  # Each side has a whole scaling block and part of another.


@pytest.mark.parametrize("mode", MODES)
def test_llama_layer(mode):
    check("TransformerLayer", mode, shape=(2, 24, 64), call={"rotary_pos_emb": angles(24, 16)}, **LLAMA)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation, mode):
    check("LayerNormMLP", mode, activation=activation)


@pytest.mark.parametrize("parameters", [{"limit": 0.8}, {"limit": 1, "alpha": 0.5, "glu_linear_offset": -0.3}])
def test_activation_parameters(parameters):
    check("LayerNormMLP", activation="clamped_swiglu", activation_params=parameters)


@pytest.mark.parametrize("mode", ["plain", "delayed"])
@pytest.mark.parametrize(
    ("dtype", "mixed"), [(BF16, None), (FP16, None), (FP32, BF16), (FP32, FP16), (BF16, FP16), (FP16, BF16)], ids=str
)
@pytest.mark.parametrize("kind", MODULES)
def test_dtypes(kind, dtype, mixed, mode):
    check(kind, mode, dtype=dtype, mixed=mixed)


@pytest.mark.parametrize(("dtype", "mixed"), [(FP32, BF16), (FP16, BF16)], ids=str)
@pytest.mark.parametrize("mode", ["plain", "block-lean"])
def test_rotary_under_torch_autocast(dtype, mixed, mode):
    call = {"rotary_pos_emb": angles(24, 16)}
    check("TransformerLayer", mode, shape=(2, 24, 64), dtype=dtype, mixed=mixed, call=call, **LLAMA)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("options", [{}, {"eps": 0.5}, {"zero_centered_gamma": True}, {"normalized_shape": (2, 64)}])
def test_norm(kind, options):
    check(kind, **options)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_norm_computes_in_the_dtype_of_its_weight(kind):
    norm, x = build(kind, dtype=BF16), torch.randn(5, 64)
    assert_equal(norm(x), norm(x.to(BF16)))


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Linear", {"bias": False}),
        ("Linear", {"parameters_split": ("a", "b", "c")}),
        ("LayerNormLinear", {"parameters_split": {"b": 16, "a": 80}, "bias": False}),
        ("LayerNormLinear", {"normalization": "RMSNorm", "eps": 0.5, "zero_centered_gamma": True}),
        ("LayerNormMLP", {"normalization": "RMSNorm", "eps": 0.5, "zero_centered_gamma": True, "bias": False}),
        ("MultiheadAttention", {"input_layernorm": True, "layernorm_epsilon": 0.5, "zero_centered_gamma": True}),
        ("MultiheadAttention", {"kv_channels": 24, "attn_mask_type": "no_mask", "qkv_format": "bshd"}),
        ("TransformerLayer", {"layernorm_epsilon": 0.5, "zero_centered_gamma": True, "kv_channels": 8}),
        ("TransformerLayer", {"self_attn_mask_type": "no_mask", "fuse_qkv_params": True}),
        ("TransformerLayer", {"fuse_qkv_params": True, "qkv_weight_interleaved": False}),
        ("TransformerLayer", {"activation": "clamped_swiglu", "activation_params": {"limit": 1.0}}),
    ],
    ids=str,
)
def test_options(kind, options, mode):
    check(kind, mode, **options)


@pytest.mark.parametrize("rotary", [None, "halves", "interleaved"])
@pytest.mark.parametrize("packing", ["split", "fused", "interleaved"])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_attention_layouts(layout, groups, packing, rotary):
    check(
        "TransformerLayer",
        shape=(7, 5, 64),
        call={"rotary_pos_emb": rotary and angles(9, 12)},
        attn_input_format=layout,
        num_gqa_groups=groups,
        fuse_qkv_params=packing != "split",
        qkv_weight_interleaved=packing != "fused",
        rotary_pos_interleaved=rotary == "interleaved",
    )


def test_queries_and_keys_can_have_their_own_angles():
    check("MultiheadAttention", call={"rotary_pos_emb": (angles(24, 16), angles(30, 16))})


def test_learned_angles_get_their_gradient():
    module, x, ours = build("MultiheadAttention"), torch.randn(6, 2, 64), angles(6, 16).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    step(module, x, rotary_pos_emb=ours)
    reference_step(module, x, {"num_attention_heads": 4, "rotary_pos_emb": theirs}, torch.float64)
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_the_mask_type_of_a_call_wins():
    check("MultiheadAttention", call={"attn_mask_type": "no_mask"})
    check("TransformerLayer", call={"self_attn_mask_type": "no_mask"})


@pytest.mark.parametrize(
    ("recipe", "rounding"),
    [
        (DelayedScaling(fp8_format=Format.E4M3), Rounding(E4M3)),
        (Float8CurrentScaling(fp8_format=Format.E4M3), Rounding(E4M3)),
        (Float8CurrentScaling(use_power_2_scales=True), Rounding(power_of_two=True)),
        (Float8BlockScaling(use_f32_scales=True), Rounding(E4M3, (1, 128), (128, 128))),
        (Float8BlockScaling(fp8_format=Format.HYBRID), Rounding(E5M2, (1, 128), (128, 128), True)),
        (Float8BlockScaling(True, w_block_scaling_dim=1), Rounding(E4M3, (1, 128), (1, 128))),
    ],
)
def test_recipe_options(recipe, rounding):
    module, x = build("Linear", 192, 160), torch.randn(140, 192)
    expected = reference_step(module, x, {}, FP32, rounding)
    torch.testing.assert_close(step(module, x, "current", recipe=recipe), expected)


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention"])
def test_a_returned_bias_is_not_added(kind, bias, mode):
    whole, apart, x = build(kind, bias=bias), build(kind, bias=bias, return_bias=True), torch.randn(5, 2, 64)
    apart.load_state_dict(whole.state_dict())
    with region(mode):
        expected, (y, returned) = whole(x), apart(x)
    assert returned.shape == (y.shape[-1] if bias else 0,)
    assert returned.requires_grad == bias
    torch.testing.assert_close(y + returned if bias else y, expected)


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP", "MultiheadAttention"])
def test_the_returned_norm_output_is_differentiable(kind, mode):
    options = {"input_layernorm": True} if kind == "MultiheadAttention" else {}
    module, x = build(kind, return_bias=True, return_layernorm_output=True, **options), torch.randn(5, 2, 64)
    theirs = reference.Reference(
        dict(module.named_parameters()), options | {"num_attention_heads": 4}, RECIPES[mode][1]
    )
    with region(mode):
        y, bias, normalized = module(x.requires_grad_())
    expected = getattr(theirs, kind)(x), theirs.LayerNorm(x, "layernorm_qkv." * bool(options) + "layer_norm_")
    torch.testing.assert_close((y + bias, normalized), expected)
    leaves, grads = [x, *module.parameters()], [torch.randn_like(t) for t in expected]
    actual = torch.autograd.grad((y + bias, normalized), leaves, grads)
    torch.testing.assert_close(actual, torch.autograd.grad(expected, leaves, grads), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mask", ["causal", "no_mask"])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize(
    ("groups", "dims", "keys", "scale"), [(4, (16, 16), 7, None), (2, (16, 8), 7, 0.7), (1, (5, 5), 11, None)]
)
def test_dot_product_attention(groups, dims, keys, scale, layout, mask):
    shapes = (7, 3, 4, dims[0]), (keys, 3, groups, dims[0]), (keys, 3, groups, dims[1])
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = reference.attend(*inputs, mask == "causal", scale)
    grad, swap = torch.randn_like(expected), (0, int(layout == "bshd"))
    choices = {"qkv_format": layout, "attn_mask_type": mask}
    for at_init, at_call in ((choices, {}), ({}, choices)):
        module = ottava.DotProductAttention(4, dims, groups, softmax_scale=scale, **at_init)
        y = module(*(t.transpose(*swap) for t in inputs), **at_call).transpose(*swap)
        torch.testing.assert_close(y, expected)
        wanted = torch.autograd.grad(expected, inputs, grad, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(y, inputs, grad), wanted)


def test_dot_product_attention_follows_torch_autocast():
    module, x = ottava.DotProductAttention(2, 8), torch.randn(5, 3, 2, 8)
    with torch.autocast("cpu", BF16):
        y = module(x, x, x)
    assert_equal(y, module(*[x.to(BF16)] * 3))


@pytest.mark.parametrize(
    ("options", "channels", "stretch"),
    [
        ({}, 16, 1),
        ({"rotary_percent": 0.5, "rotary_base": 500.0, "interleaved": True}, 8, 1),
        ({"seq_len_interpolation_factor": 2}, 16, 1),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 10}, 16, 2),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}, 16, 3),
    ],
)
def test_rotary_angles(options, channels, stretch):
    base = options.get("rotary_base", 10000.0)
    pairs = [c // 2 if options.get("interleaved") else c % (channels // 2) for c in range(channels)]
    expected = torch.tensor([[(p + 5) / stretch * base ** (-2 * i / channels) for i in pairs] for p in range(12)])
    with torch.autocast("cpu", BF16):
        actual = ottava.RotaryPositionEmbedding(16, **options).cpu()(12, offset=5)
    torch.testing.assert_close(actual, expected[:, None, None])
