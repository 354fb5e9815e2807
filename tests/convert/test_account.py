"""The share of a model's work that `convert` reports, and models whose weights are sharded or merged into."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ottava
from harness.modules import gap
from harness.ranks import from_all_ranks, on_ranks


def convert(model, **options):
    return ottava.convert(model, min_features=16, **options)


def test_the_share_counts_the_head_and_the_experts_that_a_token_visits(causal_lm):
    model = causal_lm("mixtral", num_local_experts=8, num_experts_per_tok=2)
    account = convert(model, exclude="layers.1.mlp")
    attention, experts, router, head = 2 * 64 * (64 + 32), 2 * 3 * 64 * 128, 8 * 64, 96 * 64
    assert account.share == pytest.approx((2 * attention + experts) / (2 * (attention + experts + router) + head))
    assert "excluded" in account.left["model.layers.1.mlp.experts"]
    assert "3-D weights" in convert(nn.ParameterDict({"stack": torch.zeros(2, 16, 16)})).left[""]
    assert f"FP8 covers {account.share:.0%} of" in repr(account)


def test_other_matrices_are_listed():
    model = nn.ModuleDict({"conv": nn.Conv1d(16, 16, 3), "attention": nn.MultiheadAttention(16, 2)})
    account = convert(model)
    assert account.left["conv"] == "a convolution"
    assert "in_proj_weight" in account.left["attention"]


def partitioned(model):
    """Does what ZeRO-3 does: each parameter is empty, except during its own module's forward and backward."""
    values = {parameter: parameter.data for parameter in model.parameters()}

    def gather(module, *_):
        for parameter in module.parameters(False):
            parameter.data = values[parameter].clone()

    def release(module, *_):
        for parameter in module.parameters(False):
            parameter.data = values[parameter].new_empty(0)

    for parameter in values:
        parameter.ds_shape = parameter.shape
    for module in (module for module in model.modules() if list(module.parameters(False))):
        module.register_forward_pre_hook(gather), module.register_full_backward_pre_hook(gather)
        module.register_forward_hook(release), release(module)
    return model


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_model_that_zero_3_has_partitioned(causal_lm, device):
    plain, tokens = causal_lm(device=device), torch.randint(1, 96, (2, 40), device=device)
    model = partitioned(copy.deepcopy(plain))
    with pytest.raises(ValueError, match="is sharded"):
        convert(model, fp8_weights=True)
    assert convert(model).share == convert(copy.deepcopy(plain)).share
    for each in (model, plain):
        each(tokens, labels=tokens).loss.backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, plain))
    assert 0.01 < gap(ours, theirs) / theirs.norm() < 0.3


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_a_small_adapter_is_not_merged_into_fp8_weights(causal_lm, dora, safe_merge):
    peft, model = pytest.importorskip("peft"), causal_lm()
    convert(model, fp8_weights=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=dora))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    nn.init.normal_(layer.lora_B["default"].weight, std=1e-3)
    before = layer.base_layer.weight.float().clone()
    with pytest.raises(RuntimeError, match="stored in FP8"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(layer.base_layer.weight.float(), before)


def shard_and_broadcast(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32)))
    convert(model.requires_grad_(False), fp8_weights=True)
    weight = model[0][0].weight
    dist.broadcast(weight, 0)
    assert torch.equal(*from_all_ranks(weight.dequantize()))
    with pytest.raises(NotImplementedError, match="cannot be sharded"):
        fully_shard(model.requires_grad_(), mesh=dist.init_device_mesh("cpu", (2,)))
    assert model[0][0].weight.element_size() == 1


@pytest.mark.slow
def test_fp8_weights_are_broadcast_and_never_widened_by_sharding():
    on_ranks(2, shard_and_broadcast)
