"""A small layer runs as one block, and gives what its blocks give one by one."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ottava
from harness.modules import assert_equal
from ottava._blocks import layer as layer_block
from ottava._nn import fused_layer
from ottava.recipe import DelayedScaling

WIDTH = 64
DTYPE, TOLERANCE = (torch.float16, 0.02) if torch.cuda.is_available() else (torch.float32, 1e-4)
LLAMA = {"num_gqa_groups": 1, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}


def new_layer(device, **options):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": DTYPE} | options
    layer = ottava.TransformerLayer(WIDTH, 96, 2, device=device, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, 0, 0.1) if parameter.ndim == 2 else nn.init.normal_(parameter, 0.5, 0.2)
    return layer


@contextlib.contextmanager
def block_by_block():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fused_layer, "prepare", lambda *_: None)
        yield


def outcome(layer, x, **call):
    """Whether the last node ran the whole layer, and the result and the gradients."""
    torch.manual_seed(1)
    y = layer(x, **call)
    learned = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return getattr(y.grad_fn, "block", None) is layer_block._BLOCK, [
        y,
        *torch.autograd.grad(y, learned, torch.randn_like(y)),
    ]


def assert_same(layer, x, is_whole=True, **call):
    node, found = outcome(layer, x, **call)
    assert node == is_whole
    with block_by_block():
        expected = outcome(layer, x, **call)[1]
    # cuDNN's backward sums with atomics, so it differs even from itself.
    assert_near(found, expected) if len(x) > 256 or x.shape[1] > 256 else assert_equal(found, expected)


def assert_near(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a - b).float().norm() <= TOLERANCE * (b.float().norm() + 1)  # A key's bias has only noise.


def noise(device, *shape):
    return torch.randn(*shape, WIDTH, device=device, dtype=DTYPE, requires_grad=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hidden_dropout": 0.2, "zero_centered_gamma": True, "kv_channels": 16},
        LLAMA | {"fuse_qkv_params": True, "attn_input_format": "bshd", "rotary_pos_interleaved": True},
        {"self_attn_mask_type": "no_mask", "fuse_qkv_params": True, "qkv_weight_interleaved": False},
        {"window_size": (2, 0), "softcap": 4.0, "attention_dropout": 0.2},
    ],
)
def test_options(device, options):
    assert_same(
        new_layer(device, **options), noise(device, 9, 9), rotary_pos_emb=torch.rand(12, 1, 1, 16, device=device)
    )


def test_padded_and_packed_sequences(device):
    mask = (torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device))[:, None, None]
    call = {"self_attn_mask_type": "padding_causal", "rotary_pos_emb": torch.rand(12, 1, 1, 32, device=device)}
    totals = torch.tensor([0, 3, 13], dtype=torch.int32, device=device)
    padded, packed = new_layer(device), new_layer(device, attn_input_format="thd")
    for _ in range(6 if device.type == "cuda" else 1):
        assert_same(padded, noise(device, 9, 2), attention_mask=mask, core_attention_bias_type="alibi", **call)
        assert_same(packed, noise(device, 13), cu_seqlens_q=totals, **call)


@pytest.mark.parametrize("learned", ["layernorm_mlp.fc2_bias", "self_attention.proj.weight", "key_weight", "none"])
def test_only_some_gradients(device, learned):
    layer = new_layer(device)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name.endswith(learned))
    assert_same(layer, noise(device, 5, 2).detach().requires_grad_(learned == "none"))


def _transpose(layer):
    layer.self_attention.proj.weight.data = layer.self_attention.proj.weight.data.t()


@pytest.mark.parametrize(
    ("change", "stays_whole"),
    [
        (lambda layer: setattr(layer.layernorm_mlp, "eps", 10.0), True),
        (lambda layer: setattr(layer.self_attention.layernorm_qkv, "zero_centered_gamma", True), True),
        (lambda layer: setattr(layer.self_attention.core_attention, "softmax_scale", 2.0), True),
        (lambda layer: setattr(layer.self_attention, "window_size", (1, 0)), True),
        (lambda layer: setattr(layer, "hidden_dropout", 0.5), True),
        (lambda layer: setattr(layer.layernorm_mlp, "fc2_bias", nn.Parameter(layer.layernorm_mlp.fc2_bias + 9)), True),
        (lambda layer: layer.layernorm_mlp.fc1_weight.requires_grad_(False), True),
        (lambda layer: setattr(layer.self_attention.core_attention, "attention_dropout", 0.5), True),
        (_transpose, True),
        (lambda layer: setattr(layer.self_attention.proj, "observer", nn.Identity()), True),
        (lambda layer: layer.self_attention.proj.register_forward_pre_hook(lambda _, args: 2 * args[0]), False),
        (lambda layer: setattr(layer.layernorm_mlp, "forward", lambda x, **_: x.sin()), False),
    ],
)
def test_a_change_between_calls_is_seen(device, change, stays_whole):
    layer, x = new_layer(device, window_size=(3, 0)), noise(device, 5, 2)
    assert_same(layer, x)
    assert_same(layer, x, window_size=(2, 0))
    change(layer)
    if "forward" in vars(layer.layernorm_mlp):
        layer.layernorm_mlp.requires_grad_(False)
    assert_same(layer, x, stays_whole)
    assert_same(copy.deepcopy(layer), x, stays_whole)


def test_parameters_that_are_tied_and_then_untied(device):
    layer, x = new_layer(device), noise(device, 5, 2)
    mlp, own = layer.layernorm_mlp, layer.layernorm_mlp.layer_norm_weight
    mlp.layer_norm_weight = layer.self_attention.layernorm_qkv.layer_norm_weight
    assert_same(layer, x)
    mlp.layer_norm_weight = own
    assert_same(layer, x)


def test_setting_the_same_mode_again_costs_nothing(device, monkeypatch):
    monkeypatch.setattr(fused_layer, "_cache", {})
    layer, x = new_layer(device), noise(device, 5, 2)
    for _ in range(3):
        layer.train()(x)
    assert len(fused_layer._cache) == 1


def test_the_choice_of_backend_follows_pytorchs_settings(device):
    layer, x = new_layer(device), noise(device, 5, 2)
    assert_same(layer, x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(layer, x, is_whole=False)
    assert_same(layer, x)


def test_compiled_it_refuses_an_unknown_argument(device):
    layer = new_layer(device)
    with pytest.raises(TypeError, match="attn_mask_type"):
        torch.compile(lambda x: layer(x, attn_mask_type="no_mask"), backend="aot_eager")(noise(device, 5, 2))


def test_a_parameter_that_stops_fitting_is_refused(device):
    layer, x = new_layer(device), noise(device, 5, 2)
    layer(x)
    bias = layer.layernorm_mlp.fc1_bias
    bias.data = bias.data[:-1]
    with pytest.raises(ValueError, match="fc1_bias must have shape"):
        layer(x)


def test_scales_are_those_of_separate_blocks(device):
    layers, x = [new_layer(device)], noise(device, 16, 2)
    layers.append(copy.deepcopy(layers[0]))
    for layer, context in zip(layers, (contextlib.nullcontext, block_by_block), strict=True):
        for step in range(1, 8):
            with context(), ottava.autocast(recipe=DelayedScaling(amax_history_len=4), emulate=device.type == "cpu"):
                y = layer(x * step)
            y.backward(x.detach() / step)
    found, expected = ([layer.state_dict(), [p.grad for p in layer.parameters()]] for layer in layers)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::ottava.FallbackWarning")
@pytest.mark.parametrize("options", [{}, LLAMA | {"attn_input_format": "bshd"}, {"attention_dropout": 0.2}])
def test_long_sequences_from_recordings(device, monkeypatch, options):
    monkeypatch.setattr("ottava._ops.attention._LITTLE_WORK", 0)  # So attention is cuDNN's.
    monkeypatch.setattr("ottava._ops.attention._cudnn_shapes", set())
    layer = new_layer(device, kv_channels=64, **options)
    x = noise(device, *((3, 384) if "attn_input_format" in options else (384, 3)))
    first = outcome(layer, x)[1]
    for _ in range(5):
        torch.testing.assert_close(outcome(layer, x)[1], first, rtol=0.02, atol=0.05)
    assert_same(layer, x)
    cudnn = outcome(layer.eval(), x)[1]
    monkeypatch.undo()
    assert_near(outcome(copy.deepcopy(layer), x)[1], cudnn)
