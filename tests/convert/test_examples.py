"""The examples, on a real model. They skip if it cannot be downloaded, unless `OTTAVA_TEST_MODEL` names a copy."""

import os
import runpy

import pytest

from harness import EXAMPLES
from harness.published import load_without_a_gpu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")]


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("peft")
    hub = pytest.importorskip("huggingface_hub")
    if folder := os.environ.get("OTTAVA_TEST_MODEL"):
        return folder
    try:
        return hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def short(model, tmp_path_factory):
    """The model's first two layers."""
    transformers, folder = pytest.importorskip("transformers"), str(tmp_path_factory.mktemp("two layers"))
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=2).save_pretrained(folder)
    return folder


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"](list(arguments))


def test_perplexity_stays_within_3_percent(model):
    original, *converted = run("perplexity.py", "--model", model).values()
    assert original < 30
    assert all(1e-5 < abs(value / original - 1) < 0.03 for value in converted)


@pytest.mark.parametrize("how", [(), ("--lora",)], ids=["in full", "LoRA"])
def test_the_loss_falls(short, how):
    before, after = run("finetune.py", "--model", short, "--steps", "3", "--batch", "1", *how)
    assert after < before


@pytest.mark.filterwarnings("error:A converted (decoder layer|MLP) calls", "ignore:.*saved in high precision")
def test_trl_trains_adapters_in_fused_layers_and_the_export_has_them(short, tmp_path):
    pytest.importorskip("trl")
    transformers = pytest.importorskip("transformers")
    before, after = run("sft.py", str(tmp_path), "--model", short, "--steps", "3", "--length", "256")
    assert after < before
    original, served = (load_without_a_gpu(transformers.AutoModelForCausalLM, x) for x in (short, tmp_path / "serving"))
    weights = [x.model.layers[0].mlp.up_proj.weight.float() for x in (original, served)]
    assert 0 < (weights[0] - weights[1]).norm() < 0.05 * weights[0].norm()
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
