"""`save_pretrained` with FP8 weights, read as transformers and vLLM read it on a GPU."""

import copy
import json
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import ottava
from harness import DATA
from harness.language_models import batch, is_fused, step, worst
from harness.modules import assert_equal
from harness.published import load_on_an_fp8_gpu, load_without_a_gpu, publish, values
from ottava.recipe import Float8BlockScaling

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*saved in high precision")
WIDE = {"hidden_size": 128, "num_hidden_layers": 1, "head_dim": 64}
RECIPES = pytest.mark.parametrize("recipe", [None, Float8BlockScaling()], ids=["one scale", "blocks"])


def save(model, folder, **options):
    """Returns the configuration of the quantization, if there is one."""
    ottava.convert(model, min_features=16, fp8_weights=True, **options)
    copied = copy.deepcopy(model)
    copied.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def t5():
    config = transformers.T5Config(vocab_size=96, d_model=128, d_ff=256, d_kv=64, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


CASES = {
    "llama": (lambda build: build(**WIDE), {}, 7),
    "tied head": (lambda build: build(**WIDE, tie_word_embeddings=True), {}, 7),
    "converted head": (lambda build: build(**WIDE), {"include": ["*", "lm_head"]}, 8),
    "keys left out": (lambda build: build(**WIDE), {"exclude": ["k_proj"]}, 4),
    "a prefix of another name": (lambda build: build(**WIDE | {"num_hidden_layers": 11}), {"exclude": ["1"]}, 70),
    "ragged": (lambda build: build(**WIDE, intermediate_size=208), {}, 4),
    "experts": (lambda build: build("mixtral", **WIDE), {}, 6),
    "experts left out": (lambda build: build("mixtral", **WIDE), {"exclude": ["experts"]}, 4),
    "Conv1D": (lambda build: build("gpt2", hidden_size=128), {}, 0),
    "kept in FP32": (lambda _: t5(), {}, 14),
}


@RECIPES
@pytest.mark.parametrize("case", CASES)
def test_transformers_reads_every_weight_rightly(causal_lm, tmp_path, case, recipe):
    build, options, in_fp8 = CASES[case]
    model, other = build(causal_lm), build(causal_lm)
    save(model, tmp_path, recipe=recipe, **options)
    found, count = values(load_on_an_fp8_gpu(type(model), tmp_path))
    torch.testing.assert_close(found, dict(ottava.export_state_dict(model)))
    assert count == in_fp8
    ottava.load_checkpoint(other, tmp_path)
    assert_equal(other.state_dict(), ottava.export_state_dict(model))


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# The first has no `hidden_act`. Loading renames the scales of the second, and the skipped layers of the third.
RULES_OF_THEIR_OWN = {
    "lfm2_moe": (EXPERTS | {"layer_types": ["full_attention"], "num_dense_layers": 0}, True),
    "laguna": (EXPERTS | {"mlp_layer_types": ["sparse"], "shared_expert_intermediate_size": 128}, False),
    "inkling2_text": ({"unpadded_vocab_size": 96, "layer_types": ["hybrid"]}, True),
}


@pytest.mark.parametrize("kind", RULES_OF_THEIR_OWN)
def test_models_that_load_by_rules_of_their_own(causal_lm, tmp_path, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {kind}")
    options, as_published = RULES_OF_THEIR_OWN[kind]
    model = causal_lm(kind, **WIDE | options)
    ottava.convert(model, min_features=16, fp8_weights=True)
    model.save_pretrained(tmp_path, save_original_format=as_published)
    found, count = values(load_on_an_fp8_gpu(type(model), tmp_path))
    widened = load_without_a_gpu(type(model), tmp_path).state_dict()
    assert count > 0
    for each in (found, widened):
        torch.testing.assert_close(dict(each), dict(ottava.export_state_dict(model)), rtol=0.01, atol=0)


@RECIPES
def test_the_form_that_vllm_reads(causal_lm, tmp_path, recipe):
    model = causal_lm("mixtral", **WIDE | {"hidden_size": 256})
    config = save(model, tmp_path, recipe=recipe, exclude="experts")
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", [128, 128])
    assert {"lm_head", "model.layers.0.block_sparse_moe.experts"} <= set(config["ignored_layers"])
    assert saved["model.layers.0.self_attn.k_proj.weight_scale_inv"].shape == (1, 2)
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in saved
    assert not hasattr(model.config, "quantization_config")


@RECIPES
def test_a_saved_folder_loads_back_byte_for_byte(causal_lm, tmp_path, recipe):
    model, other = causal_lm("mixtral", **WIDE), causal_lm("mixtral", **WIDE)
    save(model, tmp_path, recipe=recipe)
    ottava.convert(other, min_features=16, fp8_weights=True, recipe=recipe)
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))  # As the Trainer resumes.
    assert_equal(*({key: x.float() for key, x in each.state_dict().items()} for each in (other, model)))


