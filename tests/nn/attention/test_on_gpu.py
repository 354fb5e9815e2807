"""Realistic sizes, memory, and CUDA graphs."""

from functools import partial

import pytest
import torch

import ottava
from harness.attention_cases import check_attention
from harness.compare import distance
from harness.exact_attention import totals
from harness.graphs import graph_of
from harness.modules import BF16, FP16, FP32, LLAMA, angles, assert_equal, build
from ottava._nn.inference import InferenceParams

pytestmark = pytest.mark.gpu
SIZE = 700
INDEX = torch.arange(SIZE)
LEFT_AND_RIGHT = torch.stack((INDEX < 150, (INDEX >= 421) | (INDEX == 200)))[:, None, None]
PACKED = {"qkv_format": "thd", "batch": 1, "attn_mask_type": "padding_causal"}
CASES = {
    "window": {"window_size": (300, 0)},
    "padded": {"attn_mask_type": "padding_causal", "attention_mask": LEFT_AND_RIGHT, "qkv_format": "bshd"},
    "packed": PACKED | {"cu_seqlens_q": totals(400, 1, 0, 250), "cu_seqlens_q_padded": totals(403, 8, 0, 260)},
    "cross": {"keys": 1000, "attn_mask_type": "causal_bottom_right", "core_attention_bias_type": "alibi"},
    "everything": {
        "softcap": 3.0,
        "softmax_type": "learnable",
        "attention_mask": (INDEX[:, None] + 3 * INDEX) % 7 == 0,
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": torch.randn(1, 4, SIZE, SIZE, generator=torch.Generator().manual_seed(0)),
    },
}


@pytest.mark.parametrize(
    ("name", "dims", "dtype"),
    [
        *((name, (128, 128), BF16) for name in CASES),
        ("padded", (64, 64), FP16),
        ("packed", (80, 40), BF16),
        ("window", (192, 128), BF16),
        ("window", (64, 64), FP32),
    ],
    ids=str,
)
def test_many_tiles_match_the_reference_and_repeat_exactly(name, dims, dtype, device):
    found = []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(check_attention(device, dtype, queries=SIZE, dims=dims, **CASES[name])[0])
    assert_equal(*found)


