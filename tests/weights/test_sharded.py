"""Weights that FSDP2 gathers in FP8, against one rank that stores the same weights in FP8."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ottava
from harness.language_models import batch, convert, paths, step, worst
from harness.modules import assert_equal
from harness.ranks import counting_bytes, on_ranks, whole
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
CURRENT, BLOCKS = Float8CurrentScaling(use_power_2_scales=True), Float8BlockScaling()


def sharded(model, *inner, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*inner, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
    return model


class Native(nn.Module):
    """Three ranks get uneven shards, which cut through blocks. The last gets none of the two experts."""

    def __init__(self):
        super().__init__()
        self.linear, self.experts = ottava.Linear(128, 272, device="cpu"), ottava.Experts(2, 128, 128, device="cpu")
        self.mlp = ottava.LayerNormMLP(272, 80, device="cpu")

    def forward(self, x):
        chosen = torch.arange(len(x))[:, None] % 2
        return self.mlp(self.linear(self.experts(x, chosen, torch.full((len(x), 1), 9.0))))


def trained(model, recipe, optimizer):
    """The results and the gradients of two steps. The gradients' mean over three ranks is rounded."""
    results, x = {}, torch.randn(80, 128, generator=torch.Generator().manual_seed(1))
    for number in range(2):
        with ottava.autocast(recipe=recipe):
            results[number] = y = model(x)
        y.square().sum().backward()
        results |= whole({f"{name} {number}": p.grad for name, p in model.named_parameters()})
        for p in model.parameters():
            p.grad = p.grad.sign()
        optimizer.step()
        optimizer.zero_grad()
    return results


def own_modules_train_as_on_one_rank():
    for recipe, kind in ((CURRENT, torch.optim.AdamW), (BLOCKS, ottava.optimizers.FusedAdam)):
        alone = Native()
        ottava.gather_in_fp8(model := copy.deepcopy(alone), recipe)
        with pytest.raises(ValueError, match="call fully_shard on it"):
            ottava.distributed.prepare_te_modules_for_fsdp(model)
        ottava.distributed.prepare_te_modules_for_fsdp(sharded(model, model.mlp))
        found, expected = (trained(each, recipe, kind(each.parameters(), 0.01)) for each in (model, alone))
        assert worst(found, expected) < 1e-6
        assert all(type(x.to_local()) is torch.Tensor for name, x in model.state_dict().items() if "weight" in name)


def half_the_bytes_are_sent():
    sent, policy = [], MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for in_fp8 in (False, True):
        with torch.device("meta"):
            layer = ottava.Linear(64, 96, bias=False)
        if in_fp8:
            ottava.gather_in_fp8(layer)
        sharded(layer, mp_policy=policy).to_empty(device="cpu").reset_parameters()
        layer.load_state_dict(layer.state_dict(), assign=True)
        with counting_bytes() as counts, ottava.autocast(recipe=CURRENT):
            layer(torch.ones(80, 64, requires_grad=True)).sum().backward()
        sent.append(counts)
    each = 32 * 64  # The weights of one rank. It sends them for the forward pass, and again for backward.
    assert sent[0] == {"all_gather": 2 * 2 * each, "reduce_scatter": 2 * 3 * each}, sent
    assert sent[1] == dict(sent[0]) | {"all_gather": 2 * each, "all_reduce": 2 * 4}, sent


def a_converted_model_stays_fused(state):
    alone, model = pickle.loads(state), pickle.loads(state)
    convert(alone, fp8_weights=True)
    assert "gathers the converted weights in FP8" in str(convert(model, fp8_all_gather=True))
    sharded(model, *model.model.layers)
    assert worst(whole(step(model, batch())), step(alone, batch())) < 1e-6
    assert {path for path, _ in paths(model)} == {"blocks"}


def frozen_weights_shard_as_they_are(state, folder):
    import peft

    def adapted(recipe, seed):
        convert(model := pickle.loads(state), fp8_weights=True, recipe=recipe)
        for weight in model.parameters():
            weight.data.copy_(weight * 3**seed)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    for recipe in (None, BLOCKS):
        alone, model, other = adapted(recipe, 0), adapted(recipe, 0), adapted(recipe, 1)
        for each in (model, other):
            sharded(each, *each.model.model.layers)
        shard = model.model.model.layers[0].mlp.up_proj.weight
        assert shard.to_local().held.itemsize == shard.to_local().element_size() == 1
        with pytest.raises(RuntimeError, match="only FSDP's gather can use it"):
            shard.norm()
        dcp.save(get_model_state_dict(model), checkpoint_id=folder)
        dcp.load(loaded := get_model_state_dict(other), checkpoint_id=folder)
        set_model_state_dict(other, loaded)
        expected = step(alone, batch())
        assert all(worst(whole(step(each, batch())), expected) < 1e-6 for each in (model, other))
    with pytest.raises(ValueError, match="Load any other form before fully_shard"):
        model.load_state_dict(ottava.export_state_dict(alone))
    with pytest.raises(ValueError, match="cannot be exported once they are sharded"):
        ottava.export_state_dict(model)


def frozen_weights_are_saved_and_loaded_truly(state, folder):
    convert(model := pickle.loads(state).requires_grad_(False), fp8_weights=True)
    expected = ottava.export_state_dict(model)
    saved = get_model_state_dict(sharded(model))
    with pytest.raises(ValueError, match="is no power of two"):
        model.load_state_dict({key: x * 3 if key.endswith("_scale_inv") else x for key, x in saved.items()})
    with pytest.raises(ValueError, match="is sharded"):
        model.save_pretrained(folder)
    gathered = {key: x.view(torch.uint8) if x.itemsize == 1 else x for key, x in saved.items()}
    model.save_pretrained(folder, state_dict={key: x.view(saved[key].dtype) for key, x in whole(gathered).items()})
    dist.barrier()
    ottava.load_checkpoint(loaded := pickle.loads(state), folder)
    assert_equal(loaded.state_dict(), expected)

    with ottava.quantized_model_init():
        alone = Native().requires_grad_(False)
    x = torch.randn(80, 128)
    assert_equal(sharded(copy.deepcopy(alone))(x), alone(x))


def everything(rank, state, folder):
    own_modules_train_as_on_one_rank()
    half_the_bytes_are_sent()
    a_converted_model_stays_fused(state)
    frozen_weights_shard_as_they_are(state, folder / "shards")
    frozen_weights_are_saved_and_loaded_truly(state, folder / "whole")


@pytest.mark.slow
def test_on_three_ranks(causal_lm, tmp_path):
    on_ranks(3, everything, pickle.dumps(causal_lm()), tmp_path)


def test_until_it_is_sharded_such_a_model_is_the_same(device):
    plain = ottava.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, device="cpu")
    ottava.gather_in_fp8(model := copy.deepcopy(plain))
    models = [pickle.loads(pickle.dumps(each)).to(device, torch.bfloat16) for each in (plain, copy.deepcopy(model))]
    x = torch.randn(5, 2, 32).to(device, torch.bfloat16)
    for each in models:
        with ottava.autocast():
            each(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_equal(*(each.state_dict() for each in models))


def test_what_is_left_in_high_precision():
    model = nn.Sequential(nn.Embedding(32, 32), ottava.Linear(32, 32), ottava.GroupedLinear(2, 32, 32)).cpu()
    model[1].weight = model[0].weight
    left = ottava.gather_in_fp8(model, BLOCKS)
    assert left.keys() == {"1", "2"} and "tied" in left["1"] and "multiple of 128" in left["2"]
