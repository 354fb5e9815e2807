"""Tensor and sequence parallelism, against one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ottava
from harness.modules import LLAMA, angles, arguments, assert_equal, build, gap, never_replay, noise_like, region, step
from harness.ranks import counting_bytes, from_all_ranks, on_ranks, on_ranks_with_kernels
from ottava._blocks.comm import TensorParallel

pytestmark = pytest.mark.slow

MODE = {"set_parallel_mode": True}
CASES = [
    ("Linear", {}, {"parallel_mode": "column"}),
    ("Linear", {"parameters_split": {"a": 32, "b": 64}}, {"parallel_mode": "row"}),
    ("LayerNormLinear", {}, {"parallel_mode": "column"}),
    ("LayerNormMLP", {"activation": "swiglu"}, MODE),
    ("MultiheadAttention", {"softmax_type": "learnable", "input_layernorm": True}, MODE),
    ("TransformerLayer", {"qk_norm_type": "RMSNorm", "apply_residual_connection_post_layernorm": True}, MODE),
    ("TransformerLayer", {"layer_type": "decoder", "output_layernorm": True, "fuse_qkv_params": True}, MODE),
    ("TransformerLayer", LLAMA, MODE),
]


def shard_of(whole, like, name, options, group):
    """Each shard of a gated fc1 has two halves of its own."""
    if not getattr(like, "tensor_model_parallel", False):
        return whole
    halves = 2 if "fc1" in name and options.get("activation") == "swiglu" else 1
    dim, rank = like.partition_dim, dist.get_rank(group)
    return torch.cat([half.chunk(dist.get_world_size(group), dim)[rank] for half in whole.chunk(halves)])


def sharded_copy(module, kind, options, group, **parallel):
    device = next(module.parameters()).device
    ours = getattr(ottava, kind)(**arguments(kind) | options | parallel, device=device)
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            parameter.copy_(shard_of(module.get_parameter(name), parameter, name, options, group))
    return ours


def compare(rank, kind, options, parallel, sequence, mode, compiled=False):
    group, module, x = dist.group.WORLD, build(kind, **options), torch.randn(12, 4, 64)
    call = {"rotary_pos_emb": angles(12, 16)} if options is LLAMA else {}
    call |= {"encoder_output": torch.randn(6, 4, 64)} if options.get("layer_type") else {}
    exact, theirs = (step(module, x, each, **call) for each in ("plain", mode))
    ours = sharded_copy(module, kind, options, group, tp_size=2, sequence_parallel=sequence, **parallel)
    ours.set_tensor_parallel_group(group)

    def share(tensor, side):
        by_features = parallel.get("parallel_mode") == side
        return tensor.chunk(2, -1 if by_features else 0)[rank] if by_features or sequence else tensor

    if "encoder_output" in call:
        call["encoder_output"] = share(call["encoder_output"], "row")
    own = share(x, "row").clone().requires_grad_()
    with region(mode):
        y = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(own, **call)
    y.backward(share(noise_like(exact["output"]), "column"))
    pairs = {"output": (y, lambda t: share(t, "column")), "input": (own.grad, lambda t: share(t, "row"))}
    for name, p in ours.named_parameters():
        if getattr(p, "sequence_parallel", False):
            dist.all_reduce(p.grad)
        if not name.endswith(("query_bias", "key_bias", "value_bias")):
            pairs[name] = p.grad, lambda t, p=p, name=name: shard_of(t, p, name, options, group)
    for name, (found, part) in pairs.items():
        allowed = 2.5 * gap(theirs[name], exact[name]) + 1e-5 * exact[name].norm()
        assert gap(found, part(exact[name])) <= allowed, (kind, options, sequence, mode, name)


def every_case(rank):
    for case, sequence, mode in itertools.product(CASES, (False, True), ("plain", "delayed", "block")):
        compare(rank, *case, sequence, mode)
    for case in CASES[1:3]:
        compare(rank, *case, True, "plain", compiled=True)


def test_every_module_matches_one_process():
    on_ranks(2, every_case)


def in_fp8(rank, device):
    """Rank 0 has only zeros. From the third step on, the launches and the collectives are replayed."""
    options = {"tp_group": dist.group.WORLD, "sequence_parallel": True, "params_dtype": torch.bfloat16}
    module = ottava.LayerNormMLP(32, 64, bias=False, device=device, **options, **MODE)
    x = (torch.randn(4, 2, 32) * rank).to(device, torch.bfloat16).requires_grad_()

    def results(module, mode):
        with region(mode, device):
            y = module(x)
        return y, torch.autograd.grad(y, [x, *module.parameters()], x * 1e-6)

    for mode, steps in (("current", 5), ("delayed", 2)):
        ours, widened = copy.deepcopy(module), copy.deepcopy(module)
        for _ in range(steps):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(TensorParallel, "gathers_in_fp8", lambda *_: False)
                never_replay(patch)
                expected = results(widened, mode)
            assert_equal(results(ours, mode), expected)
    for mode, sent in (("plain", {"all_gather": 2 * x.nbytes}), ("current", {"all_gather": x.nbytes, "all_reduce": 8})):
        with counting_bytes() as counts:
            results(module, mode)
        assert counts == sent | {"reduce_scatter": 2 * 2 * x.nbytes}, counts


def test_tokens_are_gathered_in_fp8_with_the_same_results():
    on_ranks_with_kernels(2, in_fp8)


def on_a_mesh(rank):
    mesh, options = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), {"fuse_qkv_params": True}
    group, module, x = mesh["tp"].get_group(), build("TransformerLayer", **options), torch.randn(12, 4, 64)
    ours = sharded_copy(module, "TransformerLayer", options, group, tp_group=group, sequence_parallel=True, **MODE)
    marks = dict(ours.named_parameters())  # FSDP replaces them.
    fully_shard(ours, mesh=mesh["dp"])
    for mode in ("plain", "delayed", "delayed"):
        exact, theirs = step(module, x), step(module, x, mode)
        ours.zero_grad()
        with region(mode):
            y = ours(x.chunk(2, 1)[rank // 2].chunk(2)[rank % 2])
        y.backward(2 * noise_like(x).chunk(2, 1)[rank // 2].chunk(2)[rank % 2])
        for name, parameter in ours.named_parameters():
            grad = parameter.grad.full_tensor()
            if getattr(marks[name], "sequence_parallel", False):
                dist.all_reduce(grad, group=group)
            allowed = 2.5 * gap(theirs[name], exact[name]) + 1e-5 * exact[name].norm()
            assert gap(grad, shard_of(exact[name], marks[name], name, options, group)) <= allowed, name


def test_with_fsdp_on_a_two_dimensional_mesh():
    on_ranks(4, on_a_mesh)


def with_a_tracker(rank):
    tracker = ottava.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 100 + rank)
    parallel = {"tp_group": dist.group.WORLD, "get_rng_state_tracker": lambda: tracker}
    layer = ottava.TransformerLayer(32, 64, 4, attention_dropout=0.5, **parallel, **MODE)
    x = torch.randn(8, 2, 32, device="cpu").to(layer.layernorm_mlp.fc1_weight)
    first, second = from_all_ranks(layer.layernorm_mlp.fc1_weight.detach().cpu())
    assert not torch.equal(first, second)
    grads, states = [], tracker.get_states()
    for run in (layer, lambda x: ottava.checkpoint(layer, x, get_rng_state_tracker=lambda: tracker)):
        tracker.set_states(states), torch.manual_seed(1)
        y = run(x)
        assert_equal(*from_all_ranks(y.detach().cpu()))
        assert not torch.equal(*(given["model-parallel-rng"] for given in (states, tracker.get_states())))
        grads.append(torch.autograd.grad(y.square().sum(), list(layer.parameters())))
    assert_equal(*grads)


def test_a_tracker_gives_each_rank_its_own_weights_and_attention_dropout():
    on_ranks(2, with_a_tracker)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ottava.Linear(16, 18, tp_size=4, parallel_mode="column"), ValueError, r"out_features \(18\)"),
        (lambda: ottava.TransformerLayer(48, 64, 6, 3, tp_size=2, **MODE), ValueError, r"num_gqa_groups \(3\)"),
        (lambda: ottava.LayerNormLinear(16, 16, tp_size=2, parallel_mode="row"), ValueError, "whole input"),
        (lambda: build("LayerNormMLP", tp_size=2, **MODE)(torch.ones(2, 64)), RuntimeError, "needs tp_group"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_marks_follow_new_parameters():
    def marks(module):
        return [{key: value for key, value in vars(p).items() if key[0] != "_"} for p in module.parameters()]

    options = {"tp_size": 2, "sequence_parallel": True, "qk_norm_type": "RMSNorm", "output_layernorm": True}
    layer = ottava.TransformerLayer(32, 64, 4, device="meta", **options, **MODE)
    expected = marks(layer)
    assert all(expected)
    assert marks(layer.to_empty(device="cpu")) == marks(copy.deepcopy(layer)) == expected
    layer.load_state_dict(layer.state_dict(), assign=True)
    assert marks(layer) == expected
