"""Transformer Engine's dotted names, and the ones that Ottava lacks, under `import ottava as te`."""

import importlib
import importlib.util
import inspect
import pickle
import re

import pytest
import torch

import ottava as te
from harness import DOCS
from ottava._core import absent
from ottava._runtime import availability, hardware
from ottava.compat._layout import SUBMODULES

PAGE = (DOCS / "transformer-engine.md").read_text(encoding="utf-8")


def test_submodules_are_attributes_and_can_be_imported():
    from ottava.attention.rope import RotaryPositionEmbedding
    from ottava.common import recipe
    from ottava.common.recipe import Format

    assert te.attention.rope.RotaryPositionEmbedding is RotaryPositionEmbedding is te.RotaryPositionEmbedding
    assert (recipe.DelayedScaling, Format) == (te.recipe.DelayedScaling, te.recipe.Format)
    assert te.distributed.checkpoint is te.checkpoint
    assert isinstance(te.LayerNormMLP(16, 16), te.module.base.TransformerEngineBaseModule)
    assert not isinstance(torch.nn.Linear(1, 1), te.module.base.TransformerEngineBaseModule)


@pytest.mark.parametrize("kind", ["fp8", "fp8_block_scaling", "mxfp8", "nvfp4"])
def test_support_checks_give_the_reason(kind, monkeypatch):
    monkeypatch.setattr(availability, "_current_support", lambda: hardware.Support("no kernels", "", "no blocks"))
    expected = getattr(te, f"is_{kind}_available")(return_reason=True)
    assert getattr(te.fp8, f"check_{kind}_support")() == expected
    assert getattr(te.quantization.FP8GlobalStateManager, f"is_{kind}_available")() == expected


def test_the_manager_describes_the_innermost_region():
    manager, recipe = te.fp8.FP8GlobalStateManager, te.recipe.DelayedScaling(margin=3)
    with te.autocast(recipe=recipe):
        assert (manager.is_fp8_enabled(), manager.get_fp8_recipe()) == (True, recipe)
        with te.autocast(enabled=False):
            assert not manager.is_fp8_enabled()
    assert (manager.is_fp8_enabled(), manager.get_fp8_recipe()) == (False, te.get_default_recipe())


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: te.onnx_export(True), "onnx_export: it has no ONNX export.*export_state_dict"),
        (lambda: te.tensor.NVFP4Tensor(), "NVFP4Tensor.*Modules take and return plain tensors"),
        (lambda: te.recipe.CustomRecipe(qfactory=None), "CustomRecipe.*Use DelayedScaling"),
        (lambda: te.module.base.initialize_ub([1, 1], 2), "initialize_ub: it has no userbuffers"),
    ],
)
def test_using_an_absent_name_says_what_to_do(use, advice):
    with pytest.raises(NotImplementedError, match=f"Ottava does not support {advice}"):
        use()


def test_an_absent_name_is_harmless_until_it_is_called():
    from ottava import GatedDeltaNetAttention
    from ottava.recipe import CustomRecipe

    class Attention(GatedDeltaNetAttention):
        def __init__(self): ...

    assert not isinstance(te.get_default_recipe(), CustomRecipe | te.Float8Tensor)
    assert pickle.loads(pickle.dumps(CustomRecipe)) is te.fp8.CustomRecipe
    assert inspect.unwrap(GatedDeltaNetAttention) is GatedDeltaNetAttention and inspect.signature(
        GatedDeltaNetAttention
    )
    with pytest.raises(NotImplementedError, match="GatedDeltaNetAttention"):
        Attention()
    with pytest.raises(AttributeError, match="Ottava does not support DType"):
        _ = te.DType.kFloat8E4M3


@pytest.mark.parametrize(
    "statement",
    ["import ottava.ep", "from ottava import ep", "from ottava.ep import ep_dispatch"],
)
def test_an_absent_module_fails_to_import_so_that_a_caller_can_fall_back(statement):
    with pytest.raises(ImportError, match=r"Ottava does not support ep.*all_to_all_single"):
        exec(statement, {})


def test_an_absent_module_is_no_attribute():
    with pytest.raises(AttributeError, match=r"Ottava does not support debug.*monitor"):
        te.debug.initialize()


def test_other_names_fail_as_usual():
    assert not any(hasattr(module, name) for module in (te, te.recipe, te.fp8) for name in ("Linaer", "__wrapped__"))
    assert importlib.util.find_spec("ottava.linaer") is None
    with pytest.raises(ImportError, match=r"Ottava.* has no ottava\.utils\.make_weak_ref"):
        from ottava.utils import make_weak_ref  # noqa: F401


@pytest.mark.parametrize("path", ["ottava", "ottava.recipe", *(p for p in SUBMODULES if p.startswith("ottava."))])
def test_listings_hold_only_what_works(path):
    module = importlib.import_module(path)
    assert set(module.__all__) <= dict(inspect.getmembers(module)).keys()
    assert not set(dir(module)) & {*absent.NAMES, *absent.MODULES}


def test_the_page_names_every_submodule_and_query():
    paths = [path.removeprefix("ottava.") for path in SUBMODULES if path.startswith("ottava.")]
    names = {word for path in paths for word in path.split(".")} | {*te.compat._queries.__all__, *absent.MODULES}
    assert names - set(re.findall(r"\w+", PAGE)) == set()


def test_the_version_of_cudnn(monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: 91002)
    assert te.get_cudnn_version() == te.utils.get_cudnn_version() == (9, 10, 2)


def test_the_initializers():
    from ottava.utils import init_method_normal, scaled_init_method_normal

    methods = {"init_method": init_method_normal(0.6), "output_layer_init_method": scaled_init_method_normal(0.6, 18)}
    mlp = pickle.loads(pickle.dumps(te.LayerNormMLP(256, 256, **methods)))
    mlp.reset_parameters()
    assert [mlp.fc1_weight.std().item(), mlp.fc2_weight.std().item()] == pytest.approx([0.6, 0.1], rel=0.02)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_rotary_results_are_contiguous(layout, device):
    rope, x = te.attention.rope, torch.randn(3, 6, 6, 48, device=device).permute(1, 2, 0, 3).transpose(0, 1)
    angles = te.RotaryPositionEmbedding(16)(6).to(device)

    def results(x):
        fused = rope.apply_fused_qkv_rotary_pos_emb(x, angles, angles, [16, 16, 16], layout)
        return rope.apply_rotary_pos_emb(x, angles, layout), *fused

    for actual, expected in zip(results(x), results(x.contiguous()), strict=True):
        assert actual.is_contiguous() and expected.is_contiguous()
        assert torch.equal(actual, expected)
