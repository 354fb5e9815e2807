"""A long run whose sequence length keeps changing."""

import gc
import random
import sys

import pytest
import torch

from harness.modules import BF16
from harness.subjects import forward, on_device

STEPS = 2000
SEGMENTS = 22 * 2**20  # PyTorch's allocator reserves 2 MiB at a time for small tensors, and 20 for middling ones.


def gpu_bytes():
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.current"], stats["reserved_bytes.all.current"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Attention has met more than")
def test_memory_is_flat_over_two_thousand_steps_of_varying_length(device, monkeypatch):
    from ottava._nn import fused_layer
    from ottava._ops.cuda import gemm_sm90
    from ottava._runtime import driver
    from ottava._runtime.replay import launch_graph, recording

    def train(length, model, mode):
        y = forward(model, torch.randn(length, 2, 128, device=device, dtype=BF16, requires_grad=True), mode)
        loss = y.float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def measure():
        """The caches that have a bound swing up to it and back, so they are checked against it and then emptied."""
        assert len(recording._recordings) <= recording._MOST_RECORDINGS
        for run in runs:
            assert train(max(lengths), *run).isfinite()
        assert len(launch_graph._places) <= launch_graph._MOST_PLACES
        recording._recordings.clear()
        launch_graph.forget()
        assert len(fused_layer._cache) <= fused_layer._MOST_CACHED
        fused_layer._cache.clear()
        for cache in (driver.tensor_map, gemm_sm90.choose_tiling, recording._borrowed):
            assert cache.cache_info().maxsize is not None
            cache.cache_clear()
        gc.collect()
        return *gpu_bytes(), sys.getallocatedblocks()

    monkeypatch.setattr("ottava._ops.attention._cudnn_shapes", set())
    monkeypatch.setattr("ottava._ops.attention._MOST_CUDNN_SHAPES", 1)  # Each takes long to set up.
    monkeypatch.setattr("ottava._scaling.recompute._REMEMBERED", 16)  # So that every model's record fills early.
    kinds = [("layer", "delayed"), ("layer", "block"), ("converted", "current"), ("converted", "delayed")]
    runs = [(on_device(kind, mode, device), mode) for kind, mode in kinds]
    optimizer = torch.optim.SGD([parameter for model, _ in runs for parameter in model.parameters()], 1e-3)

    # Each length is new, and comes often enough in a row to be taped.
    lengths, readings = random.Random(0).sample(range(1, 1500), STEPS // 4), []
    for run in runs:  # Short inputs take other kernels, and compiling one makes objects that stay.
        for length in (max(lengths), 230, 160, 100, 1):
            train(length, *run)
    for index in range(STEPS):
        train(lengths[index // 4], *runs[index // 4 % len(runs)])
        if (index + 1) % (STEPS // 4) == 0:
            readings.append(measure())
    requested, reserved, host_blocks = zip(*readings, strict=True)
    assert requested[0] >= max(requested), readings
    assert reserved[-1] <= reserved[0] + SEGMENTS, readings
    assert host_blocks[-1] - host_blocks[1] < STEPS // 4, readings  # One object for each step would be twice this.
