"""The scaling state serves any number of GEMMs, on any number of ranks."""

import pytest
import torch

import ottava
from harness.ranks import on_ranks
from ottava._scaling.state import ModuleScaling


def share_amaxes(rank):
    states = [ModuleScaling(gemms) for gemms in (1, 40, 2)]
    with ottava.autocast(emulate=True):
        for number, state in enumerate(states):
            for index, gemm in enumerate(state.plan(torch.device("cpu"), 8, None).gemms):
                gemm.input.amax.fill_(100 * number + index + 1 + rank)
    for number, state in enumerate(states):
        amaxes = state.meta["scaling_fwd"].amax_history[-1, ::3]
        assert amaxes.tolist() == [100 * number + index + 2 for index in range(state.meta["num_gemms"])]


@pytest.mark.slow
def test_ranks_share_the_amax_of_each_gemm():
    on_ranks(2, share_amaxes)
