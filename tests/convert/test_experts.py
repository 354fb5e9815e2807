"""The stacked experts of transformers, converted."""

import copy
import json
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import ottava
from harness.compare import distance
from harness.language_models import batch, convert, paths, step, worst
from harness.modules import assert_equal
from harness.published import load_on_an_fp8_gpu, load_without_a_gpu, publish, values
from harness.ranks import on_ranks
from ottava.recipe import DelayedScaling, Float8BlockScaling

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen3_moe": ROUTED | {"num_experts": 6, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen2_moe": ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32, "mlp_only_layers": [0]},
    "deepseek_v3": ROUTED
    | MLA
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.5, "intermediate_size": 64},
}
WIDE = {
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "head_dim": 64,
    "moe_intermediate_size": 256,
    "intermediate_size": 256,
}


def pair(causal_lm, kind, device="cpu", dtype=torch.float32, **options):
    """A model and its converted copy, in training."""
    original = causal_lm(kind, device, dtype, **FAMILIES[kind]).train()
    model = copy.deepcopy(original)
    assert "fused experts" in convert(model, **options).converted["model.layers.1.mlp.experts"]
    return original, model


@pytest.mark.filterwarnings("error:A converted")
@pytest.mark.parametrize("kind", FAMILIES)
def test_with_fp8_off_a_family_matches_its_original(causal_lm, device, kind):
    original, model = pair(causal_lm, kind, device, enabled=False)
    given = batch("padded", device)
    assert worst(step(model, given), step(original, given)) < 1e-4
    is_fused = ("blocks", "its MLP has experts") in paths(model)
    assert is_fused == (kind not in ("deepseek_v3", "gpt_oss"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {"fp8_weights": True}),
        ("gpt_oss", {"memory": "lean"}),
        ("gpt_oss", {"recipe": Float8BlockScaling(w_block_scaling_dim=1)}),
        ("gpt_oss", {"fp8_weights": True, "recipe": DelayedScaling()}),
        ("gpt_oss", {"enabled": False}),
    ],
)
def test_the_kernels_are_as_accurate_as_the_reference(causal_lm, kernel_device, kind, options):
    original, model = pair(causal_lm, kind, kernel_device, torch.bfloat16, **options)
    emulated = copy.deepcopy(original)
    convert(emulated, **options, emulate=True)
    x, weights = torch.randn(30, 64).bfloat16(), torch.rand(30, 2).bfloat16()
    chosen = torch.rand(30, 4).topk(2).indices

    def results(model):
        experts = model.model.layers[1].mlp.experts
        inputs = [t.to(kernel_device, experts.down_proj.dtype).requires_grad_() for t in (x.clone(), weights.clone())]
        y = experts(inputs[0], chosen.to(kernel_device), inputs[1])
        return y, *torch.autograd.grad(y, [*inputs, *experts.parameters()], inputs[0].detach())

    for found, reference, exact in zip(*map(results, (model, emulated, original.float())), strict=True):
        assert distance(found, exact) < 1.2 * distance(reference, exact) < 0.3


@pytest.mark.parametrize("recipe", [None, DelayedScaling()])
def test_gradient_checkpointing_and_a_pickle_change_no_bit(causal_lm, device, recipe):
    _, model = pair(causal_lm, "qwen3_moe", device, recipe=recipe, fused_loss=True)
    twin, given = pickle.loads(pickle.dumps(model)), batch("packed", device)
    twin.gradient_checkpointing_enable()
    for _ in range(2):
        assert_equal(*(step(each, given, logits=False) for each in (model, twin)))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_second_derivative_and_a_transform(causal_lm, kind):
    def results(model):
        experts = model.model.layers[1].mlp.experts
        torch.manual_seed(0)
        x, chosen, weights = (
            torch.randn(9, 64, requires_grad=True),
            torch.rand(9, 4).topk(2).indices,
            torch.rand(9, 2, requires_grad=True),
        )
        inputs = x, weights, *experts.parameters()
        grads = torch.autograd.grad(experts(x, chosen, weights).square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)
        return *second, torch.func.grad(lambda x: experts(x, chosen, weights).square().sum())(x.detach())

    models = pair(causal_lm, kind, enabled=False)
    for model in models:
        model.set_experts_implementation("eager")
    assert max(map(distance, *map(results, models))) < 1e-5


