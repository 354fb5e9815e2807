"""Transformer Engine's `ops`, which give the results of the modules that run the same blocks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ottava
from harness.compare import distance
from harness.modules import assert_equal, build, region
from harness.ranks import on_ranks
from ottava import ops
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops.reference import activations
from ottava._scaling.extra_state import SavedScales, encode

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


def mlp_ops(**options):
    first, second = ops.Linear(64, 192, **options), ops.Linear(96, 64, **options)
    return [ops.RMSNorm(64, **options), first, ops.SwiGLU(), second]


def results(run, module, x):
    y = run(x := x.detach().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], y.detach())


@pytest.mark.parametrize("mode", ["plain", "delayed", "block-lean"])
def test_an_mlp_with_a_residual_is_one_block_with_the_bits_of_the_module(device, mode):
    module = build("LayerNormMLP", device=device, dtype=torch.bfloat16, activation="swiglu", normalization="RMSNorm")
    sequence = ops.Sequential(ops.MakeExtraOutput(), *mlp_ops(dtype=torch.bfloat16))
    for own, theirs in zip(sequence.parameters(), module.parameters(), strict=True):
        own.data.copy_(theirs)
    added = ops.Sequential(ops.Identity(), ops.AddExtraInput())
    for _ in range(2):
        x, fp8 = torch.randn(5, 3, 64, device=device).bfloat16(), region(mode, device)
        found = results(fp8(lambda x: added(*sequence(x))), sequence, x)
        assert_equal(found, results(fp8(lambda x: module(x) + x), module, x))
    assert sequence[2].basic_ops[0].fp8 == (mode != "plain")


def test_a_hook_keeps_an_operation_apart(device):
    sequence, seen = ops.Sequential(*mlp_ops(), torch.nn.Tanh()), []
    fused = results(sequence, sequence, x := torch.randn(5, 64, device=device))
    for operation in (sequence[0], sequence[1].basic_ops[1], sequence[2]):
        operation.register_forward_hook(lambda module, args, y: seen.append(y.shape[1]))
    assert max(map(distance, results(sequence, sequence, x), fused)) < 1e-5 and seen == [64, 192, 96]


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.endswith("LU")])
def test_an_activation_on_its_own(kernel_device, name):
    x, f = torch.randn(2, 5, 70, device=kernel_device) * 4, ACTIVATIONS[name.lower().replace("clamped", "clamped_")]
    operation = getattr(ops, name)()
    expected = results(lambda x: activations.apply(f, x.flatten(0, 1)).unflatten(0, (2, 5)), operation, x)
    assert max(map(distance, results(operation, operation, x), expected)) < 1e-5


def test_the_small_operations():
    x = torch.randn(6, 4)
    sequence = ops.Sequential(ops.Reshape([3, -1]), ops.L2Normalization(), ops.ConstantScale(2.0), ops.Dropout(1.0))
    assert not sequence(x).any() and distance(sequence.eval()(x), 2 * F.normalize(x.view(3, 8))) < 1e-5
    assert ops.Sequential(ops.AddExtraInput(in_place=True))(x, total := torch.ones(6, 4)) is total and torch.equal(
        total, x + 1
    )
    with pytest.raises(ValueError, match="take 0 extra inputs, not 1"):
        sequence(x, x)


def test_the_keys_and_the_scales_of_transformer_engine_load():
    layer = ops.Linear(16, 16, device="cpu")
    assert list(layer.state_dict()) == [
        f"basic_ops.{key}" for key in ("0.weight", "0._extra_state", "1.bias", "1._extra_state")
    ]
    saved = SavedScales(torch.tensor([2.0, 3.0]), torch.ones(4, 2), torch.tensor([5.0]), torch.ones(4, 1))
    ottava.load_checkpoint(layer, layer.state_dict() | {"basic_ops.0._extra_state": encode(saved)})
    assert [layer.basic_ops[0].fp8_meta[f"scaling_{x}"].scale.tolist() for x in ("fwd", "bwd")] == [[2, 3, 1], [5, 1]]


def tensor_parallel(rank):
    """Both ways of writing a sharded MLP: with the collectives inside the linear layers, and as operations."""
    whole, x = (
        ops.Sequential(ops.Linear(32, 64, device="cpu"), ops.GELU(), ops.Linear(64, 32, device="cpu")),
        torch.randn(8, 32),
    )
    for bias in (whole[0].bias, whole[2].bias):
        bias.data.normal_()
    y, grad, weight_grad, *_ = results(whole, whole, x)
    for sequence in (False, True):
        options = {"sequence_parallel": sequence, "device": "cpu"}
        column, row = (
            ops.Linear(*n, tensor_parallel_mode=m, **options) for n, m in (((32, 64), "column"), ((64, 32), "row"))
        )
        assert column.bias.tensor_model_parallel and getattr(row.bias, "sequence_parallel", False) == sequence
        own = (
            whole[0].weight.chunk(2)[rank],
            whole[0].bias.chunk(2)[rank],
            whole[2].weight.chunk(2, 1)[rank],
            whole[2].bias,
        )
        for parameter, values in zip((*column.parameters(), *row.parameters()), own, strict=True):
            parameter.data.copy_(values)
        plain = [ops.Linear(32, 32, device="cpu"), ops.BasicLinear(32, 32, device="cpu")]
        plain[0].load_state_dict(column.state_dict())
        plain[1].weight = row.weight
        ends = (ops.ReduceScatter() if sequence else ops.AllReduce(dist.group.WORLD)), row.basic_ops[1]
        start = (ops.AllGather(), plain[0]) if sequence else (column,)
        for parts in ((column, ops.GELU(), row), (*start, ops.GELU(), plain[1], *ends)):
            mine, sharded = (
                slice(4 * rank, 4 * rank + 4) if sequence else slice(None),
                copy.deepcopy(ops.Sequential(*parts)),
            )
            expected = y[mine], grad[mine], weight_grad.chunk(2)[rank]
            torch.testing.assert_close(results(sharded, sharded, x[mine])[:3], expected)


@pytest.mark.slow
def test_tensor_parallelism():
    on_ranks(2, tensor_parallel)


def test_the_weight_of_a_linear_can_be_tied():
    first, second = ottava.ops.Linear(16, 16), ottava.ops.Linear(16, 16)
    second.weight = first.weight
    assert second.basic_ops[0].weight is first.basic_ops[0].weight
