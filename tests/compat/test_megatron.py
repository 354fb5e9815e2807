"""The real Megatron-Core, unchanged, on two ranks that take Ottava for Transformer Engine."""

import importlib.util
import itertools
import json
import runpy
import shutil

import pytest
import torch

import ottava
from harness import EXAMPLES, megatron, te_megatron
from harness.megatron import build, load, save, train
from harness.ranks import from_all_ranks, on_ranks, on_ranks_with_kernels

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")]
TP, PP, CP, EP = (
    {f"{kind}_parallel_size": 2} for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MOE = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 32,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
}
FUSED_MOE = {"moe_permute_fusion": True, "moe_router_fusion": True}
LATENT_ATTENTION = (
    {"multi_latent_attention": True, "q_lora_rank": 32, "kv_lora_rank": 32, "num_query_groups": 4, "qk_layernorm": True}
    | {"qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16}
    | {"rope_type": "rope", "apply_rope_fusion": False, "add_bias_linear": False}
)
TE_LOSS = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def fp8(recipe):
    return {"bf16": True, "fp8": "e4m3" if recipe in ("blockwise", "mxfp8") else "hybrid", "fp8_recipe": recipe}


DENSE_VARIANTS = {
    "tensor": {"parallel": TP, "fuse_wgrad": True} | TE_LOSS,
    "sequence": {"parallel": TP, "sequence_parallel": True} | selective("core_attn", "layernorm", "mlp"),
    "fusible operations": {"parallel": TP, "sequence_parallel": True, "use_te_op_fuser": True},
    "pipeline": {"parallel": PP, "use_te_activation_func": True} | FULL,
    "offload": {"cpu_offloading": True, "cpu_offloading_num_layers": 1, "cpu_offloading_weights": False},
    "context": {"parallel": CP, "distributed_optimizer": True},
}
MOE_VARIANTS = {
    "expert": {"parallel": EP, "fuse_wgrad": True} | FUSED_MOE,
    "experts one by one": {"parallel": TP, "sequence_parallel": True, "moe_grouped_gemm": False},
    "expert tensor": {"parallel": TP, "sequence_parallel": True} | selective("moe_act", "layernorm"),
}


def matches_one_rank(folder, model, variants):
    """Each variant loads a model in which both ranks do all the work, and must then train as that does."""
    save(alone := build(**model), folder)
    expected = train(alone, range(3))
    for name, options in variants.items():
        found = train(load(build(**model | options), folder), range(3))
        torch.testing.assert_close(found, expected, rtol=2e-4, atol=0, msg=lambda text, name=name: f"{name}: {text}")
    return expected


def resumes_exactly(folder, start, expected, **options):
    """A run in FP8 stays near the one in FP32, and goes on from its checkpoint with the same bits."""
    run = load(build(**options), start)
    before = train(run, range(2))
    from megatron.core.fp8_utils import get_fp8_context

    with get_fp8_context(run.model.config):  # It shares the last step's gradient amaxes.
        pass
    save(run, folder, with_optimizer=True)
    after = train(run, range(2, 4))
    assert 1e-4 < (torch.cat((before, after))[:3] / expected - 1).abs().max() < 0.05, (before, after, expected)
    assert {row.precision for row in ottava.report(run.model).rows} <= {"E4M3", "E5M2"}
    assert torch.equal(train(load(build(**options), folder, with_optimizer=True), range(2, 4)), after), options


def everything(rank, folder):
    megatron.start()
    expected = matches_one_rank(dense := folder / "dense", {"qk_layernorm": True}, DENSE_VARIANTS)
    shared = {"qk_layernorm": True, "distributed_optimizer": True}
    resumes_exactly(folder / "1", dense, expected, parallel=TP, sequence_parallel=True, **shared, **fp8("delayed"))
    lean = {"use_precision_aware_optimizer": True, "exp_avg_dtype": torch.bfloat16, "store_param_remainders": False}
    resumes_exactly(folder / "2", dense, expected, parallel=PP, optimizer=lean, **shared, **fp8("tensorwise"), **FULL)
    expected = matches_one_rank(moe := folder / "moe", MOE, MOE_VARIANTS)
    resumes_exactly(folder / "3", moe, expected, parallel=EP, **MOE, **fp8("delayed"), **selective("moe"))
    resumes_exactly(folder / "4", moe, expected, **MOE, **FUSED_MOE, **fp8("blockwise"), **selective("moe_act"))
    for options, limit in ((fp8("mxfp8"), 0.05), ({"bf16": True, "fp4": "e2m1"}, 0.2)):
        run = load(build(**MOE, **options), moe)
        assert 1e-4 < (train(run, range(3)) / expected - 1).abs().max() < limit
        assert {row.precision for row in ottava.report(run.model).rows} == {"E2M1" if "fp4" in options else "E4M3"}
    for option, recipe in (("fp8_param", fp8("delayed")), ("fp4_param", {"bf16": True, "fp4": "e2m1"})):
        with pytest.raises(NotImplementedError, match=f"turn {option} off"):
            build(**{option: True}, **recipe)
    importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()
    first, *_, last = runpy.run_path(EXAMPLES / "train_megatron.py")["train"](tp=2, steps=3)
    assert last < first - 0.1


def test_each_kind_of_parallelism_matches_one_rank_and_fp8_resumes_exactly(tmp_path):
    on_ranks(2, everything, tmp_path)


def less_common_options(rank, folder):
    megatron.start()
    sequence = {"parallel": TP, "sequence_parallel": True}
    dropping = sequence | {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    plain, *recomputed = (train(build(**dropping | x), range(2)) for x in ({}, FULL, selective("core_attn")))
    torch.testing.assert_close(recomputed, [plain, plain], rtol=1e-5, atol=0)

    matches_one_rank(folder / "latent", LATENT_ATTENTION, {"duplicated weights": sequence})
    build(**LATENT_ATTENTION, cache_mla_latents=True).model.decoder.layers[0].self_attention.prepare_for_absorption()
    overlapped = {"overlapped": sequence | {"moe_shared_expert_overlap": True}}
    matches_one_rank(folder / "shared", MOE | {"moe_shared_expert_intermediate_size": 32}, overlapped)

    run = build(parallel=EP, **MOE | {"moe_grouped_gemm": False}, **fp8("delayed"))
    expert = run.model.decoder.layers[0].mlp.experts.local_experts[0].linear_fc1
    expert.weight.data.mul_(100**rank)
    run.optimizer.reload_model_params()
    train(run, range(2))
    first, second = from_all_ranks(expert.fp8_meta["scaling_fwd"].scale[1].item())
    assert first > 50 * second


def test_dropout_under_recompute_latent_attention_and_experts_outside_groups(tmp_path):
    on_ranks(2, less_common_options, tmp_path)


def with_its_own_fsdp(rank):
    megatron.start()
    # With five layers, a double buffer gathers some of them at another address for backward.
    options = {"num_layers": 5, "distributed_optimizer": True, "fuse_wgrad": True}
    expected = train(build(**options), range(2))
    for strategy in ("optim_grads", "optim_grads_params"):
        torch.testing.assert_close(train(build(**options, fsdp=strategy), range(2)), expected, rtol=1e-5, atol=0)
    with pytest.raises(NotImplementedError, match="only the last microbatch"):
        train(build(**options, fsdp="optim"), range(1))


def test_its_own_fsdp_trains_as_its_ddp_does():
    on_ranks(2, with_its_own_fsdp)


def goes_on_from_te(rank, folder, on_gpu):
    megatron.start(on_gpu)
    for name, options in te_megatron.MODELS.items():
        expected = torch.tensor(json.loads((folder / f"{name}.json").read_text()))
        found = train(load(build(**options), folder / name, with_optimizer=True), te_megatron.AFTER)
        errors = (found / expected - 1).abs().amax(0)
        assert errors[0] < 0.002 and errors[1] < 0.02, (name, found, expected)


def test_a_checkpoint_from_transformer_engine_trains_on_as_it_does_there(device, tmp_path):
    shutil.unpack_archive(te_megatron.FILE, tmp_path)
    on_gpu = device.type == "cuda"
    on_ranks(1, goes_on_from_te, tmp_path, on_gpu, backend="nccl" if on_gpu else "gloo")


def with_kernels(rank, device, folder):
    megatron.start(on_gpu=device.type == "cuda")
    for name, model, variants in (("dense", {"qk_layernorm": True}, DENSE_VARIANTS), ("moe", MOE, MOE_VARIANTS)):
        save(alone := build(**model), folder / name)
        expected = train(alone, range(2))
        for (variant, options), recipe in zip(
            variants.items(), itertools.cycle(("delayed", "blockwise", "tensorwise"))
        ):
            found = train(load(build(**model | options | fp8(recipe)), folder / name), range(2))
            assert 1e-4 < (found / expected - 1).abs().max() < 0.05, (variant, found, expected)


@pytest.mark.gpu  # The interpreter passes it too, but takes minutes.
def test_each_kind_of_parallelism_follows_one_rank_with_the_kernels_in_fp8(tmp_path):
    on_ranks_with_kernels(2, with_kernels, tmp_path)