@pytest.mark.parametrize("fp8_weights", [False, True])
def test_generation(causal_lm, device, fp8_weights):
    original, model = pair(causal_lm, "qwen2_moe", device, fp8_weights=fp8_weights)
    original.load_state_dict(ottava.export_state_dict(model))
    prompt, experts = batch(device=device)["input_ids"], model.model.layers[1].mlp.experts
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    model.eval().generate(prompt, **options)
    assert experts.fp8 == fp8_weights
    with torch.no_grad():
        model(prompt)
    assert experts.fp8
    with ottava.autocast(enabled=False):
        assert torch.equal(model.generate(prompt, **options), original.eval().generate(prompt, **options))


@torch.no_grad()
def test_compiled_experts_know_a_step_of_decoding(causal_lm, device):
    mlp = pair(causal_lm, "qwen3_moe", device)[1].model.layers[1].mlp
    compiled, x = torch.compile(mlp, fullgraph=True, backend="aot_eager"), torch.randn(2, 5, 64, device=device)
    for run, length in ((mlp, 5), (compiled, 1), (mlp, 1), (compiled, 5)):
        run(x[:, :length])
        assert mlp.experts.fp8 == (length > 1)


@pytest.mark.parametrize(("on_experts", "stored"), [(False, False), (True, False), (True, True)])
def test_lora(causal_lm, device, on_experts, stored):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        targets = ["experts.gate_up_proj", "experts.down_proj"] if on_experts else None
        return peft.get_peft_model(
            model,
            peft.LoraConfig(target_modules=["q_proj", "o_proj"], target_parameters=targets, init_lora_weights=False),
        )

    original, model = pair(causal_lm, "qwen3_moe", device, fp8_weights=stored)
    original.load_state_dict(ottava.export_state_dict(model))
    original, model, given = adapted(original), adapted(model), batch(device=device)
    with ottava.autocast(enabled=False):
        assert worst(step(model, given), step(original, given)) < 1e-4
    assert paths(model) == {("blocks", "its MLP has experts")} and len(ottava.report(model).loads) == 2


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_experts_with_an_adapter_leave_fp8_until_it_is_unloaded(causal_lm, device, stored, before):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    original = causal_lm("qwen3_moe", device, **FAMILIES["qwen3_moe"])
    model = copy.deepcopy(original)
    model = peft.get_peft_model(model, config) if before else model
    account = convert(model, fp8_weights=stored)
    assert ("experts in high precision" in str(account)) == before
    model = model if before else peft.get_peft_model(model, config)
    original = peft.get_peft_model(original, config)
    original.load_state_dict(ottava.export_state_dict(model))

    x = torch.randn(2, 9, 64, device=device)
    ours, theirs = (each.get_base_model().model.layers[1].mlp for each in (model, original))
    with model.disable_adapter(), original.disable_adapter(), pytest.warns(ottava.FallbackWarning, match="adapter"):
        assert distance(ours(x), theirs(x)) < 1e-5
    assert distance(ours(x), theirs(x)) < 1e-5
    model.unload(), original.unload()
    assert 0.01 < distance(ours(x), theirs(x)) < 0.2
    recomputed = partial(torch.utils.checkpoint.checkpoint, ours, use_reentrant=False)
    compiled = torch.compile(lambda x: recomputed(x), fullgraph=True, backend="aot_eager")
    assert distance(compiled(x.requires_grad_()), ours(x)) < 1e-5


def test_compiled_layers_match_eager_ones(causal_lm, device):
    _, model = pair(causal_lm, "qwen2_moe", device, enabled=False)
    expected = step(model, given := batch(device=device))
    model.model.layers[1].compile(fullgraph=True, backend="aot_eager")
    assert worst(step(model, given), expected) < 1e-4


def sharded(rank, state):
    model, twin = pickle.loads(state), pickle.loads(state)
    type(model)(model.config)  # Older transformers collects router logits only in a process that has built the class.
    for module in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    found, expected = (step(each, batch()) for each in (model, twin))
    assert worst({name: getattr(x, "full_tensor", x.detach)() for name, x in found.items()}, expected) < 1e-5


@pytest.mark.slow
def test_fsdp2(causal_lm):
    on_ranks(2, sharded, pickle.dumps(pair(causal_lm, "qwen3_moe", emulate=True)[1]))


