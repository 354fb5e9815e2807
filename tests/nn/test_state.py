"""State dicts, copies and moves."""

import copy
import functools
import io
import pickle

import pytest
import safetensors.torch
import torch

import ottava
from harness.modules import BF16, MODULES, arguments, assert_equal, build, region, scaling_state, step
from ottava.recipe import DelayedScaling

NORM = {"layer_norm_weight": [64], "layer_norm_bias": [64]}
EXTRA = {"_extra_state": [0]}
LINEAR = {"weight": [96, 64], "bias": [96]} | EXTRA
MLP = NORM | {"fc1_weight": [96, 64], "fc1_bias": [96], "fc2_weight": [64, 96], "fc2_bias": [64]} | EXTRA
QKV = {"query_weight": [64, 64], "key_weight": [32, 64], "value_weight": [32, 64]}
QKV |= {"query_bias": [64], "key_bias": [32], "value_bias": [32]} | EXTRA
AFTER_QKV = {"core_attention._extra_state": [0], "proj.weight": [64, 64], "proj.bias": [64], "proj._extra_state": [0]}


def under(prefix, shapes):
    return {f"{prefix}.{key}": shape for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("LayerNorm", {}, {"weight": [64], "bias": [64]} | EXTRA),
        ("RMSNorm", {}, {"weight": [64]} | EXTRA),
        ("Linear", {}, LINEAR),
        (
            "Linear",
            {"bias": False, "parameters_split": ("a_", "b")},
            {"a_weight": [48, 64], "b_weight": [48, 64]} | EXTRA,
        ),
        ("LayerNormLinear", {"bias": False}, NORM | {"weight": [96, 64]} | EXTRA),
        ("LayerNormLinear", {"normalization": "RMSNorm"}, {"layer_norm_weight": [64]} | LINEAR),
        ("LayerNormMLP", {"activation": "swiglu"}, MLP | {"fc1_weight": [192, 64], "fc1_bias": [192]}),
        ("MultiheadAttention", {"num_gqa_groups": 1, "fuse_qkv_params": True}, under("qkv", LINEAR) | AFTER_QKV),
        (
            "TransformerLayer",
            {"num_gqa_groups": 2},
            under("self_attention", under("layernorm_qkv", NORM | QKV) | AFTER_QKV) | under("layernorm_mlp", MLP),
        ),
    ],
)
def test_keys_and_their_order(kind, options, expected):
    state = build(kind, **options).state_dict()
    assert [(key, list(value.shape)) for key, value in state.items()] == list(expected.items())


def test_the_rotary_embedding_saves_its_frequencies():
    assert {key: value.shape for key, value in ottava.RotaryPositionEmbedding(16).state_dict().items()} == {
        "inv_freq": (8,)
    }


def test_an_absent_bias_is_an_empty_tensor():
    bias = build("Linear", bias=False).bias
    assert (type(bias), bias.shape) == (torch.Tensor, (0,))


def trained(kind="TransformerLayer"):
    module = build(kind)
    for size in (3, 2):
        step(module, size * torch.randn(5, 2, 64), "delayed")
    return module


def assert_train_alike(a, b, size=1):
    for _ in range(2):
        x = size * torch.randn(5, 2, 64)
        assert_equal(step(a, x, "delayed"), step(b, x, "delayed"))
        assert_equal(scaling_state(a), scaling_state(b))


def through_torch(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("carry", [through_torch, through_safetensors])
@pytest.mark.parametrize("target", [build, trained])
def test_training_resumes_exactly(target, carry):
    source, resumed = trained(), target("TransformerLayer")
    resumed.load_state_dict(carry(source.state_dict()))
    assert_equal(resumed.state_dict(), source.state_dict())
    assert_train_alike(resumed, source)


def test_scales_that_high_precision_training_left_behind_stay_stale_through_a_state_dict():
    source, resumed = trained(), build("TransformerLayer")
    step(source, torch.randn(5, 2, 64))
    resumed.load_state_dict(source.state_dict())
    assert_train_alike(resumed, source, size=1000)


def test_high_precision_validation_does_not_drop_the_scales():
    module = trained()
    before = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        module(torch.randn(5, 2, 64))
    assert_equal(module.state_dict(), before)


def test_extra_state_is_a_safetensors_file_of_the_live_scales():
    module = trained("LayerNormMLP")
    blob, live = module.state_dict()["_extra_state"], scaling_state(module)
    assert (blob.dtype, blob.ndim) == (torch.uint8, 1)
    expected = {f"{field}_{side[-3:]}": value for (_, side, field), value in live.items()}
    assert_equal(safetensors.torch.load(blob.numpy().tobytes()), expected)
    assert (expected["amax_history_fwd"].shape, expected["amax_history_bwd"].shape) == ((4, 6), (4, 4))


def test_loading_keeps_the_live_tensors():
    module = trained("Linear")
    scale, history = module.fp8_meta["scaling_fwd"].scale, module.fp8_meta["scaling_fwd"].amax_history
    module.load_state_dict((other := trained("Linear")).state_dict())
    assert_equal((scale, history), (other.fp8_meta["scaling_fwd"].scale, other.fp8_meta["scaling_fwd"].amax_history))


@pytest.mark.parametrize("extra", ["missing", "empty", "none"])
def test_weights_without_scales_load_strictly_and_start_afresh(extra):
    fresh, module = build("TransformerLayer"), trained()
    state = {key: None if "_extra" in key and extra == "none" else value for key, value in fresh.state_dict().items()}
    if extra == "missing":
        state = {key: value for key, value in state.items() if "_extra" not in key}
    keys = list(state)
    module.load_state_dict(state, strict=True)
    assert list(state) == keys
    assert_train_alike(module, fresh)


def test_plain_pytorch_weights_load():
    theirs = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 96), torch.nn.RMSNorm(96, 1e-5))
    ours, x = torch.nn.Sequential(build("LayerNorm"), build("Linear"), build("RMSNorm", 96)), torch.randn(5, 64)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_partial_load_leaves_other_modules_scales_alone():
    module = trained()
    before = scaling_state(module.self_attention)
    module.load_state_dict(under("layernorm_mlp", build("LayerNormMLP").state_dict()), strict=False)
    assert_equal(scaling_state(module.self_attention), before)


