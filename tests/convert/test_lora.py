"""PEFT's LoRA inside the fused blocks."""

import copy

import pytest
import torch

import ottava
from harness.compare import distance
from harness.language_models import FAMILIES, batch, convert, is_fused, step, worst
from ottava import _ops
from ottava._blocks import linear, mlp

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::ottava.FallbackWarning", "ignore:FP8 on the CPU")


def adapted(model, **options):
    """No adapter starts at zero, and the same model gets the same adapters."""
    torch.manual_seed(1)
    options = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def pair(base, before=True, conversion=None, **options):
    original, conversion = adapted(copy.deepcopy(base), **options), {"enabled": False} | (conversion or {})
    model = adapted(base, **options) if before else base
    convert(model, **conversion)
    return model if before else adapted(model, **options), original


@pytest.mark.parametrize("before", [True, False], ids=["adapters first", "convert first"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", {}),
        ("phi3", {"use_rslora": True}),
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}, "bias": "all"}),
        ("gemma3_text", {"target_modules": ["down_proj"]}),
        ("qwen2", {"target_modules": ["o_proj"], "layers_to_transform": [1]}),
    ],
)
def test_with_fp8_off_it_matches_peft(causal_lm, device, kind, options, before):
    model, original = pair(causal_lm(kind, device, **FAMILIES[kind]), before, **options)
    assert worst(step(model, batch("padded", device)), step(original, batch("padded", device))) < 1e-4
    assert is_fused(model)


@pytest.mark.parametrize("conversion", [{}, {"fp8_weights": True}, {"fp8_weights": True, "memory": "lean"}], ids=str)
def test_the_kernels_train_adapters(causal_lm, kernel_device, conversion):
    base = causal_lm("qwen3", kernel_device, torch.bfloat16, num_hidden_layers=1)
    emulated, _ = pair(copy.deepcopy(base), conversion=conversion | {"enabled": True, "emulate": True}, r=16)
    model, original = pair(base, conversion=conversion | {"enabled": True}, r=16)
    given = batch(device=kernel_device, length=30)
    exact = step(original.float(), given)
    for x in (model, emulated):
        x.gradient_checkpointing_enable()
    for _ in range(2):
        assert 0.01 < worst(step(model, given), exact) < 1.4 * worst(step(emulated, given), exact) < 0.5
    assert is_fused(model)


def test_a_block_that_is_small_only_by_its_adapter_replays_backward(causal_lm, kernel_device, monkeypatch):
    base = causal_lm("llama", kernel_device, torch.bfloat16, num_hidden_layers=1)
    model, _ = pair(base, conversion={"enabled": True, "fp8_weights": True}, r=16)
    model.gradient_checkpointing_enable()
    given, keys = batch(device=kernel_device, length=8), []
    monkeypatch.setattr("ottava._blocks.function._SMALL", 0)
    expected, replay = step(model, given), _ops.cuda.replay
    monkeypatch.setattr("ottava._blocks.function._SMALL", given["input_ids"].numel() * 64 * 64)  # The least weight.
    monkeypatch.setattr(_ops.cuda, "replay", lambda run, key, *rest: keys.append(key) or replay(run, key, *rest))
    assert all(worst(step(model, given), expected) == 0 for _ in range(3))
    passes = [key[1][0].backward for key in keys if isinstance(key, tuple) and key[0] == "backward"]
    assert (passes.count(linear.backward), passes.count(mlp.backward)) == (3 * 2, 3)


def test_adapters_are_not_rounded_to_fp8(causal_lm):
    base = causal_lm()
    for name, parameter in base.named_parameters():
        if "proj" in name:
            parameter.data.zero_()
    model, original = pair(base, conversion={"enabled": True, "fp8_weights": True})
    assert worst(step(model, batch()), step(original, batch())) < 1e-4


