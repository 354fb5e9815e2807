"""Tests that need `transformer_engine` to be Ottava. That cannot be undone, so `test_run.py` starts their process."""

import copy
import importlib.metadata
import inspect
import io
import pickle
import sys

import pytest
import torch
import transformer_engine
import transformer_engine.pytorch as te
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import TERecipeKwargs
from lightning.fabric import Fabric
from lightning.fabric.plugins import TransformerEnginePrecision
from torch import nn

import ottava
from ottava.compat._layout import SUBMODULES

STEPS = 15
with_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and not ottava.is_fp8_available(), reason="this GPU runs high precision instead"
)


def test_the_names_are_ottavas_own_objects():
    assert [name for name in ottava.__all__ if getattr(te, name, None) is not getattr(ottava, name)] == ["__version__"]
    assert transformer_engine.common.recipe.DelayedScaling is ottava.recipe.DelayedScaling
    for path in SUBMODULES:
        if path.startswith("transformer_engine.pytorch."):
            theirs, ours = map(importlib.import_module, (path, path.replace("transformer_engine.pytorch", "ottava")))
            assert [getattr(theirs, name) for name in theirs.__all__] == [getattr(ours, name) for name in ours.__all__]


def test_the_metadata_has_the_version_of_the_module():
    assert importlib.metadata.version("transformer-engine") == transformer_engine.__version__


def test_installing_again_changes_nothing():
    before = list(sys.path), list(sys.meta_path), te.Linear.__init__
    ottava.compat.install()
    assert (sys.path, sys.meta_path, te.Linear.__init__) == before


@pytest.mark.parametrize(
    "statement",
    [
        "import transformer_engine.jax",
        "from transformer_engine.pytorch import ep",
        "from transformer_engine.pytorch.cpp_extensions import general_gemm",
        "from transformer_engine.pytorch.fp8 import RecipeState",
        "from transformer_engine.pytorch import onnx_export; onnx_export(True)",
        "from transformer_engine.common.recipe import CustomRecipe; CustomRecipe()",
    ],
)
def test_what_is_absent_names_ottava(statement):
    with pytest.raises(NotImplementedError if ";" in statement else ImportError, match=r"^Ottava"):
        exec(statement, {})


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickled_module_does_not_need_the_alias(protocol):
    class WithoutAlias(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith(("transformer_engine", "ottava.compat"))
            return super().find_class(module, name)

    layer = te.Linear(16, 16)
    assert torch.equal(WithoutAlias(io.BytesIO(pickle.dumps(layer, protocol))).load().weight, layer.weight)


def test_classes_keep_their_signatures():
    assert list(inspect.signature(te.Linear).parameters)[2] == "sequence_parallel"
    assert te.Linear(16, 16, False).bias.shape == (16,)


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32, False))


def fit(model, optimizer, backward, device):
    x = torch.randn(64, 32, device=device)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = (model(x).float() - x).square().mean()
        backward(loss)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


def assert_trained_in_fp8(layers, history, gradient_max):
    """Each step left an amax for the input, the weight and the gradient."""
    for layer in layers:
        forward, backward = layer.fp8_meta["scaling_fwd"], layer.fp8_meta["scaling_bwd"]
        assert layer.fp8 and layer.fp8_meta["fp8_max_bwd"] == gradient_max
        assert forward.amax_history.shape == (history, 3) and forward.scale.dtype == torch.float32
        assert (forward.amax_history[:, :2] > 0).sum(0).tolist() == [STEPS, STEPS]
        assert (backward.amax_history[:, 0] > 0).sum() == STEPS


@pytest.fixture
def accelerator_with():
    yield lambda **recipe: Accelerator(mixed_precision="fp8", kwargs_handlers=[TERecipeKwargs(**recipe)])
    AcceleratorState._reset_state(reset_partial_state=True)


@with_fp8
def test_accelerate_converts_a_model_and_trains_it(accelerator_with):
    accelerator, plain = accelerator_with(fp8_format="E4M3", amax_history_len=16, amax_compute_algo="max"), network()
    start = copy.deepcopy(plain.state_dict())
    model, optimizer = accelerator.prepare(plain, torch.optim.Adam(plain.parameters(), 1e-2))
    assert [type(module) for module in model] == [ottava.Linear, ottava.LayerNorm, nn.GELU, ottava.Linear]
    assert all(torch.equal(parameter.cpu(), start[name]) for name, parameter in model.named_parameters())
    fit(model, optimizer, accelerator.backward, accelerator.device)
    assert_trained_in_fp8([model[0], model[3]], 16, 448)
    model.eval()(torch.randn(8, 32, device=accelerator.device))
    assert not model[0].fp8


@with_fp8
def test_accelerate_says_where_mxfp8_is_not_available(accelerator_with):
    model = network()
    with pytest.raises(ValueError, match="MXFP8 block scaling is not available"):
        accelerator_with(use_mxfp8_block_scaling=True).prepare(model, torch.optim.Adam(model.parameters()))


def fabric_with(**options):
    recipe = {"fp8_format": "HYBRID", "amax_history_len": 16}
    precision = TransformerEnginePrecision(weights_dtype=torch.bfloat16, recipe=recipe, **options)
    return Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=1, plugins=precision)


def fit_with(fabric, model):
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.Adam(wrapped.parameters(), 1e-2))
    fit(wrapped, optimizer, fabric.backward, fabric.device)


@with_fp8
def test_lightning_converts_a_model_and_trains_it():
    fit_with(fabric_with(), model := network())
    assert [type(module) for module in model] == [ottava.Linear, ottava.LayerNorm, nn.GELU, ottava.Linear]
    assert_trained_in_fp8([model[0], model[3]], 16, 57344)


@with_fp8
def test_lightning_leaves_alone_a_model_that_has_te_layers():
    fit_with(fabric_with(), model := nn.Sequential(te.LayerNormMLP(32, 64), te.Linear(32, 32), nn.Linear(32, 32)))
    assert type(model[2]) is nn.Linear
    assert_trained_in_fp8([model[1]], 16, 57344)


@with_fp8
def test_lightning_builds_layers_from_the_arguments_of_torch_nn():
    fabric = fabric_with(replace_layers=True)
    with fabric.init_module():
        model = network()
        assert nn.Linear(16, 16, dtype=torch.float16).weight.dtype == torch.float16
        assert nn.LayerNorm(16, 1e-3, elementwise_affine=True).eps == 1e-3
        assert te.MultiheadAttention(32, 2, bias=False).qkv.weight_names[0] == "query_weight"
        with pytest.raises(NotImplementedError, match="always has a weight and a bias"):
            nn.LayerNorm(16, bias=False)
    assert list(dict(model.named_parameters())) == list(dict(network().named_parameters()))
    fit_with(fabric, model)
    assert_trained_in_fp8([model[0], model[3]], 16, 57344)
