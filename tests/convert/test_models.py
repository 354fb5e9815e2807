"""`convert` on Hugging Face models."""

import copy
import pickle
import warnings

import pytest
import torch

import ottava
from harness.modules import assert_equal, gap, region, scaling_state
from ottava import _ops
from ottava._weights.fp8_weight import Fp8Weight
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


def convert(model, **options):
    return ottava.convert(model, min_features=16, **options)


def step(model, length=12):
    model.zero_grad()
    tokens = torch.randint(1, 96, (2, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad and "k_proj.bias" not in name}
    return {"logits": output.logits.detach()} | gradients


def worst(ours, expected):
    assert ours.keys() == expected.keys()
    return max(gap(ours[name], value) / value.float().norm().item() for name, value in expected.items())


@pytest.mark.parametrize(
    ("kind", "fused"),
    [("llama", 2), ("mistral", 2), ("qwen2", 2), ("qwen3", 2), ("gemma", 2), ("olmo2", 2), ("gpt2", 0)],
)
def test_a_model_computes_what_it_did(causal_lm, device, kind, fused):
    model = causal_lm(kind, device)
    expected, account = step(model), convert(model)
    assert list(account.left) == ["lm_head", *(["model.layers.0", "model.layers.1"] if kind == "olmo2" else [])]
    assert list(account.converted.values()).count("fused gated MLP in FP8") == fused
    assert 0.02 < worst(step(model), expected) < 0.35
    with ottava.autocast(enabled=False):
        assert worst(step(model), expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": DelayedScaling(), "memory": "lean"}, {"recipe": Float8BlockScaling()}, {"fp8_weights": True}],
    ids=["current", "delayed-lean", "block", "fp8-weights"],
)
def test_the_kernels_train_a_converted_model(causal_lm, kernel_device, kind, options):
    model = causal_lm(kind, kernel_device, torch.bfloat16, num_hidden_layers=1)
    emulated, exact = copy.deepcopy(model), step(copy.deepcopy(model).float(), 40)
    convert(model, **options), convert(emulated, emulate=True, **options)
    for _ in range(2 if "memory" in options else 1):
        assert worst(step(model, 40), exact) < 1.4 * worst(step(emulated, 40), exact) < 0.5


def test_objects_ties_keys_and_flags_remain(causal_lm, tmp_path):
    model = causal_lm(dtype=torch.bfloat16, tie_word_embeddings=True)
    model.model.layers[0].mlp.gate_proj.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def facts():
        parameters = model.named_parameters(remove_duplicate=False)
        named = [(name, id(p), p.data_ptr(), p.dtype, p.requires_grad) for name, p in parameters]
        return named, list(model.state_dict()), [(id(module), module.training) for module in model.modules()]

    before, random_state = facts(), torch.get_rng_state()
    convert(model)
    assert facts() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    old = copy.deepcopy(model.state_dict())
    step(model), optimizer.step()
    assert [key for key, value in model.state_dict().items() if torch.equal(value, old[key])] == [
        "model.layers.0.mlp.gate_proj.weight"
    ]
    model.save_pretrained(tmp_path)
    stock, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_equal(stock.state_dict(), model.state_dict())


@pytest.mark.parametrize("recipe", [Float8CurrentScaling(), DelayedScaling()], ids=["current", "delayed"])
def test_queries_keys_and_values_share_one_quantized_input(causal_lm, monkeypatch, recipe):
    model, casts, cast = causal_lm(num_hidden_layers=1), [], _ops.reference.cast
    convert(model, recipe=recipe, include="self_attn")
    step(model)
    monkeypatch.setattr(_ops.reference, "cast", lambda x, *rest: casts.append(len(x)) or cast(x, *rest))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("the host waited for an amax"))
    model(torch.ones(1, 7, dtype=torch.long), use_cache=False)
    assert casts.count(7) == 2, "one for the three, and one for o_proj"


