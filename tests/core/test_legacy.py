"""Whole models that the first release pickled still open, and train on as they did there."""

import pytest
import safetensors.torch
import torch

from harness import DATA, released


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
@pytest.mark.parametrize("name", released.MODELS)
def test_a_pickled_model_takes_the_same_next_step(name):
    model = torch.load(DATA / f"v1_pickled_{name}.pt", weights_only=False)
    saved = safetensors.torch.load_file(DATA / "v1_pickled_results.safetensors")
    for key, found in released.train_step(name, model, saved["input"]).items():
        expected = saved[f"{name}.{key}"]
        # Another CPU sums in another order, which moves a few values to the next FP8 step. Lost scales move them all.
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert list(model.state_dict()) == list(released.MODELS[name]().state_dict())