def test_a_weight_that_is_widened_is_named(causal_lm, tmp_path):
    with pytest.warns(UserWarning, match=r"(?s)2 of the 6 FP8 weights.*q_proj +vLLM joins it"):
        save(causal_lm(**WIDE), tmp_path, exclude=["k_proj"])


@pytest.mark.parametrize("scales", ["tensor", "block"])
def test_a_folder_of_the_first_release_loads(tmp_path, scales):
    zipfile.ZipFile(DATA / "v1_save_pretrained.zip").extractall(tmp_path)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(tmp_path / scales))
    ottava.load_checkpoint(model, tmp_path / scales)
    for weight in (layer.weight.float() for layer in model.modules() if isinstance(layer, nn.Linear)):
        torch.testing.assert_close(weight, torch.linspace(1, 9, 128).expand_as(weight), rtol=0.07, atol=0)


@pytest.mark.filterwarnings("error::ottava.FallbackWarning", "ignore:FP8 on the CPU", "ignore:Decoding with FP8")
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_a_published_checkpoint_is_fine_tuned_and_saved_with_its_own_bytes(causal_lm, device, tmp_path, scale_dtype):
    peft, original = pytest.importorskip("peft"), causal_lm("qwen3", **WIDE)
    expected = publish(original, tmp_path / "published", scale_dtype)
    original.load_state_dict(expected)
    model = load_on_an_fp8_gpu(type(original), tmp_path / "published").to(device)
    address = model.model.layers[0].mlp.up_proj.weight.data_ptr()
    assert "Float8BlockScaling" in ottava.convert(model, min_features=16, fused_loss=True).precision
    assert model.model.layers[0].mlp.up_proj.weight.codes.data_ptr() == address

    model.save_pretrained(tmp_path / "again")
    found, count = values(load_on_an_fp8_gpu(type(original), tmp_path / "again"))
    assert_equal((found, count), (expected, 7))

    def adapted(x):
        torch.manual_seed(0)
        return peft.get_peft_model(x, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    model, given = adapted(model), batch("packed", device)
    exact = step(adapted(original.to(device)), given, logits=False)
    assert 0.01 < worst(step(model, given, logits=False), exact) < 0.3
    with ottava.autocast(enabled=False):
        assert worst(step(model, given, logits=False), exact) < 1e-4
    assert is_fused(model)


def test_a_published_checkpoint_loads_into_a_converted_model_and_what_is_left_is_widened(causal_lm, tmp_path):
    model = causal_lm("qwen3", **WIDE)
    expected = publish(model, tmp_path, torch.bfloat16)
    ottava.convert(model, min_features=16, fp8_weights=True, recipe=Float8BlockScaling())
    ottava.load_checkpoint(model, tmp_path)
    assert_equal(values(model), (expected, 7))
    model = load_on_an_fp8_gpu(type(model), tmp_path)
    ottava.convert(model, min_features=16, exclude="o_proj")
    assert_equal(values(model), (expected, 6))
