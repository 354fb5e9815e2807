"""Kernels that start before the one before them has ended. `harness.compiling` checks that each waits in time."""

import ctypes
import struct

import pytest
import torch

import ottava
from harness.graphs import graph_of
from harness.modules import never_replay
from harness.posing import IdleDriver, pose_with_driver
from ottava._core.sizes import aligned

launch = pytest.importorskip("ottava._runtime.launch")
driver = pytest.importorskip("ottava._runtime.driver")
BF16 = torch.bfloat16


def shared_bytes(config):
    return struct.unpack_from("I", config, 24)[0]


def note_attributes(monkeypatch, version):
    """For each launch, the number and the value of each of its attributes."""
    noted = []

    def note(self, config, *rest):
        address, count = struct.unpack_from("QI", config, 40)
        noted.append([struct.unpack("I4xi", ctypes.string_at(address + 72 * i, 12)) for i in range(count)])

    monkeypatch.setattr(IdleDriver, "cuLaunchKernelEx", note)
    monkeypatch.setattr(IdleDriver, "cuDriverGetVersion", lambda self, to: setattr(to._obj, "value", version), False)
    return noted


@pytest.mark.parametrize(
    ("capability", "version", "attributes"), [(90, 12030, [(6, 1)]), (90, 12020, []), (89, 13000, [])]
)
def test_which_chips_and_drivers_start_early(monkeypatch, capability, version, attributes):
    pose_with_driver(monkeypatch, capability, 2)
    monkeypatch.setattr(launch.cache, "obtain", lambda *_: launch.Compiled("kernel", capability, b"", 32, 0, []))
    noted, norm = note_attributes(monkeypatch, version), ottava.RMSNorm(64, device="cpu")
    for _ in range(4):  # The later ones may come from a recording.
        noted.clear()
        y = norm(torch.ones(3, 64))
        assert noted == [attributes]
    y.sum().backward()
    assert len(noted) > 1
    assert not any(noted[1:])


@pytest.mark.parametrize(("programs", "share"), [(1, 1), (132, 1), (133, 2), (512, 4), (1500, 12)])
def test_a_processor_has_room_for_its_share_of_a_long_kernel_and_no_more(monkeypatch, programs, share):
    pose_with_driver(monkeypatch, 90, 132)
    note_attributes(monkeypatch, 13000)
    asked, allowed = [], []
    monkeypatch.setattr(IdleDriver, "cuFuncSetAttribute", lambda *given: allowed.append(given[-1]), False)
    monkeypatch.setattr(IdleDriver, "cuLaunchKernelEx", lambda _, config, *rest: asked.append(shared_bytes(config)))
    for needed, early in ((4096, "trigger_after_wait"), (200_000, "trigger_after_wait"), (4096, "trigger_before_wait")):
        driver.Function(0, "kernel", b"", 32, needed, [], early).launch(programs, [], [], 0, True)
    assert 228 * 1024 // (asked[0] + 1024) == share
    assert asked[1:] == [200_000, 4096]
    assert all(taken <= most <= 227 * 1024 for taken, most in zip(asked, allowed, strict=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter shows prefetches")
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_prefetches_stay_in_what_the_step_reads(kernel_device, batch):
    from harness.interpreter import PREFETCHED

    options = {"self_attn_mask_type": "padding_causal", "fuse_qkv_params": True, "params_dtype": BF16}
    layer = ottava.TransformerLayer(48, 75, 2, activation="swiglu", **options).eval()
    cache = ottava.InferenceParams(batch, 5, 2, 24, BF16)
    cache.pre_step(dict.fromkeys(range(batch), 1))
    PREFETCHED.clear()
    layer(torch.ones(1, batch, 48, dtype=BF16), inference_params=cache)

    keys, values = cache.cache[1]
    read = dict(layer.named_parameters()) | {"keys": keys, "values": values, "lengths": cache._lengths}
    spans = {name: range(x.data_ptr(), x.data_ptr() + aligned(x.nbytes) + 1) for name, x in read.items()}
    owners = {
        next((n for n, span in spans.items() if at in span and at + size in span), None) for at, size in PREFETCHED
    }
    assert owners == {name for name in read if "norm_" in name.rpartition(".")[2] or not name.endswith("bias")}


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "stored"), [(False, BF16), (True, BF16), (True, torch.float8_e4m3fn)])
@pytest.mark.parametrize(("batch", "heads"), [(1, 8), (16, 8), (40, 8), (1, 32), (16, 32)])
@torch.no_grad()
def test_decoding_gives_the_bits_of_kernels_that_do_not_overlap(device, monkeypatch, batch, heads, fp8, stored):
    width = 128 * heads
    options = {"attn_input_format": "bshd", "self_attn_mask_type": "padding_causal", "fuse_qkv_params": True}
    with ottava.quantized_model_init(fp8):
        sizes = width, 4 * width, heads
        layers = [ottava.TransformerLayer(*sizes, layer_number=n, params_dtype=BF16, **options) for n in (1, 2)]
    cache, x = ottava.InferenceParams(batch, 601, heads, 128, stored), torch.randn(batch, 1, width).to(device, BF16)

    def step(y):
        for layer in layers:
            y = layer.eval()(y, inference_params=cache)
        return y

    for tokens in (600, 1):
        cache.pre_step(dict.fromkeys(range(batch), tokens))
    graph, y = graph_of(lambda: step(x))

    call = launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *arguments: call(*arguments) or torch.cuda.synchronize())
    never_replay(monkeypatch)
    for _ in range(50):
        x.normal_()
        graph.replay()
        assert torch.equal(y, step(x))
