"""Whole modules on the kernels. The set is small, because each new kernel instance takes seconds to compile."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import (
    BF16,
    FP16,
    FP32,
    LLAMA,
    angles,
    assert_equal,
    build,
    check,
    gap,
    gathered,
    noise_like,
    region,
    scaling_state,
    step,
)

SHAPE, INNER = (48, 2, 128), 256
GIB = 2**30


@pytest.mark.parametrize("mode", ["plain", "delayed", "delayed-lean", "current", "block"])
def test_gpt_layer(mode, device):
    check("TransformerLayer", mode, SHAPE, INNER, device, BF16)


@pytest.mark.parametrize("mode", ["plain-lean", "delayed", "block-lean"])
def test_llama_layer(mode, device):
    call = {"rotary_pos_emb": angles(256, 32, device)}  # Long enough for cuDNN.
    check("TransformerLayer", mode, (2, 256, 128), INNER, device, BF16, call=call, **LLAMA)


@pytest.mark.parametrize(
    ("kind", "mode", "dtype", "mixed"),
    [
        ("LayerNormMLP", "delayed", FP32, BF16),
        ("LayerNormMLP", "plain", FP32, BF16),
        ("LayerNormLinear", "plain", FP32, None),
        ("Linear", "current", FP32, None),
        ("Linear", "current", FP16, None),
    ],
    ids=str,
)
def test_other_dtypes(kind, mode, dtype, mixed, device):
    check(kind, mode, SHAPE, INNER, device, dtype, mixed)


@pytest.mark.filterwarnings("ignore:A layer of")
@pytest.mark.parametrize("mode", ["plain", "current"])
def test_ragged(mode, device):
    check("LayerNormMLP", mode, (50, 712), 767, device, BF16)


@pytest.mark.parametrize("mode", ["plain", "delayed", "block"])
def test_no_tokens(mode, device):
    check("TransformerLayer", mode, (0, 2, 128), INNER, device, BF16)


@pytest.mark.parametrize("mode", ["plain", "current"])
def test_a_misaligned_input_and_gradient(mode, device):
    def misaligned(tensor):
        return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)

    module, x = build("Linear", 128, INNER, device, BF16), torch.randn(SHAPE).to(device, BF16)
    expected, x = step(module, x, mode), misaligned(x).requires_grad_()
    module.zero_grad()
    with region(mode, device):
        y = module(x)
    y.backward(misaligned(noise_like(y)))
    for name, result in gathered(y, x, dict(module.named_parameters())).items():
        assert gap(result, expected[name]) <= 2**-8 * expected[name].norm(), name  # The order of a sum may differ.


def test_dropout_has_one_mask_in_both_passes(device):
    layer = build("TransformerLayer", 128, INNER, device, BF16, hidden_dropout=0.5)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.zero_()
        layer.self_attention.proj.bias.fill_(0.5)
        layer.layernorm_mlp.fc2_bias.fill_(1)
    with region("current", device):
        y = layer(torch.zeros(SHAPE, device=device, dtype=BF16))
    y.sum().backward()
    for bias, kept in ((layer.self_attention.proj.bias, y % 2 == 1), (layer.layernorm_mlp.fc2_bias, y >= 2)):
        assert kept.float().mean().item() == pytest.approx(0.5, abs=0.03)
        assert_equal(bias.grad.float(), 2.0 * kept.sum((0, 1)))


@pytest.mark.parametrize("mode", ["plain", "delayed", "current-lean", "block"])
def test_a_small_layer_on_the_kernels(mode, kernel_device):
    if kernel_device.type == "cuda":
        pytest.skip("the GPU runs the larger cases above")
    options = LLAMA | {"call": {"rotary_pos_emb": angles(12, 16)}} if mode in ("current-lean", "block") else {}
    check("TransformerLayer", mode, (2, 12, 64), 64, kernel_device, BF16, **options)


def gpu_layer(tokens=96, inner=INNER):
    x = torch.randn(48, tokens // 48, 128, device="cuda", dtype=BF16, requires_grad=True)
    return build("TransformerLayer", 128, inner, x.device, BF16), x


def allocated():
    gc.collect()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("mode", ["plain", "delayed", "delayed-lean", "current", "block"])
def test_the_host_does_not_wait_in_steady_state(mode, checkpointed):
    def train():
        with region(mode, x.device):
            y = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        y.backward(grad)

    layer, x = gpu_layer()
    grad = noise_like(x)
    for _ in range(2):
        train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        train()
        with pytest.raises(RuntimeError, match="synchroniz"):
            x.grad[0, 0, 0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_saved_memory_is_linear_in_tokens_and_smaller_under_lean():
    def kept(mode, tokens):
        layer, x = gpu_layer(tokens, inner=1024)
        step(layer, x, mode)
        before = allocated()
        with region(mode, x.device):
            y = layer(x)
        assert y.requires_grad
        return allocated() - before

    sizes = {mode: [kept(mode, tokens) for tokens in (2400, 4800, 9600)] for mode in ("delayed", "delayed-lean")}
    for small, medium, large in sizes.values():
        assert large - medium == pytest.approx(2 * (medium - small), rel=0.02)
    assert sizes["delayed-lean"][2] < 0.75 * sizes["delayed"][2]


@pytest.mark.gpu
def test_activations_caches_and_scales_leave_the_gpu_while_the_loss_lives():
    step(*gpu_layer(3840), "delayed")  # cuBLAS allocates its workspaces once.
    layer, x = gpu_layer(3840)
    weights = sum(parameter.nbytes for parameter in layer.parameters())
    before = allocated() - weights
    for first in (True, False):
        with region("delayed", x.device):
            loss = layer(x, is_first_microbatch=first).float().square().mean()
        loss.backward()
    x.grad = None
    assert allocated() - before == pytest.approx(3 * weights, rel=0.05)  # The weights, their gradients and the cache.
    layer.cpu()
    assert allocated() - before < 0.05 * weights
    assert all(tensor.is_cpu for tensor in scaling_state(layer).values())


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * GIB:
        pytest.skip("needs 40 GiB of free GPU memory")
    device, width, tail = torch.device("cuda", 0), 4096, 512
    module = build("LayerNormLinear", width, 128, device, BF16)
    last = torch.randn(tail, width, device=device, dtype=BF16)
    expected = step(module, last, "current")
    module.zero_grad()

    # Every block of rows is `last`, so the scales are the same. Only the final block, past 2^31, has a gradient.
    x = last.repeat(2**31 // last.numel() + 1, 1).requires_grad_()
    with region("current", device):
        y = module(x)
    grad = torch.zeros_like(y)
    grad[-tail:] = noise_like(expected["output"])
    y.backward(grad)
    actual = {"output": y.detach()[-tail:].clone(), "input": x.grad[-tail:].clone()}
    untouched = not x.grad[:tail].any()
    del x, y, grad
    torch.cuda.empty_cache()
    assert untouched
    for name, result in (actual | {name: p.grad for name, p in module.named_parameters()}).items():
        assert gap(result, expected[name]) <= 2**-7 * expected[name].float().norm(), name


@pytest.mark.gpu
def test_new_token_counts_need_no_new_kernels(monkeypatch):
    from ottava._runtime.launch import Kernel

    loaded, load = [], Kernel._load
    layer, x = gpu_layer()
    for _ in range(2):
        step(layer, x, "delayed")
    monkeypatch.setattr(Kernel, "_load", lambda self, *arguments: loaded.append(self) or load(self, *arguments))
    for tokens in range(1, 250, 5):
        assert step(layer, torch.randn(tokens, 1, 128).to(x), "delayed")["input"].isfinite().all()
    assert len(loaded) <= 4, [kernel.jit.__name__ for kernel in loaded]


@pytest.mark.gpu
def test_emulation_on_the_gpu_launches_no_kernel_and_agrees(monkeypatch):
    from ottava._runtime.launch import Kernel

    module, x = build("Linear", 128, INNER), torch.randn(SHAPE)
    expected = step(module, x, "delayed")["output"]
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: pytest.fail("A kernel was launched"))
    with ottava.autocast(emulate=True):
        y = module.cuda()(x.cuda())
    torch.testing.assert_close(y.cpu(), expected)
