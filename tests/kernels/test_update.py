"""The scale update against its reference, bit for bit."""

import pytest
import torch

from ottava._core.specs import ScaleUpdate
from ottava._ops import reference

cuda = pytest.importorskip("ottava._ops.cuda")


@pytest.mark.parametrize("most_recent", [False, True])
def test_update(kernel_device, most_recent):
    states = [(torch.rand(slots) + 1, torch.rand(length, slots)) for length, slots in ((1, 2), (4, 6), (2500, 3))]
    history = states[1][1]
    history[0, 0], history[2, 1], history[2, 2], history[:, 3] = 0.0, torch.inf, torch.nan, 1e-37
    ours, twin = ([(s.to(kernel_device, copy=True), h.to(kernel_device, copy=True)) for s, h in states] for _ in "12")
    before = cuda.update_scales(ours, ScaleUpdate(224.0, most_recent))
    assert torch.equal(reference.update_scales(twin, ScaleUpdate(224.0, most_recent)), before)
    assert torch.equal(before.cpu(), torch.cat([scale for scale, _ in states]))
    torch.testing.assert_close(ours, twin, rtol=0, atol=0, equal_nan=True)
    assert ours[1][0][0].item() == states[1][0][0].item()
    assert ours[1][0][3].item() == torch.finfo(torch.float32).max
