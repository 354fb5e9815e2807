"""FP8 folders, as the makers of a model write them and as transformers reads them with a GPU or without."""

import copy
from unittest import mock

import pytest
import safetensors.torch
import torch


def load_on_an_fp8_gpu(kind, folder):
    """Loads a model as on Hopper, where transformers keeps FP8 weights, so that a layer which it has skipped shows."""
    return _load(kind, folder, is_available=lambda: True, get_device_capability=lambda *_: (9, 0))


def load_without_a_gpu(kind, folder):
    """Loads a model as on a CPU, where transformers widens every weight."""
    return _load(kind, folder, is_available=lambda: False)


def _load(kind, folder, **cuda):
    quantizer = pytest.importorskip("transformers").quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    validate = quantizer.validate_environment

    def posing(self, *args, **kwargs):
        with mock.patch.multiple(torch.cuda, **cuda):
            return validate(self, *args, **kwargs)

    with mock.patch.object(quantizer, "validate_environment", posing):
        return kind.from_pretrained(folder, dtype=torch.float32)


def values(model):
    """Returns the real values of a model's weights, and how many of them are in FP8."""
    state = {key: x.cpu() for key, x in model.state_dict().items()}
    scales = {key.removesuffix("_scale_inv"): state.pop(key) for key in list(state) if key.endswith("_scale_inv")}
    for key, scale in scales.items():
        height, width = state[key].shape[-2:]
        state[key] = state[key].float() * torch.kron(scale.float(), torch.ones(128, 128))[..., :height, :width]
    return state, len(scales)


def publish(model, folder, scale_dtype, state=None):
    """Writes a folder as the makers of a model do, with no help from Ottava. Returns the values of its weights."""
    state, expected = state or model.state_dict(), {}
    for key in [key for key in state if key.endswith("proj.weight")]:
        blocks = state[key].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = (blocks.abs().amax((1, 3)) / 440).to(scale_dtype)
        codes = (blocks / scales.float()[:, None, :, None]).to(torch.float8_e4m3fn)
        expected[key] = (codes.float() * scales.float()[:, None, :, None]).view_as(state[key])
        state[key], state[key + "_scale_inv"] = codes.view(state[key].shape), scales
    config = copy.deepcopy(model.config)
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    config.save_pretrained(folder)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return model.state_dict() | expected