def test_strict_loading_still_checks_other_keys():
    module = build("MultiheadAttention")
    state = module.state_dict() | {"core_attention.fused_attention._extra_state": None}  # From older checkpoints.
    assert not module.load_state_dict(state).unexpected_keys
    del state["proj.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*proj\.weight"):
        module.load_state_dict(state)


def test_damaged_or_foreign_scales_raise():
    module = trained("Linear")
    state, before = module.state_dict(), scaling_state(module)
    for blob in (state["_extra_state"][:-1], trained("LayerNormMLP").state_dict()["_extra_state"]):
        with pytest.raises(ValueError, match="_extra_state"):
            module.load_state_dict(state | {"_extra_state": blob})
    assert_equal(scaling_state(module), before)


def test_scales_from_transformer_engine_1_load():
    saved = {"scale_fwd": torch.full((3,), 5.0), "amax_history_fwd": torch.ones(4, 3)}
    saved |= {"scale_bwd": torch.full((2,), 7.0), "amax_history_bwd": torch.ones(4, 2)}
    torch.save(saved, blob := io.BytesIO())
    module = build("Linear")
    with torch.serialization.safe_globals([io.BytesIO]):
        module.load_state_dict(through_torch(module.state_dict() | {"_extra_state": blob}))
    assert_equal(list(scaling_state(module).values()), list(saved.values()))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), functools.partial(through_torch, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_has_scales_of_its_own(duplicate):
    source = trained()
    before, copied = scaling_state(source), duplicate(source)
    step(duplicate(source), 100 * torch.randn(5, 2, 64), "delayed")
    assert_equal(scaling_state(source), before)
    assert_train_alike(copied, source)


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial], ids=["lambda", "partial"])
def test_local_functions_do_not_stop_pickling(wrap):
    module = ottava.Linear(64, 16, init_method=wrap(lambda w: w.fill_(2)), device="cpu")
    step(module, torch.randn(5, 64), "delayed", recipe=DelayedScaling(amax_compute_algo=lambda h: h.amax(0)))
    restored, copied = pickle.loads(pickle.dumps(module)), copy.deepcopy(module)
    assert_equal(restored.state_dict(), module.state_dict())
    with pytest.raises(RuntimeError, match="init_method"):
        restored.reset_parameters()
    copied.weight.detach().zero_()
    copied.reset_parameters()
    assert_equal(copied.weight, module.weight)


@pytest.mark.parametrize("kind", MODULES)
def test_a_meta_module_is_initialized_later(kind, device):
    late = getattr(ottava, kind)(**arguments(kind), device="meta")
    assert all(parameter.is_meta for parameter in late.parameters())
    for module in late.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    torch.manual_seed(0)
    assert_equal(late.state_dict(), getattr(ottava, kind)(**arguments(kind), device=device).state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_module_takes_a_state_dict(assign):
    source = trained()
    with torch.device("meta"):
        late = ottava.TransformerLayer(**arguments("TransformerLayer"))
    assert all(parameter.is_meta for parameter in late.parameters())
    (late if assign else late.to_empty(device="cpu")).load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert_train_alike(late, source)


def test_a_change_of_dtype_leaves_the_scales_in_fp32():
    module = trained()
    before = scaling_state(module)
    assert_equal(scaling_state(module.to(BF16)), before)
    with region("delayed"):
        assert module(torch.randn(5, 2, 64).to(BF16)).dtype == BF16
