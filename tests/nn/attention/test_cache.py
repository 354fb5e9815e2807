"""Decoding with `InferenceParams` gives what one pass over each whole sequence gives."""

import re

import pytest
import torch

import ottava
from harness import DOCS
from harness import exact_attention as explicit
from harness.decoding import STEPS, check_decoding
from harness.modules import angles, assert_equal, build
from ottava._nn.inference import InferenceParams

# Ragged prompts; a decode step; one leaves and one joins; they change places, and one waits; two tokens at once.

OPTIONS = {
    "llama": {"fuse_qkv_params": True, "attn_input_format": "bshd"},
    "sequence first": {"window_size": (2, 0), "rotary_pos_interleaved": True, "softmax_type": "learnable"},
    "packed": {"attn_input_format": "thd", "softcap": 2.0},
    "norm before": {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
    "norm after": {"qk_norm_type": "LayerNorm", "attn_input_format": "thd"},
}


@torch.no_grad()
@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_stack_of_layers(name, hooked, device):
    options, table = (
        OPTIONS[name] | {"num_gqa_groups": 2, "self_attn_mask_type": "padding_causal"},
        angles(8, 8, device),
    )
    layers = [build("TransformerLayer", device=device, layer_number=number, **options) for number in (1, 2)]
    for layer in layers if hooked else ():
        layer.self_attention.core_attention.register_forward_hook(lambda *_: None)

    def model(x, **given):
        for layer in layers:
            x = layer(x, rotary_pos_emb=table, core_attention_bias_type="alibi", **given)
        return x

    check_decoding(model, options.get("attn_input_format", "sbhd"), device)


@torch.inference_mode()
@pytest.mark.parametrize(("qkv_format", "fused"), [("bshd", True), ("sbhd", False), ("thd", True)])
def test_multihead_attention_on_the_kernels(qkv_format, fused, kernel_device):
    options = {"num_gqa_groups": 2, "attn_mask_type": "padding_causal", "fuse_qkv_params": fused}
    module = build("MultiheadAttention", device=kernel_device, qkv_format=qkv_format, **options)
    tables = angles(8, 8, kernel_device), angles(8, 8, kernel_device)
    check_decoding(lambda x, **given: module(x, rotary_pos_emb=tables, **given), qkv_format, kernel_device, STEPS[:4])


def test_dot_product_attention(either_device):
    module = ottava.DotProductAttention(4, 16, 2, attn_mask_type="padding_causal")

    def model(x, **given):
        heads = x.unflatten(2, (4, 16))
        return module(heads, heads[:, :, :2], heads[:, :, 2:], **given)

    check_decoding(model, "sbhd", either_device)


def test_step_fills_the_cache_and_lengths_change_in_place(either_device):
    cache, (keys, values) = InferenceParams(3, 6, 2, 4, torch.float32), torch.randn(2, 2, 4, 2, 4, device=either_device)
    cache.pre_step({7: 3, 9: 2})
    cache.step(1, keys[:, :3], values[:, :3], "bshd")
    past = cache.get_seqlens_pre_step()
    cache.pre_step({9: 1})
    found = cache.step(1, keys[1:, 3:], values[1:, 3:], "bshd")
    assert past.tolist() == [2, 0, 0]
    assert [found[2].tolist(), found[3].tolist(), *found[4:]] == [[0, 1, 1, 1], [0, 3, 3, 3], 6, "bshd"]
    assert_equal(found[0][0, :3], keys[1, [0, 1, 3]])
    assert_equal(cache.cache_manager.cache[1][1][0, :3], values[1, [0, 1, 3]])
    cache.reset()
    cache.pre_step({9: 1})
    assert past.tolist() == [0, 0, 0]


@torch.no_grad()
def test_a_step_of_empty_sequences_needs_no_angles(either_device):
    module = ottava.MultiheadAttention(32, 2, attn_mask_type="padding_causal", bias=False, device=either_device).eval()
    cache, x = InferenceParams(1, 8, 2, 16, torch.float32), torch.randn(1, 1, 32, device=either_device)
    cache.pre_step({0: 0})
    assert not module(x, inference_params=cache, rotary_pos_emb=x.new_zeros(0, 1, 1, 16)).any()


def test_a_step_that_does_not_fit_raises_and_changes_nothing():
    cache = InferenceParams(2, 4, 4, 16, torch.float32)
    cache.pre_step({0: 3})
    for step, message in [({0: 2}, "The KV cache is full"), ({0: 1, 1: 1, 2: 1}, "max_batch_size"), ({0: -1}, "-1")]:
        with pytest.raises(ValueError, match=message):
            cache.pre_step(step)
    with pytest.raises(TypeError, match="step_dict must map"):
        cache.pre_step([1])
    cache.pre_step({0: 1})
    assert cache.sequences == {0: 4}


@pytest.mark.parametrize(
    ("shape", "step", "call", "error", "message"),
    [
        ((4, 16), {}, {}, RuntimeError, "pre_step"),
        ((2, 16), {0: 3}, {}, ValueError, "num_heads_kv"),
        ((4, 16), {0: 4}, {}, ValueError, "expects new tokens"),
        ((4, 16), {0: 3, 1: 3}, {}, ValueError, "expects new tokens"),
        ((4, 16), {0: 3}, {"self_attn_mask_type": "causal"}, ValueError, "needs a padding mask type"),
        ((4, 16), {0: 3}, {"attention_mask": explicit.padding("xx.")}, ValueError, "attention_mask cannot be applied"),
        ((4, 16), {0: 3}, {"rotary_pos_emb": angles(2, 16)}, ValueError, "rotary_pos_emb must be"),
    ],
)
def test_an_input_that_does_not_fit_raises(shape, step, call, error, message):
    cache = InferenceParams(2, 4, *shape, torch.float32)
    cache.pre_step(step)
    layer = build("TransformerLayer", self_attn_mask_type="padding_causal")
    with pytest.raises(error, match=message):
        layer(torch.zeros(3, 1, 64), inference_params=cache, **call)


def test_a_shared_layer_number_a_wrong_dtype_and_backward_raise():
    first, second = (build("TransformerLayer", self_attn_mask_type="padding_causal") for _ in range(2))
    cache = InferenceParams(1, 4, 4, 16, torch.float32)
    cache.pre_step({0: 3})
    y = first(torch.zeros(3, 1, 64), inference_params=cache)
    with pytest.raises(ValueError, match="Two layers have layer_number 1"):
        second(y, inference_params=cache)
    with pytest.raises(NotImplementedError, match="has no backward"):
        y.sum().backward()
    with pytest.raises(TypeError, match="inference_params holds"), torch.autocast("cpu"):
        first(y, inference_params=cache)


def test_the_examples_in_the_manual_run():
    manual = (DOCS / "attention.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names := {})
    assert names["cache"].sequences == {"a": 8, "b": 5}
    assert names["y"].isfinite().all()


def test_a_paged_cache_takes_transformer_engines_sizes():
    sizes = {"num_heads_kv": 2, "head_dim_k": 8, "dtype": torch.float32, "is_paged": True, "page_size": 4}
    (cache := ottava.InferenceParams(3, 8, total_num_pages=6, **sizes)).allocate_memory(1)
    assert cache.is_paged and cache.cache[1][0].numel() == 6 * 4 * 2 * 8
    with pytest.raises(ValueError, match="total_num_pages"):
        ottava.InferenceParams(3, 8, total_num_pages=5, **sizes)