def test_a_shared_input_is_not_used_for_another_tensor(causal_lm):
    model, x = causal_lm(), torch.randn(5, 64)
    convert(model)
    attention = model.model.layers[0].self_attn
    expected = attention.k_proj(x + 1)
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x + 1), expected)
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.add_(1)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("own", "around"), [("current", None), ("delayed", None), ("current", "delayed"), ("delayed", "plain")]
)
def test_gradient_checkpointing_changes_nothing(causal_lm, reentrant, own, around):
    plain = causal_lm().train()
    convert(plain, recipe=DelayedScaling() if own == "delayed" else None)
    checkpointed, results = copy.deepcopy(plain), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        if around:
            model.model.forward = region(around)(model.model.forward)
        results.append(([step(model, length) for length in (12, 9, 14)], scaling_state(model)))
    assert_equal(*results)


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_inference_mode(causal_lm, kind, fp8_weights):
    model, tokens = causal_lm(kind), torch.randint(96, (2, 40))
    convert(model, fp8_weights=fp8_weights)
    with torch.inference_mode():
        logits = model(tokens).logits
    assert torch.equal(logits, model(tokens).logits)


def test_gradient_hooks_survive_fp8_weights_and_a_cast(causal_lm):
    model, seen = causal_lm(), []
    weight = model.model.layers[0].self_attn.q_proj.weight
    weight.register_hook(lambda _: seen.append("grad")), weight.register_post_accumulate_grad_hook(seen.append)
    convert(model, fp8_weights=True)
    step(model), step(model.bfloat16())
    assert [entry if isinstance(entry, str) else entry is weight for entry in seen] == ["grad", True] * 2


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_copies_and_pickles_stay_converted(causal_lm, kind, fp8_weights):
    model = causal_lm(kind)
    convert(model, fp8_weights=fp8_weights)
    expected = step(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(step(other), expected)


@pytest.mark.parametrize("recipe", [None, Float8BlockScaling()], ids=["current", "block"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_fp8_weights_are_saved_and_loaded_as_fp8(causal_lm, tmp_path, kind, recipe):
    model, other, stock = (causal_lm(kind) for _ in range(3))
    parameters = list(model.parameters())
    convert(model, fp8_weights=True, recipe=recipe), convert(other, fp8_weights=True, recipe=recipe)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert sum(value.itemsize == 1 for value in model.state_dict().values()) == (14 if kind == "llama" else 8)
    torch.save(model.state_dict(), tmp_path / "file")
    ottava.load_checkpoint(other, tmp_path / "file")
    assert_equal(step(other), step(model))
    ottava.load_checkpoint(stock, tmp_path / "file")
    assert_equal(stock.state_dict(), ottava.export_state_dict(model))


@pytest.mark.filterwarnings("ignore:A converted MLP", "ignore:fan_in_fan_out")
@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("order", ["convert first", "LoRA first"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora(causal_lm, device, kind, order, fp8_weights):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = causal_lm(kind, device)
    stock = peft.get_peft_model(copy.deepcopy(model), config).eval()
    if order == "convert first":
        convert(model, fp8_weights=fp8_weights)
    model = peft.get_peft_model(model, config).eval()
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(stock))
    if order == "LoRA first":
        convert(model, fp8_weights=fp8_weights)
    assert 0.02 < worst(step(model, 40), step(stock, 40)) < 0.6
    assert all(parameter.grad is None for name, parameter in model.named_parameters() if "lora" not in name)
    assert not any(isinstance(p, Fp8Weight) for p in model.parameters() if p.requires_grad)
    expected = step(stock, 40)["logits"]
    merged = model.merge_and_unload(safe_merge=True)(
        torch.randint(1, 96, (2, 40), generator=torch.Generator().manual_seed(0)).to(device)
    )
    assert gap(merged.logits, expected) < 0.2 * expected.norm()


def test_lora_over_fp8_weights_holds_a_byte_for_each_and_computes_no_gradient_of_them(causal_lm, monkeypatch):
    peft, model, gemms, gemm = pytest.importorskip("peft"), causal_lm(dtype=torch.bfloat16), [], _ops.reference.gemm
    convert(model, fp8_weights=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], layers_to_transform=[0]))
    tokens = torch.randint(1, 96, (2, 40))
    loss = model(tokens, labels=tokens).loss
    monkeypatch.setattr(_ops.reference, "gemm", lambda a, *args, **kwargs: gemms.append(a) or gemm(a, *args, **kwargs))
    loss.backward()
    heights = [len(a.data) for a in gemms if a.format is not None]
    assert heights == [80] * (2 + 3), "each FP8 GEMM after the adapter gives its input's gradient, and no weight's"
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)

    layers = [layer for layer in model.modules() if isinstance(layer._parameters.get("weight"), Fp8Weight)]
    held = [
        x for layer in layers for owner in (layer, layer.weight) for x in vars(owner).values() if torch.is_tensor(x)
    ]
    assert len(layers) == 14
    assert 1 < sum(x.untyped_storage().nbytes() for x in held) / sum(layer.weight.numel() for layer in layers) < 1.01


def test_a_model_with_our_layers_goes_through_hugging_faces_files(causal_lm, tmp_path):
    model, stock = causal_lm(), causal_lm()
    for layer in model.model.layers:
        layer.self_attn.o_proj = ottava.Linear(64, 64, bias=False, device="cpu")
    model.load_state_dict(stock.state_dict(), strict=True)
    model.save_pretrained(tmp_path, state_dict=ottava.export_state_dict(model))
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_equal(loaded.state_dict(), stock.state_dict())


def test_a_hook_on_a_fused_layer_is_called_with_a_warning(causal_lm):
    model, seen = causal_lm(), []
    convert(model)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(ottava.FallbackWarning, match="one by one"):
        step(model)
    assert seen == [1]


def test_the_trainer(causal_lm, tmp_path):
    from transformers import Trainer, TrainingArguments

    model, tokens = causal_lm(), torch.randint(1, 96, (4, 16))
    convert(model)
    options = {"learning_rate": 1e-2, "max_steps": 12, "save_steps": 6, "logging_steps": 1, "disable_tqdm": True}
    options |= {"bf16": True, "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": True}
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, TrainingArguments(str(tmp_path), report_to=[], **options), train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.6 * losses[0]
    assert model.model.layers[0].mlp.fp8
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    assert trainer.state.log_history[-2]["loss"] == pytest.approx(losses[-1], rel=0.02)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp.down_proj"])
def test_fp8_weights_in_a_part_of_a_model_get_a_warning_about_saving(causal_lm, part):
    with pytest.warns(UserWarning, match="Convert the whole model"):
        convert(causal_lm().get_submodule(part), fp8_weights=True)
    with warnings.catch_warnings(action="error"):
        convert(causal_lm(), fp8_weights=True, include=[part])


@pytest.mark.parametrize(
    ("kind", "name", "keyword"),
    [
        ("llama", "model.norm", "hidden_states"),
        ("gpt2", "transformer.ln_f", "input"),
        ("gpt2", "transformer.h.0.mlp.c_fc", "x"),
    ],
)
def test_an_input_keeps_its_keyword(causal_lm, kind, name, keyword):
    model, x = causal_lm(kind), torch.randn(3, 64)
    assert name in convert(model).converted
    module = model.get_submodule(name)
    assert torch.equal(module(**{keyword: x}), module(x))


def test_a_converted_norm_takes_a_nested_tensor():
    norm, x = torch.nn.LayerNorm(64), torch.nested.as_nested_tensor(list(torch.randn(2, 3, 64)), layout=torch.jagged)
    expected = norm(x).values()
    assert convert(norm).converted
    assert torch.equal(norm(x).values(), expected)
