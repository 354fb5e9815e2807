"""The collectives inside a block are replayed with its launches."""

import pytest
import torch
import torch.distributed as dist

import ottava
from harness.modules import assert_equal, never_replay
from harness.ranks import on_ranks_with_kernels

pytestmark = pytest.mark.slow


def replayed_steps(rank, device, sequence_parallel):
    from ottava._runtime.replay.recording import Recording

    monkeypatch, plays, play = pytest.MonkeyPatch(), [], Recording.play
    monkeypatch.setattr(Recording, "play", lambda *arguments: plays.append(1) or play(*arguments))
    torch.manual_seed(rank)
    options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": sequence_parallel}
    mlp = ottava.LayerNormMLP(32, 64, params_dtype=torch.float16, device=device, **options)

    def step(x):
        y = mlp(x)
        return y, torch.autograd.grad(y, [x, *mlp.parameters()], x.detach())

    inputs = [torch.randn(4, 2, 32).to(device, torch.float16).requires_grad_() for _ in range(6)]
    found = list(map(step, inputs))
    assert len(plays) == 4 + 2
    never_replay(monkeypatch)
    assert_equal(found, list(map(step, inputs)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="its count of replays is that of the interpreter")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_replayed_steps_give_the_results_of_direct_ones(sequence_parallel):
    on_ranks_with_kernels(2, replayed_steps, sequence_parallel)
