"""DDP, FSDP2 and distributed checkpoints, against one process."""

import copy
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import CPU, assert_equal, build, gap, noise_like, region, scaling_state
from harness.ranks import from_all_ranks, on_ranks
from ottava.recipe import DelayedScaling

pytestmark = pytest.mark.slow

SHARED, LOCAL = DelayedScaling(amax_history_len=4), DelayedScaling(amax_history_len=4, reduce_amax=False)


def stack(device=CPU):
    """The last weight has fewer rows than there are ranks."""
    layers = [build("TransformerLayer", 32, 64, device, attn_input_format="bshd") for _ in range(2)]
    return nn.Sequential(*layers, build("Linear", 32, 2, device))


def sharded(model, **options):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, batches, recipe, scale=1.0):
    """The gradients of each step. DDP and FSDP take the mean over ranks, so the loss is a sum."""
    found, optimizer = [], torch.optim.SGD(model.parameters(), 1e-4)
    for x in batches:
        with region("plain" if recipe is None else "delayed", x.device, recipe):
            y = model(x)
        (y.sin().sum()).backward()
        for parameter in model.parameters():
            parameter.grad *= scale
        found.append(torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()]))
        optimizer.step(), optimizer.zero_grad()
    return found


def flush():
    with region("delayed", recipe=SHARED):
        pass


def like_one_process(rank, wrapper, kind):
    count, device = dist.get_world_size(), torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
    batches = torch.randn(3, count, 2, 8, 32, device=device)
    exact = None
    for recipe in (None, SHARED):
        torch.manual_seed(1)
        model = stack(device)
        alone = copy.deepcopy(model)
        expected = train(alone, batches.flatten(1, 2), recipe and LOCAL)
        model = DistributedDataParallel(model) if wrapper == "ddp" else sharded(model)
        found, exact = train(model, batches[:, rank], recipe, count), exact or expected
        for ours, target, truth in zip(found, expected, exact, strict=True):
            assert gap(ours, truth) <= 1.5 * gap(target, truth) + 1e-5 * truth.norm()
            assert (gap(ours, truth) > 0.01 * truth.norm()) == (recipe is not None)
    flush()
    state = [value.cpu() for value in scaling_state(model).values()]
    for other in from_all_ranks(state):
        assert_equal(other, state)
    torch.testing.assert_close(state, [value.cpu() for value in scaling_state(alone).values()], rtol=0.35, atol=0)


