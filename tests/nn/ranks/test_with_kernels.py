"""Each kind of parallelism with the kernels, on two ranks. Its error is held to that of one rank's reference."""

import copy
import importlib
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ottava
from harness import experts, language_models
from harness.compare import distance
from harness.modules import BF16, LLAMA, build, gap, noise_like
from harness.ranks import from_all_ranks, on_ranks_with_kernels, whole
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling

CURRENT = Float8CurrentScaling(use_power_2_scales=True)


def results(module, x, incoming, recipe, emulate=False, **call):
    module.zero_grad()
    x = x.detach().requires_grad_()
    with ottava.autocast(recipe is not None, recipe=recipe, emulate=emulate):
        y = module(x, **call)
    y.backward(incoming)
    return whole({"y": y, "x": x.grad} | {name: p.grad for name, p in module.named_parameters() if p.requires_grad})


def on_one_rank(module, x, recipe, **call):
    """The reference's results in the recipe, and in high precision."""
    return [results(copy.deepcopy(module), x, noise_like(x), each, True, **call) for each in (recipe, None)]


def assert_as_accurate(found, alone, exact):
    assert found.keys() == exact.keys()
    for name, value in exact.items():
        assert gap(found[name], value) < 1.5 * gap(alone[name], value) + 2**-8 * value.float().norm(), name


def summed(x):
    dist.all_reduce(x := x.float())
    return x


def joined(x, dim=0):
    return torch.cat([part.to(x.device) for part in from_all_ranks(x.detach().cpu())], dim)


def context_parallel(rank, device):
    layer, x = build("TransformerLayer", 64, 32, device, BF16, **LLAMA), torch.randn(2, 16, 64).to(device, BF16)
    angles, own = torch.randn(16, 1, 1, 16).to(device), torch.arange(16).view(4, 4)[[rank, 3 - rank]].flatten()
    expected = on_one_rank(layer, x, CURRENT, rotary_pos_emb=angles)
    layer.set_context_parallel_group(dist.group.WORLD)
    found = results(layer, x[:, own], noise_like(x)[:, own], CURRENT, rotary_pos_emb=angles)
    for name in ("y", "x"):
        found[name] = torch.zeros_like(x).index_copy(1, own.to(device), found[name])
    assert_as_accurate({name: summed(value) for name, value in found.items()}, *expected)


def tensor_parallel(rank, device):
    """With sequence parallelism, so that tokens are gathered in FP8."""
    mlp, x = build("LayerNormMLP", 64, 64, device, BF16, bias=False), torch.randn(8, 2, 64).to(device, BF16)
    options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": True}
    shard = ottava.LayerNormMLP(64, 64, bias=False, params_dtype=BF16, device=device, **options)
    dims = {"y": 0, "x": 0, "fc1_weight": 0, "fc2_weight": 1}
    shard.load_state_dict({n: p.chunk(2, dims[n])[rank] if n in dims else p for n, p in mlp.named_parameters()})
    found = results(shard, x.chunk(2)[rank], noise_like(x).chunk(2)[rank], CURRENT)
    found = {name: joined(part, dims[name]) if name in dims else summed(part) for name, part in found.items()}
    assert_as_accurate(found, *on_one_rank(mlp, x, CURRENT))


def shared_classes(rank, device):
    logits, target = torch.randn(3, 5, 40).to(device).requires_grad_(), torch.randint(40, (3, 5)).to(device)
    found = ottava.parallel_cross_entropy(logits.chunk(2, 2)[rank], target, 0.1, False, dist.group.WORLD)
    expected = F.cross_entropy(logits.mT, target, reduction="none", label_smoothing=0.1)
    own, exact = (torch.autograd.grad(y, logits, noise_like(y))[0] for y in (found, expected))
    assert distance(found, expected) < 1e-5 and distance(summed(own), exact) < 1e-5


def gathered_in_fp8(rank, device):
    """The shards cut through blocks. A weight that trains is followed by a frozen one that is stored in FP8."""
    for recipe in (CURRENT, Float8BlockScaling()):
        model = torch.nn.Sequential(*(ottava.Linear(144, 144, params_dtype=BF16, device=device) for _ in range(2)))
        model[1].requires_grad_(False)
        x = torch.randn(32, 144).to(device, BF16)
        expected = on_one_rank(model, x, recipe)
        with ottava.quantized_model_init(recipe=recipe):
            frozen = ottava.Linear(144, 144, params_dtype=BF16, device=device).requires_grad_(False)
        frozen.load_state_dict(model[1].state_dict())
        model[1] = frozen
        ottava.gather_in_fp8(model[0], recipe)
        for module in (*model, model):
            fully_shard(module, mesh=dist.init_device_mesh(device.type, (2,)), reshard_after_forward=True)
        for _ in range(2):
            assert_as_accurate(results(model, x, noise_like(x), recipe), *expected)


def converted_with_dtensor(rank, device, state):
    model, given = pickle.loads(state).to(device, BF16), language_models.batch(device=device)
    exact = language_models.step(copy.deepcopy(model), given)
    language_models.convert(model)
    with ottava.autocast(recipe=ottava.recipe.Float8TokenScaling(), emulate=True):
        alone = language_models.step(copy.deepcopy(model), given)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0], dist.init_device_mesh(device.type, (2,)), plan)
    found = whole(language_models.step(model, given))
    assert_as_accurate(found, alone, exact)


def expert_parallel(rank, device):
    """Each rank holds one expert, and has tokens of its own. All of them choose the first expert."""
    both, module = (experts.build(device, BF16, (count, 32, 16)) for count in (2, 1))
    module.load_state_dict({name: p[rank : rank + 1] for name, p in both.named_parameters()})
    x, sent, received = torch.randn(24, 32).to(device, BF16), [12, 0], [12 * (rank == 0)] * 2

    def routing(tokens):
        return {"experts": x.new_zeros(tokens, 1, dtype=torch.long), "weights": x.new_ones(tokens, 1)}

    def exchange(rows, sent, received):
        return all_to_all_single(rows.new_empty(sum(received), 32), rows, received, sent)

    alone, exact = on_one_rank(both, x, CURRENT, **routing(24))
    with ottava.autocast(recipe=CURRENT):
        rows = module(exchange(x.requires_grad_().chunk(2)[rank], sent, received), **routing(sum(received)))
    (y := exchange(rows, received, sent)).backward(noise_like(x).chunk(2)[rank])
    found = {"y": y.detach(), "x": x.grad.chunk(2)[rank]} | {name: p.grad for name, p in module.named_parameters()}
    assert_as_accurate({name: joined(value) for name, value in found.items()}, alone, exact)


def everything(rank, device, state):
    launched = importlib.import_module("harness.ragged").note_launches(pytest.MonkeyPatch())
    converted = partial(converted_with_dtensor, state=state)
    for scheme in (tensor_parallel, context_parallel, shared_classes, gathered_in_fp8, expert_parallel, converted):
        launched.clear()
        scheme(rank, device)
        assert launched, scheme


@pytest.mark.slow
def test_two_ranks_are_as_accurate_as_one(causal_lm):
    on_ranks_with_kernels(2, everything, pickle.dumps(causal_lm(num_hidden_layers=1)))
