"""The examples, on a real model. They skip if it cannot be downloaded, unless `OTTAVA_TEST_MODEL` names a copy."""

import os
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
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


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"](list(arguments))


def test_perplexity_stays_within_3_percent(model):
    original, *converted = run("perplexity.py", "--model", model, "--rows", "4").values()
    assert original < 30
    assert all(1e-5 < abs(value / original - 1) < 0.03 for value in converted)


@pytest.mark.parametrize("how", [(), ("--lora",)], ids=["in full", "LoRA"])
def test_the_loss_falls(model, how):
    before, after = run("finetune.py", "--model", model, "--steps", "3", "--batch", "1", *how)
    assert after < before
