"""A KV cache in FP8 gives what attention gives on keys and values that were rounded beforehand."""

import pytest
import torch

import ottava
from harness.compare import distance
from harness.decoding import STEPS, check_decoding
from harness.graphs import graph_of
from harness.modules import angles, build
from ottava._nn.inference import InferenceParams
from ottava._runtime import hardware

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def rounded(x):
    """In FP32, with the largest magnitude of each head of each token at 448."""
    amax = x.float().abs().amax(-1, keepdim=True)
    scale = torch.full_like(amax, 448) / amax
    return (x.float() * scale).clamp(-448, 448).to(FP8).float() / scale


def attention(heads, dims, groups):
    return ottava.DotProductAttention(heads, dims, groups, qkv_format="bshd", attn_mask_type="padding_causal")


def in_steps(module, inputs, prompt):
    """The prompt at once, and then a token at a time."""
    (batch, tokens, groups, dim), results = inputs[1].shape, []
    cache = InferenceParams(batch, tokens + 3, groups, dim, FP8, inputs[2].shape[3])
    for step in zip(*(x.split([prompt] + [1] * (tokens - prompt), 1) for x in inputs), strict=True):
        cache.pre_step(dict.fromkeys(range(batch), step[0].shape[1]))
        results.append(module(*step, inference_params=cache))
    return torch.cat(results, 1)


def assert_matches_rounding_beforehand(module, inputs, prompt):
    query, key, value = inputs
    expected = module(query.float(), rounded(key), rounded(value), attn_mask_type="causal")
    found = in_steps(module, inputs, prompt)
    assert found.dtype == query.dtype
    for part in (slice(prompt), slice(prompt, None)):
        assert distance(found[:, part], expected[:, part]) < (2**-8 if query.itemsize == 2 else 1e-5)


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
def test_sequences_that_come_go_and_change_places(qkv_format, either_device):
    module = ottava.DotProductAttention(4, 16, 2, qkv_format=qkv_format, attn_mask_type="padding_causal")

    def model(x, **given):
        query = x.unflatten(-1, (4, 16))
        pair = query if "inference_params" in given else rounded(query)
        return module(query, pair[..., :2, :], pair[..., 2:, :], **given)

    check_decoding(model, qkv_format, either_device, STEPS, FP8)


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [(torch.float32, 1, 1), (BF16, 1, 1), (BF16, 1e12, 1e-20), (torch.float16, 1e3, 1e-3), (torch.float64, 1, 1)],
)
def test_no_range_is_lost(dtype, key_size, value_size, either_device):
    """Sizes differ from token to token too, and a head's channels do not fill its tile."""
    shapes = (4, 24, 1 / key_size), (1, 24, key_size), (1, 40, value_size)
    sizes = torch.logspace(-1, 0.5, 70, device=either_device)[torch.randperm(70), None, None]
    inputs = [(torch.randn(1, 70, *shape, device=either_device) * sizes * size).to(dtype) for *shape, size in shapes]
    assert_matches_rounding_beforehand(attention(4, (24, 40), 1), inputs, prompt=68)


@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_what_is_not_finite_stays_visible_and_zeros_stay_zero(which, bad, either_device):
    inputs = [torch.randn(2, 3, 1, 16, device=either_device).to(BF16) for _ in range(3)]
    inputs[which][0, 1, 0, 5], inputs[1][1], inputs[2][1] = bad, 0, 0
    y = in_steps(attention(1, 16, 1), inputs, prompt=1)
    assert y[0].isnan().any(1).tolist() == [False, True, True]
    assert not y[1].any()


@torch.no_grad()
def test_a_layer_with_rotary_angles_is_within_the_rounding_of_fp8(either_device):
    options = {"num_gqa_groups": 2, "attn_mask_type": "padding_causal", "fuse_qkv_params": True, "qkv_format": "bshd"}
    module = build("MultiheadAttention", device=either_device, **options)
    x, table = torch.randn(2, 6, 64, device=either_device), angles(6, 16, either_device)
    cache, parts = InferenceParams(2, 6, 2, 16, FP8), []
    for part in x.split([4, 1, 1], 1):
        cache.pre_step(dict.fromkeys("ab", part.shape[1]))
        parts.append(module(part, rotary_pos_emb=table, inference_params=cache))
    assert 0.005 < distance(torch.cat(parts, 1), module(x, rotary_pos_emb=table, attn_mask_type="causal")) < 0.05


def test_it_takes_a_byte_a_channel_and_four_a_head():
    cache = InferenceParams(2, 10, 3, 128, FP8)
    cache.allocate_memory(1)
    assert sum(x.untyped_storage().nbytes() for x in cache.cache[1]) == 2 * (2 * 10 * 3) * (128 + 4)


def test_a_chip_without_fp8_says_that_it_is_slow(kernel_device, monkeypatch):
    monkeypatch.setattr(hardware, "support", lambda device: hardware.Support(no_fp8="it is old"))
    inputs = [torch.randn(1, 3, 1, 16, device=kernel_device) for _ in range(3)]
    with pytest.warns(UserWarning, match="FP8 cache runs in plain PyTorch.*it is old"):
        assert_matches_rounding_beforehand(attention(1, 16, 1), inputs, prompt=2)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8, "fp8"])
def test_other_narrow_types_raise(dtype):
    with pytest.raises(TypeError, match=r"or torch\.float8_e4m3fn"):
        InferenceParams(1, 4, 1, 16, dtype)


def test_step_raises():
    cache, x = InferenceParams(1, 4, 1, 16, FP8), torch.ones(1, 1, 1, 16)
    cache.pre_step({0: 1})
    with pytest.raises(NotImplementedError, match="need their scales"):
        cache.step(1, x, x, "bshd")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "dim", "dtype"),
    [(1, 128, BF16), (12, 128, BF16), (20, 128, BF16), (40, 128, BF16), (3, 64, torch.float16), (3, 256, BF16)],
)
def test_with_fewer_and_more_programs_than_sms(batch, dim, dtype, device):
    inputs = [torch.randn(batch, 700, heads, dim, dtype=dtype, device=device) for heads in (16, 8, 8)]
    assert_matches_rounding_beforehand(attention(16, dim, 8), inputs, prompt=690)


@pytest.mark.gpu
def test_a_graph_of_one_step_serves_the_later_ones(device):
    module, cache = attention(8, 128, 2), InferenceParams(2, 300, 2, 128, FP8)
    inputs = [torch.randn(2, 300, heads, 128, dtype=BF16, device=device) for heads in (8, 2, 2)]
    expected, token, graph = in_steps(module, inputs, prompt=1), [x[:, :1].clone() for x in inputs], None
    for at in range(300):
        cache.pre_step({0: 1, 1: 1})
        for own, x in zip(token, inputs, strict=True):
            own.copy_(x[:, at, None])
        if graph is None:
            graph, y = graph_of(lambda: module(*token, inference_params=cache))
        graph.replay()
        assert distance(y[:, 0], expected[:, at]) < 2**-8