def test_an_adapter_that_is_added_to_a_weight_is_not_rounded_either(causal_lm):
    options = {"target_modules": [], "target_parameters": ["o_proj.weight"]}
    models = pair(causal_lm(), before=False, conversion={"enabled": True}, **options)
    x = torch.randn(2, 9, 64)
    with pytest.warns(ottava.FallbackWarning, match="adds an adapter to its weights"):
        assert distance(*(each.get_base_model().model.layers[0].self_attn.o_proj(x) for each in models)) < 1e-5


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["o_proj"]}], ids=str)
def test_an_fp8_weight_in_an_adapters_file_gets_a_warning(causal_lm, tmp_path, options):
    model = causal_lm()
    convert(model, fp8_weights=True, include=["*", "lm_head"])
    with pytest.warns(UserWarning, match="with the adapter, and it is stored in FP8"):
        adapted(model, **{"target_modules": ["q_proj"]} | options).save_pretrained(tmp_path)


def test_dropout_has_a_mask_for_each_adapter_which_backward_uses_too(causal_lm, kernel_device):
    model, original = pair(causal_lm(device=kernel_device, num_hidden_layers=1), lora_dropout=0.5)
    given, learned = batch(device=kernel_device), [p for p in model.parameters() if p.requires_grad]

    def loss():
        torch.manual_seed(3)
        return model(**given).loss

    by_kernels, by_formula = (torch.autograd.grad(loss(), learned, create_graph=twice) for twice in (False, True))
    assert max(map(distance, by_kernels, by_formula)) < 1e-4
    assert loss() != model(**given).loss
    assert worst(step(model.eval(), given), step(original.eval(), given)) < 1e-4

    # A column of an adapter's gradient is zero where its one token was dropped.
    model.train().zero_grad()
    model(given["input_ids"][:1, :1]).logits.square().sum().backward()
    mlp = model.get_base_model().model.layers[0].mlp
    gate, up = (layer.lora_A.default.weight.grad[0] == 0 for layer in (mlp.gate_proj, mlp.up_proj))
    assert all(0.25 < x.float().mean() < 0.75 for x in (gate, up, gate ^ up))


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "down_proj"]], ids=str)
def test_a_new_adapter_gives_the_bits_of_a_disabled_one(causal_lm, kernel_device, targets, fp8_weights):
    is_large = torch.device(kernel_device).type == "cuda"
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128} if is_large else {}
    base = causal_lm("qwen3", kernel_device, torch.bfloat16, num_hidden_layers=1, **sizes)
    convert(base, fp8_weights=fp8_weights)
    model = adapted(base, target_modules=targets, init_lora_weights=True, lora_dropout=0.1)
    model.add_adapter("inactive", peft.LoraConfig(target_modules=["gate_proj"]))
    given = batch("padded", kernel_device, length=1024 if is_large else 14)
    policy = model(**given).logits
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(model(**given).logits, policy) and is_fused(model)


def test_a_recompute_cannot_take_a_disabled_adapter_for_an_enabled_one(causal_lm):
    model, _ = pair(causal_lm(), target_modules=["q_proj", "v_proj"])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with model.disable_adapter():
        loss = model(**batch()).loss
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        loss.backward()


def test_disabled_merged_and_several_adapters(causal_lm):
    model, original = pair(causal_lm())

    def agree():
        with torch.no_grad():
            return distance(model(**batch()).logits, original(**batch()).logits) < 1e-5 and is_fused(model)

    with model.disable_adapter(), original.disable_adapter():
        assert agree()
    for x in (model, original):
        torch.manual_seed(2)
        x.add_adapter("second", peft.LoraConfig(r=4, target_modules=["k_proj", "down_proj"], init_lora_weights=False))
        x.base_model.set_adapter(["default", "second"])
    assert agree()
    model.merge_adapter(), original.merge_adapter()
    assert agree()


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_adapters_run_their_own_code(causal_lm, options):
    model, original = pair(causal_lm(), **options)
    with pytest.warns(ottava.FallbackWarning, match="not plain LoRA"):
        assert worst(step(model, batch("packed")), step(original, batch("packed"))) < 1e-4


def test_fp8_weights_with_other_scales_are_not_rounded_again_to_share_a_gemm(causal_lm):
    model = causal_lm()
    convert(model, fp8_weights=True)
    state = {name: x * 1.3 if name.endswith("k_proj.weight_scale_inv") else x for name, x in model.state_dict().items()}
    model.load_state_dict(state)
    with pytest.warns(ottava.FallbackWarning, match="scales that cannot be joined"):
        model(**batch())
