"""A converted model under `parallelize_module`, alone and with FSDP2, against one rank."""

import pickle
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import ottava
from harness import EXAMPLES
from harness.language_models import batch, convert, step, worst
from harness.ranks import on_ranks, whole


def parallelized(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")} | {"mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def llama(rank, state, folder):
    mesh, given = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), batch("padded")
    expected = step(pickle.loads(state), given)
    first, second = pickle.loads(state), parallelized(pickle.loads(state), mesh["tp"])
    assert convert(first).share == convert(second).share > 0.8
    for module in (*parallelized(first, mesh["tp"]).model.layers, first):
        fully_shard(module, mesh=mesh["dp"])
    with ottava.autocast(enabled=False):
        assert all(worst(whole(step(model, given)), expected) < 1e-4 for model in (first, second))
    in_fp8 = whole(step(first, given))
    assert 0.02 < worst(in_fp8, expected) < 0.4 and worst(whole(step(second, given)), in_fp8) < 1e-5

    dcp.save(first.state_dict(), checkpoint_id=folder)
    for parameter in second.parameters():
        parameter.detach().zero_()
    dcp.load(loaded := second.state_dict(), checkpoint_id=folder)
    second.load_state_dict(loaded)
    assert worst(whole(step(second, given)), in_fp8) < 1e-5
    third, fourth = pickle.loads(state), pickle.loads(state)
    for model, in_fp8 in ((third, True), (fourth, False)):
        convert(model, recipe=ottava.recipe.Float8CurrentScaling(use_power_2_scales=True), fp8_all_gather=in_fp8)
        fully_shard(parallelized(model, mesh["tp"]), mesh=mesh["dp"], reshard_after_forward=True)
    assert worst(*(whole(step(model, given)) for model in (third, fourth))) < 1e-5
    sequence_parallel(dist.init_device_mesh("cpu", (4,)), rank)
    before, *_, after = runpy.run_path(EXAMPLES / "train_fsdp2.py")["train"](tp=2, steps=3, device="cpu")
    assert after < before - 0.1


def sequence_parallel(mesh, rank):
    """The norm and the last layer work on shares of the sequence."""
    layers = torch.nn.RMSNorm(32), torch.nn.Linear(32, 64), torch.nn.Linear(64, 32), torch.nn.Linear(32, 16)
    original = torch.nn.Sequential(*layers)
    model, x = pickle.loads(pickle.dumps(original)), torch.randn(2, 8, 32)
    convert(model, include=["*", "3"])
    plan = SequenceParallel(), ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    parallelize_module(model, mesh, dict(zip("0123", (*plan, SequenceParallel(use_local_output=True)), strict=True)))
    (y := original(x)).square().sum().backward()
    with ottava.autocast(enabled=False):
        (part := model(x.chunk(4, 1)[rank])).square().sum().backward()
    torch.testing.assert_close(part, y.chunk(4, 1)[rank])
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in original.parameters()]
    )
    model(x.chunk(4, 1)[rank])
    assert all(layer.fp8 for layer in list(model)[1:])


@pytest.mark.slow
def test_in_either_order_and_on_a_2d_mesh(causal_lm, tmp_path):
    on_ranks(4, llama, pickle.dumps(causal_lm(attention_bias=True, mlp_bias=True)), tmp_path)
