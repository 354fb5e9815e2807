"""Delayed scales for each expert, some of which have had no token, and some of which other ranks hold."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single
from torch.utils.checkpoint import checkpoint

import ottava
from harness.compare import distance
from harness.experts import RECIPES, build, exact, ours, region, routed, step
from harness.modules import assert_equal
from harness.ranks import from_all_ranks, on_ranks
from ottava.recipe import DelayedScaling, Format

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


def to_expert(module, expert, size=1.0):
    x, chosen, weights = routed(module, 20)
    return x * size, torch.full_like(chosen[:, :1], expert), weights[:, :1]


def error(module, inputs, recipe="delayed"):
    found, wanted = ours(module, inputs, recipe), exact(module, inputs)
    return max(distance(found[name], wanted[name]) for name in wanted)


def input_scales(module):
    return module.fp8_meta["scaling_fwd"].scale[: 3 * module.num_experts : 3].tolist()


def test_an_experts_first_tokens_get_their_own_scale_and_later_ones_that_of_its_history(kernel_device):
    module = build(kernel_device, torch.bfloat16)
    assert error(module, to_expert(module, 0)) < 0.15
    assert error(module, first := to_expert(module, 2, 1e-6)) < 0.15
    assert input_scales(module)[1:] == [1, pytest.approx(448 / first[0].abs().max().item()), 1]
    assert error(module, to_expert(module, 2, 1e-4)) > 0.9


@pytest.mark.parametrize("between", ["plain", "another format"])
def test_an_idle_expert_does_not_keep_an_outdated_scale(device, monkeypatch, between):
    module = build(device)
    ours(module, to_expert(module, 2, 1e-3), "delayed")
    if between == "plain":
        ours(module, to_expert(module, 2), "plain")
    else:
        monkeypatch.setitem(RECIPES, "delayed", DelayedScaling(amax_history_len=4, fp8_format=Format.E4M3))
    ours(module, to_expert(module, 0), "delayed")
    assert error(module, to_expert(module, 2, 1.0 if between == "plain" else 1e-3)) < 0.15


def test_a_callback_gives_an_idle_expert_no_scale(device, monkeypatch):
    recipe = DelayedScaling(scaling_factor_compute_algo=lambda amax, _, limit, __: limit / amax.clamp(min=1e-6))
    monkeypatch.setitem(RECIPES, "delayed", recipe)
    module = build(device)
    assert max(error(module, to_expert(module, expert)) for expert in (0, 2)) < 0.15


def test_a_recompute_has_the_scales_of_a_forward_that_ends_with_their_reset(device, monkeypatch):
    module = build(device)
    ours(module, inputs := routed(module), "delayed")
    monkeypatch.setitem(RECIPES, "delayed", DelayedScaling(amax_history_len=4, margin=3))
    plain, twin = build(device), build(device)
    for each in (plain, twin):
        each.load_state_dict(module.state_dict())
    checkpointed = region("delayed")(lambda *given: checkpoint(twin, *given, use_reentrant=False))
    assert_equal(step(checkpointed, twin, *inputs), ours(plain, inputs, "delayed"))


@pytest.mark.parametrize("how", ["state dict", "pickle"])
def test_a_resumed_run_goes_on_exactly_though_the_first_expert_is_idle(device, how):
    module = build(device)
    ours(module, to_expert(module, 2), "delayed")
    twin = pickle.loads(pickle.dumps(module)) if how == "pickle" else build(device)
    if how == "state dict":
        twin.load_state_dict(module.state_dict())
    for inputs in (to_expert(module, 2, 2.0), routed(module)):
        assert_equal(ours(twin, inputs, "delayed"), ours(module, inputs, "delayed"))


def test_validation_leaves_the_scales_alone_and_calibration_fixes_each_experts(kernel_device):
    module = build(kernel_device, torch.bfloat16)
    small, large = to_expert(module, 2, 0.01), to_expert(module, 2)
    with torch.no_grad():
        with region("delayed"):
            module(*large)
        assert input_scales(module) == [1] * 4
        with ottava.autocast(enabled=False, calibrating=True):
            module(*small)
        with region("delayed"):
            y = module(*large)
    assert input_scales(module) == [1, 1, pytest.approx(448 / small[0].abs().max().item()), 1]
    assert distance(y, exact(module, large)["y"]) > 0.9


def test_the_report_has_the_loads_and_the_monitor_finds_nan(kernel_device):
    module = build(kernel_device, torch.bfloat16)
    twin, (x, chosen, weights) = copy.deepcopy(module), routed(module, 12)
    with ottava.monitor(module):
        assert_equal(*(ours(each, (x, chosen, weights), "delayed") for each in (module, twin)))
    report = ottava.report(module)
    assert (report.loads[0].tokens, report.first_nonfinite) == ((12, 0, 3, 3), None)
    assert "(model): 12 0 3 3. The most is 2.7 times the mean." in repr(report)
    assert report.to_dict()["fp8/(model)/idle_experts"] == 1
    assert [(row.layer, row.tensor) for row in report.rows[::4]] == [("fc1", "input"), ("fc2", "weight")]
    assert report.rows[0].scale == pytest.approx(448 / x.abs().max().item()) == 448 / report.rows[0].amax_history[-1]
    with ottava.monitor(module):
        ours(module, (x, chosen, weights * torch.inf), "delayed")
    found = ottava.report(module).first_nonfinite
    assert (found.layer, found.tensor) == ("fc2", "input")


def expert_parallel(rank, state):
    """Each of three ranks holds two experts. Those of the last get no tokens, and those of the first get large ones."""
    whole, module, dense = pickle.loads(state), build(sizes=(2, 48, 80)), ottava.Linear(16, 16, device="cpu")
    module.load_state_dict({name: p[2 * rank : 2 * rank + 2] for name, p in whole.named_parameters()})
    for _ in range(3):
        chosen = torch.randint(4, (3, 30, 1))
        everyones = torch.randn(3, 30, 48) * torch.where(chosen < 2, 100, 0.01), chosen, torch.ones(3, 30, 1)
        x, chosen = everyones[0][rank].requires_grad_(), chosen[rank]
        mask = torch.arange(3) == chosen // 2
        sent, received = mask.sum(0).tolist(), [counts[rank] for counts in from_all_ranks(mask.sum(0).tolist())]

        def exchange(rows, sent, received):
            return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)

        rows, row_id_map = ottava.moe_permute(x, mask, 30)
        rows, own = (
            exchange(rows, sent, received),
            exchange(ottava.moe_permute(chosen.float(), mask, 30)[0], sent, received),
        )
        with region("delayed"):
            dense(torch.full((16, 16), rank + 1.0))
            rows = module(rows, own.long() - 2 * rank, torch.ones_like(own))
        y = ottava.moe_unpermute(exchange(rows, received, sent), row_id_map)
        module.zero_grad(), whole.zero_grad()
        y.square().sum().backward()
        with ottava.autocast(recipe=DelayedScaling(amax_history_len=4, reduce_amax=False)):
            expected = whole(*everyones)
        expected.square().sum().backward()
        assert distance(y, expected[rank]) < 1e-6
        assert distance(module.fc1_weight.grad, whole.fc1_weight.grad[2 * rank : 2 * rank + 2]) < 1e-5
    assert input_scales(module) == input_scales(whole)[2 * rank : 2 * rank + 2]
    assert dense.fp8_meta["scaling_fwd"].scale[0] == pytest.approx(448 / dist.get_world_size())


@pytest.mark.slow
def test_expert_parallelism_matches_one_rank_and_shares_no_amaxes():
    on_ranks(3, expert_parallel, pickle.dumps(build(sizes=(6, 48, 80))))