def test_what_computes_something_else_is_left(causal_lm):
    model = causal_lm("mixtral", num_hidden_layers=3, **FAMILIES["mixtral"])
    first, second, third = (layer.mlp for layer in model.model.layers)
    first.experts.act_fn = nn.Tanh()
    second.experts.register_buffer("gain", torch.ones(4))
    third.gate = nn.Linear(64, 16)
    left = convert(model).left
    assert all("does not compute experts" in left[f"model.layers.{index}.mlp.experts"] for index in (0, 1))
    assert all("a router" in left[f"model.layers.{index}.mlp.gate"] for index in (0, 2))
    assert "too small" in convert(model, min_features=65).left["model.layers.2.mlp.experts"]


@pytest.mark.filterwarnings("error:.*saved in high precision")
@pytest.mark.parametrize("recipe", [None, Float8BlockScaling()], ids=["one scale", "blocks"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_stored_experts_are_saved_one_by_one_and_load_again(causal_lm, tmp_path, kind, recipe):
    model, other = (causal_lm(kind, **FAMILIES[kind] | WIDE) for _ in range(2))
    for each in (model, other):
        convert(each, fp8_weights=True, recipe=recipe)
    model.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    name = "block_sparse_moe.experts.3.w1" if kind == "mixtral" else "mlp.experts.3.gate_proj"
    assert saved[f"model.layers.0.{name}.weight_scale_inv"].shape == (2, 1)
    assert "experts" not in json.dumps(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    assert_equal(values(load_on_an_fp8_gpu(type(model), tmp_path)), (dict(ottava.export_state_dict(model)), 6))
    ottava.load_checkpoint(other, tmp_path)
    assert_equal(*({key: x.float() for key, x in each.state_dict().items()} for each in (other, model)))


@pytest.mark.parametrize(
    ("kind", "width", "as_published", "why"),
    [
        ("gpt_oss", 128, True, "usual layout"),
        ("mixtral", 192, True, "multiple of 128"),
        ("mixtral", 128, False, "does not split its experts"),
        ("granitemoe", 128, True, "does not split its experts"),
    ],
)
def test_stored_experts_that_transformers_would_misread_are_widened(
    causal_lm, tmp_path, kind, width, as_published, why
):
    model = causal_lm(kind, **FAMILIES.get(kind, FAMILIES["mixtral"]) | WIDE | {"intermediate_size": width})
    convert(model, fp8_weights=True)
    with pytest.warns(UserWarning, match=f"(?s)2 of the 6 FP8 weights.*{why}"):
        model.save_pretrained(tmp_path, save_original_format=as_published)
    expected = dict(ottava.export_state_dict(model))
    assert_equal(values(load_on_an_fp8_gpu(type(model), tmp_path)), (expected, 4))
    widened = load_without_a_gpu(type(model), tmp_path).state_dict()
    assert max(distance(widened[key], value) for key, value in expected.items()) < 0.01


def test_a_published_checkpoint_keeps_its_bytes(causal_lm, device, tmp_path):
    original = causal_lm("qwen3_moe", **FAMILIES["qwen3_moe"] | WIDE)
    original.save_pretrained(tmp_path)
    publish(original, tmp_path, torch.bfloat16, safetensors.torch.load_file(tmp_path / "model.safetensors"))
    ottava.load_checkpoint(original, tmp_path)
    model = load_on_an_fp8_gpu(type(original), tmp_path).to(device)
    expected, experts = values(model), model.model.layers[0].mlp.experts
    assert_equal(expected, (dict(original.state_dict()), 6))
    address = experts.down_proj.data_ptr()
    assert convert(model).converted["model.layers.0.mlp.experts"] == "fused experts in FP8, weight stored in FP8"
    assert experts.down_proj.codes.data_ptr() == address

    model.save_pretrained(tmp_path / "again")
    assert_equal(values(load_on_an_fp8_gpu(type(original), tmp_path / "again")), expected)
    given = batch(device=device)["input_ids"]
    with ottava.autocast(enabled=False):
        assert distance(model(given).logits, original.to(device)(given).logits) < 1e-5
    assert 0.01 < distance(model(given).logits, original(given).logits) < 0.3