@pytest.mark.parametrize(("wrapper", "count"), [("ddp", 2), ("fsdp", 3)])
def test_training_is_like_that_of_one_process(wrapper, count):
    on_ranks(count, like_one_process, wrapper, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_over_nccl(wrapper):
    on_ranks(2, like_one_process, wrapper, "cuda", backend="nccl")


def one_rank_is_empty(rank, wrapper):
    batches, model = torch.randn(3, 2, 8, 32), stack()
    expected = train(copy.deepcopy(model), batches, LOCAL)
    model = DistributedDataParallel(model) if wrapper == "ddp" else sharded(model)
    found = train(model, batches[:, :0] if rank else batches, SHARED, dist.get_world_size())
    assert_equal(found, expected)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_with_no_tokens_adds_nothing(wrapper):
    on_ranks(2, one_rank_is_empty, wrapper)


def exact_scales(rank):
    """Magnitudes are far apart. Rank 1 skips a layer on the first step, and has no tokens on the second."""
    layers = nn.ModuleList(build("Linear", 16, 16) for _ in range(2))
    alone, data = copy.deepcopy(layers), torch.randn(3, 2, 2, 8, 16) * torch.tensor([1e-3, 1e3]).view(2, 1, 1, 1)

    def step(index, model, ranks, recipe):
        calls = [(layer, r) for i, layer in enumerate(model) for r in ranks if (index, i, r) != (0, 1, 1)]
        inputs = [data[index, r][:, : 0 if (index, r) == (1, 1) else None] for _, r in calls]
        with region("delayed", recipe=recipe):
            outputs = [layer(x) for (layer, _), (x, _) in zip(calls, inputs, strict=True)]
        torch.autograd.backward(outputs, [grad for _, grad in inputs])
        return outputs

    for index in range(3):
        expected = step(index, alone, (0, 1), LOCAL)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            outputs = step(index, layers, (rank,), SHARED)
        assert all_reduce.call_count == 1
        if (index, rank) != (1, 1):
            assert_equal(outputs[0], expected[rank])
        if rank == 0:  # Validation on one rank involves no other.
            with torch.no_grad(), region("delayed", recipe=SHARED):
                layers[0](data[0, 0, 0])
    flush()
    assert_equal(scaling_state(layers), scaling_state(alone))


def test_one_collective_gives_the_scales_of_one_process_whatever_each_rank_ran():
    on_ranks(2, exact_scales)


def rules_hold(rank):
    """Both ranks have the same data, so sharing must change nothing."""
    callback = DelayedScaling(amax_history_len=4, amax_compute_algo=lambda history: history.amax(0))
    for shared in (SHARED, callback):
        results = []
        for recipe in (shared, dataclasses.replace(shared, reduce_amax=False)):
            torch.manual_seed(0)
            layer, idle, x = build("Linear"), build("Linear"), torch.randn(8, 64)
            for mode, size in [("delayed", 1)] * 2 + [("plain", 1000), ("delayed", 1000), ("delayed", 500)]:
                layer.zero_grad()
                with region(mode, recipe=recipe if mode == "delayed" else None):
                    y = layer(x)
                y.backward(size * noise_like(y))
                results.append(layer.weight.grad)
                with region("delayed", recipe=recipe):
                    idle(x)
        assert_equal(results[:5], results[5:])

    skipped, local = build("Linear"), build("Linear")
    for index in range(2):
        with region("delayed", recipe=SHARED):
            y = skipped(x * (3 - index)) if index or rank else None
            with region("delayed", recipe=LOCAL):
                local(torch.full((4, 64), rank + 1.0))
    assert_equal(*from_all_ranks(y.detach()))
    assert local.fp8_meta["scaling_fwd"].amax_history[-1, 0] == rank + 1


def test_the_scaling_rules_hold_between_ranks():
    on_ranks(2, rules_hold)


def count_modules(rank):
    found = []
    for extra in (0, rank):
        modules, group = [build("Linear") for _ in range(1 + extra)], dist.new_group()
        with warnings.catch_warnings(record=True) as caught, ottava.autocast(amax_reduction_group=group, emulate=True):
            modules[-1](torch.ones(1, 64))
        found.append(["different numbers of FP8 modules" in str(warning.message) for warning in caught])
    assert found == [[], [True]]


def test_ranks_that_built_different_numbers_of_modules_are_warned():
    on_ranks(2, count_modules)


def sharded_children(rank):
    layer, x = build("TransformerLayer"), torch.randn(6, 2, 64)
    expected, mesh = layer(x), init_device_mesh("cpu", (2,))
    for part in (layer.self_attention, layer.layernorm_mlp, layer):
        fully_shard(part, mesh=mesh)
    torch.testing.assert_close(layer(x), expected)


def test_a_returned_bias_outlives_its_module_under_fsdp():
    on_ranks(2, sharded_children)


def within_groups(rank):
    groups, layer = [dist.new_group([0, 1]), dist.new_group([2])], build("Linear", 16, 16)
    with ottava.autocast(recipe=SHARED, amax_reduction_group=groups[rank // 2]):
        y = checkpoint(layer, torch.full((4, 16), rank + 1.0, requires_grad=True), use_reentrant=rank == 0)
    y.sum().backward()
    assert layer.fp8_meta["scaling_fwd"].amax_history[-1, 0] == max(rank + 1, 2)


def test_amaxes_stay_within_their_group():
    on_ranks(3, within_groups)


def captured(rank):
    device, group = torch.device("cuda", torch.cuda.current_device()), dist.new_group()
    layers = [build("Linear", device=device)]
    layers.append(copy.deepcopy(layers[0]))
    batches = torch.randn(4, 32, 64, device=device) * torch.tensor([1, 3, 2, 5], device=device).view(4, 1, 1)
    options = {"recipe": SHARED, "amax_reduction_group": group}
    ottava.make_graphed_callables(layers[1], (batches[0],), enabled=True, **options)
    for layer in layers:
        for x in batches:
            with ottava.autocast(**options):
                y = layer(x)
            y.square().sum().backward()
    with ottava.autocast(**options):
        pass
    assert_equal(*[[layer.weight.grad, *scaling_state(layer).values()] for layer in layers])


@pytest.mark.gpu
def test_a_graphed_callable_shares_its_amaxes_over_nccl():
    on_ranks(2, captured, backend="nccl")


def keeps_no_whole_weight(rank):
    """With many more tokens than features, an unsharded layer would keep its transposed weights."""
    x, mixed = torch.randn(2, 101, 32), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for mode in ("plain", "delayed", "block"):
        model, kept = sharded(stack()[:2], mp_policy=mixed), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t)
        model[0].register_forward_pre_hook(lambda _, x, __: (x, {"is_first_microbatch": True}), with_kwargs=True)
        with hooks, region(mode):
            y = model(x)
        weights = [t for t in kept if t.ndim == 2 and set(t.shape) <= {32, 64, 96}]
        assert len(weights) >= 8
        assert not any(t.untyped_storage().size() for t in weights)
        y.sum().backward()


def test_fsdp_frees_every_copy_of_a_weight_with_its_layer():
    on_ranks(2, keeps_no_whole_weight)


def save(rank, folder):
    model = sharded(stack())
    train(model, torch.randn(2, 2, 8, 32) * (1 + rank), SHARED)
    flush()
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "first")
    torch.save({key: whole(value) for key, value in model.state_dict().items()}, folder / f"whole{rank}")


def load_and_save(rank, folder):
    model = sharded(stack())
    ottava.declare_recipe(model, SHARED)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder / "first")
    set_model_state_dict(model, state)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "second")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_scales_survive_a_load_at_another_world_size_and_a_save_at_once(tmp_path):
    on_ranks(2, save, tmp_path)
    on_ranks(3, load_and_save, tmp_path)
    model = stack()
    ottava.declare_recipe(model, SHARED)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "second")
    model.load_state_dict(state)
    assert_equal(model.state_dict(), torch.load(tmp_path / "whole1", weights_only=True))
    assert (model[2].fp8_meta["scaling_bwd"].amax_history[-2:, 0] > 0).all()