@pytest.mark.parametrize("name", ["window", "padded", "packed"])
def test_memory_is_linear_and_the_host_never_waits(name, device):
    size = 32768
    shape, options = {
        "window": ((size, 1), {"window_size": (1024, 0)}),
        "padded": ((1, size), CASES["padded"] | {"attention_mask": (torch.arange(size, device=device) < 99)[None]}),
        "packed": ((size,), {"qkv_format": "thd", "attn_mask_type": "padding_causal"}),
    }[name]
    if name == "packed":
        options["cu_seqlens_q"] = totals(30000, 2000).to(device)
    inputs = [torch.randn(*shape, heads, 128, dtype=BF16, device=device, requires_grad=True) for heads in (4, 2, 2)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = ottava.DotProductAttention(4, 128, 2)(*inputs, **options)
        torch.autograd.grad(y, inputs, y.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 3.2 * inputs[0].nbytes  # The output and the gradients are 3.


def test_a_graph_of_packed_training_follows_new_lengths(device):
    inputs = [torch.randn(SIZE, heads, 128, dtype=BF16, device=device) for heads in (4, 2, 2)]
    module = ottava.DotProductAttention(4, 128, 2, qkv_format="thd", attn_mask_type="padding_causal")
    lengths = totals(100, 200, 300).to(device)

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = module(*leaves, cu_seqlens_q=lengths)
        return y.detach(), *torch.autograd.grad(y, leaves, y.detach())

    graph, results = graph_of(step)
    lengths.copy_(totals(650, 0, 13))
    graph.replay()
    assert_equal(results, step())


@torch.no_grad()
@pytest.mark.parametrize("groups", [2, 8])
def test_a_graph_of_one_decoding_step_serves_the_later_ones(groups, device):
    options = {"num_attention_heads": 8, "num_gqa_groups": groups, "fuse_qkv_params": True, "qkv_format": "bshd"}
    module = build("MultiheadAttention", 1024, device=device, dtype=BF16, attn_mask_type="padding_causal", **options)
    x, table = torch.randn(2, 600, 1024, dtype=BF16, device=device), angles(600, 128, device)
    expected = module(x, rotary_pos_emb=table, attn_mask_type="causal")

    cache, token, prompts = InferenceParams(2, 600, groups, 128, BF16), x[:, :1].clone(), (500, 3)
    cache.pre_step(dict(enumerate(prompts)))
    assert distance(module(x[:, :500], rotary_pos_emb=table, inference_params=cache)[0], expected[0, :500]) < 0.01
    graph = None
    for step in range(100):
        cache.pre_step({0: 1, 1: 1})
        at = [0, 1], [prompt + step for prompt in prompts]
        token[:, 0] = x[at]
        if graph is None:
            graph, y = graph_of(lambda: module(token, rotary_pos_emb=table, inference_params=cache))
        graph.replay()
        assert distance(y[:, 0], expected[at]) < 0.01
    with pytest.raises(ValueError, match="The KV cache is full"):
        cache.pre_step({0: 1, 1: 1})


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 12, 20, 40])
def test_decoding_with_fewer_and_more_programs_than_sms(batch, device):
    module = ottava.DotProductAttention(16, 128, 8, qkv_format="bshd")
    inputs = [torch.randn(batch, 333, heads, 128, dtype=BF16, device=device) for heads in (16, 8, 8)]
    cache = InferenceParams(batch, 400, 8, 128, BF16)
    for part in (slice(332), slice(332, 333)):
        step = [x[:, part] for x in inputs]
        cache.pre_step(dict.fromkeys(range(batch), step[0].shape[1]))
        y = module(*step, attn_mask_type="padding_causal", inference_params=cache)
    assert distance(y, module(*inputs)[:, -1:]) < 0.01


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("style", ["GPT", "Llama"])
def test_a_wide_layer_with_fp8_weights_decodes_what_it_gives_without_a_cache(style, batch, device):
    options = {"fuse_qkv_params": True, "attn_input_format": "bshd", "num_gqa_groups": 32}
    options |= LLAMA | {"num_gqa_groups": 8} if style == "Llama" else {}
    with ottava.quantized_model_init():
        layer = ottava.TransformerLayer(4096, 14336, 32, params_dtype=BF16, **options).eval()
    x, table = torch.randn(batch, 130, 4096, dtype=BF16, device=device), angles(130, 128, device)
    expected, token = layer(x, rotary_pos_emb=table), x[:, :1].clone()

    cache = InferenceParams(batch, 130, options["num_gqa_groups"], 128, BF16)
    step = partial(layer, rotary_pos_emb=table, inference_params=cache, self_attn_mask_type="padding_causal")
    cache.pre_step(dict.fromkeys(range(batch), 120))
    step(x[:, :120])
    graph = None
    for position in range(120, 130):
        cache.pre_step(dict.fromkeys(range(batch), 1))
        token[:, 0] = x[:, position]
        if graph is None:
            graph, y = graph_of(lambda: step(token))
        graph.replay()
        assert distance(y[:, 0], expected[:, position]) < 0.01


@pytest.mark.filterwarnings("ignore:Attention with a dropout")
@pytest.mark.parametrize("mask_type", ["causal", "no_mask"])
@pytest.mark.parametrize("rate", [0.02, 0.1, 0.125])
def test_large_dense_attention_drops_at_the_rate_that_was_asked(device, monkeypatch, rate, mask_type):
    """Each channel of the values marks one key, so the result shows which weights were dropped."""
    monkeypatch.setattr("ottava._ops.attention._cudnn_shapes", set())
    query, value = torch.zeros(2, 4096, 2, 16, 128, device=device, dtype=BF16)
    value[:128] = torch.eye(128, device=device)[:, None, None]
    attention = ottava.DotProductAttention(16, 128, attention_dropout=rate, attn_mask_type=mask_type)
    dropped = attention(query, query, value)[128:] == 0
    assert dropped.float().mean().item() == pytest.approx(rate, abs=0.002)
