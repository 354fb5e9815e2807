"""Kernels that start before the one before them has ended. `harness.compiling` checks that each waits in time."""

import ctypes
import struct

import pytest
import torch

import ottava
from harness.posing import IdleDriver, pose_with_driver
from ottava import _device

launch = pytest.importorskip("ottava._kernels.launch")
BF16 = torch.bfloat16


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
    for _ in range(4):  # The later ones may come from a tape.
        noted.clear()
        y = norm(torch.ones(3, 64))
        assert noted == [attributes]
    y.sum().backward()
    assert len(noted) > 1
    assert not any(noted[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("batch", [1, 16])
@torch.no_grad()
def test_decoding_gives_the_bits_of_kernels_that_do_not_overlap(device, monkeypatch, batch, fp8):
    options = {"attn_input_format": "bshd", "self_attn_mask_type": "padding_causal", "fuse_qkv_params": True}
    with ottava.quantized_model_init(fp8):
        layers = [ottava.TransformerLayer(1024, 4096, 8, layer_number=n, params_dtype=BF16, **options) for n in (1, 2)]
    cache, x = ottava.InferenceParams(batch, 601, 8, 128, BF16), torch.randn(batch, 1, 1024, device=device, dtype=BF16)

    def step(y):
        for layer in layers:
            y = layer.eval()(y, inference_params=cache)
        return y

    for tokens in (600, 1):
        cache.pre_step(dict.fromkeys(range(batch), tokens))
    step(x)
    with _device.capture(graph := torch.cuda.CUDAGraph(), torch.cuda.Stream()):
        y = step(x)

    call = launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *arguments: call(*arguments) or torch.cuda.synchronize())
    monkeypatch.setattr("ottava._ops.fused.repeat", lambda run, *_: (run(), None))
    for _ in range(50):
        x.normal_()
        graph.replay()
        assert torch.equal(y, step(x))
