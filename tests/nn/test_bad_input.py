"""A mistake raises before any kernel is launched, says what is wrong, and leaves scaling state as it was."""

import contextlib
import copy

import pytest
import torch

import ottava
from harness.modules import BF16, assert_equal, build, region, scaling_state
from harness.subjects import batch, every_kind, every_recipe, make, step
from ottava.recipe import DelayedScaling, Float8CurrentScaling, Recipe

ERRORS = ValueError, TypeError, RuntimeError
SPOILED = {
    "shape": lambda tensor: tensor[..., 1:],
    "dtype": lambda tensor: tensor.double(),
    "device": lambda tensor: tensor.to("meta"),
}
X = torch.zeros(6, 2, 32, dtype=BF16)
BAD_CALLS = {
    "attn_mask_type": {"self_attn_mask_type": "casual"},
    "window_size": {"window_size": (1, 2, 3)},
    "attention_mask": {"attention_mask": torch.zeros(5, 5, dtype=torch.bool)},
    "rotary_pos_emb": {"rotary_pos_emb": torch.zeros(5, 1, 1, 8)},
    "core_attention_bias_type": {"core_attention_bias_type": "relative"},
    "core_attention_bias": {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(7, 7)},
    "alibi_slopes": {"core_attention_bias_type": "alibi", "alibi_slopes": torch.zeros(3)},
    "cu_seqlens_q": {"self_attn_mask_type": "padding", "cu_seqlens_q": torch.zeros(3)},
    "softcap": {"softcap": -1.0},
    "encoder_output": {"encoder_output": X},
    "inference_params": {"inference_params": {}},
}


def assert_refused(model, launches, call, match, mode="delayed"):
    """The error is caught inside the region, which goes on to end as usual."""
    launches.clear()
    with region(mode), pytest.raises(ERRORS, match=match):
        call()
    assert not launches
    assert not scaling_state(model)


@every_recipe
@pytest.mark.parametrize(
    "kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention", "TransformerLayer"]
)
def test_a_bad_input_launches_nothing(kind, mode, launches):
    module = build(kind, 32, 32, dtype=BF16)
    for x, match in (
        (X[..., 1:], "last dimension must be 32"),
        (X[0, 0, 0], "last dimension|hidden_states"),
        (X.long(), "input must be bfloat16, float16 or float32"),
        (X.half(), "Cast one, or use torch.autocast"),
        (X.to("meta"), "input is on meta"),
    ):
        assert_refused(module, launches, lambda x=x: module(x), match, mode)
    with region(mode):
        module(X)
    assert launches


@pytest.mark.parametrize("kind", ["converted", "converted-stored"])
def test_a_bad_input_to_a_converted_layer_launches_nothing(kind, launches):
    model = make(kind, "delayed", dtype=BF16)
    for part in (model.mixer.k_proj, model.mlp):
        # An input in FP64 goes to the layer's own forward, so half precision stands for the wrong dtype.
        for spoil in (SPOILED | {"dtype": torch.Tensor.half}).values():
            assert_refused(model, launches, lambda part=part, spoil=spoil: part(spoil(X)), "input")


@pytest.mark.parametrize("flaw", ["dtype", "device"])
def test_a_parameter_that_does_not_fit_the_input_is_named(flaw, launches):
    layer, converted = make("layer", "delayed", dtype=BF16), make("converted", "delayed", dtype=BF16)
    for module, name in (
        (layer.layernorm_mlp, "fc2_bias"),
        (layer.self_attention.layernorm_qkv, "layer_norm_bias"),
        (converted.mixer.k_proj, "bias"),
        (converted.mlp, "down_proj.weight"),
    ):
        owner, _, own = name.rpartition(".")
        setattr(module.get_submodule(owner), own, torch.nn.Parameter(SPOILED[flaw](module.get_parameter(name))))
        assert_refused(module, launches, lambda module=module: module(X), f"parameter {name} is")


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("kind", ["layer", "stored"])
def test_a_bad_option_is_named_and_launches_nothing(kind, name, launches):
    layer = make(kind, "delayed", dtype=BF16)
    assert_refused(layer, launches, lambda: layer(X, **BAD_CALLS[name]), name)


@pytest.mark.parametrize("flaw", SPOILED)
@pytest.mark.parametrize(
    "kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention", "TransformerLayer"]
)
def test_each_bad_parameter_is_found_before_any_launch(kind, flaw, launches):
    original = build(kind, 32, 32, dtype=BF16)
    for name, parameter in original.named_parameters():
        module = copy.deepcopy(original)
        owner, _, name = name.rpartition(".")
        setattr(module.get_submodule(owner), name, torch.nn.Parameter(SPOILED[flaw](parameter.detach())))
        joined = name.startswith(("query", "key", "value"))
        match = "parameter|input is" if flaw != "shape" else name.rpartition("_")[2] if joined else name
        assert_refused(module, launches, lambda module=module: module(X), match)


@every_recipe
@every_kind
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("first", [True, False], ids=["as the first step", "later"])
def test_training_goes_on_as_if_a_region_that_failed_had_not_run(first, error, kind, mode):
    model, x = make(kind, mode), batch(3)
    if not first:
        step(model, batch(), mode)
    other = copy.deepcopy(model)
    with contextlib.suppress(error), region(mode), region(mode):
        model(batch(1000))
        raise error
    assert_equal(step(model, x, mode, 3), step(other, x, mode, 3))
    assert_equal(scaling_state(model), scaling_state(other))


@pytest.mark.parametrize("kind", ["layer", "stored"])
@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling(), DelayedScaling(amax_history_len=2)])
def test_a_region_that_fails_under_other_settings_leaves_the_saved_state_as_it_was(recipe, kind):
    model = make(kind, "delayed")
    for size in (3, 2, 1):
        step(model, batch(size), "delayed", size)
    before = copy.deepcopy(model.state_dict())
    with contextlib.suppress(MemoryError), region("plain", recipe=recipe):
        model(batch())
        raise MemoryError
    assert_equal(model.state_dict(), before)


def test_a_calibration_that_fails_leaves_the_one_before():
    model = make("layer", "delayed")
    with ottava.autocast(False, True):
        model(batch())
    before = copy.deepcopy(model.state_dict())
    with contextlib.suppress(MemoryError), ottava.autocast(False, True):
        model.layernorm_mlp.fc2_weight.data *= 1024
        model(batch())
        raise MemoryError
    model.layernorm_mlp.fc2_weight.data /= 1024
    assert_equal(model.state_dict(), before)


def test_an_inner_region_that_fails_records_nothing_when_the_outer_goes_on():
    module = build("Linear", 32, 32)
    step(module, batch(), "delayed")
    before = copy.deepcopy(module.state_dict())
    with region("delayed"), contextlib.suppress(MemoryError), region("delayed"):
        module(batch(1e6))
        raise MemoryError
    assert_equal(module.state_dict(), before)


@pytest.mark.parametrize(
    ("mistake", "match"),
    [
        (lambda: ottava.Linear(32.0, 32), "Sizes must be integers"),
        (lambda: ottava.Linear(32, 32, params_dtype=torch.int8), "params_dtype"),
        (lambda: ottava.Linear(32, 32, init_method="xavier"), "init_method"),
        (lambda: ottava.Linear(32, 32, parallel_mode="row", tp_group="tp"), "tp_group"),
        (lambda: ottava.LayerNorm(32, eps=float("nan")), "eps"),
        (lambda: ottava.TransformerLayer(32, 32, 2, layernorm_epsilon=-1), "eps"),
        (lambda: ottava.TransformerLayer(32, 32, 2, hidden_dropout="0.1"), "hidden_dropout"),
        (lambda: build("TransformerLayer", 32)((X,)), "hidden_states must be a tensor, not tuple"),
        (lambda: build("TransformerLayer", 32)(X.float(), rotary_pos_emb=3), "rotary_pos_emb"),
        (lambda: build("Linear", 32)(inp=X[0].to_sparse()), "inp must be a dense tensor"),
        (lambda: build("Linear", 32)(None), "inp must be a tensor"),
        (lambda: ottava.DotProductAttention(1, 32)(X[:, :, None], *[X[:, :, None].to_sparse()] * 2), "key_layer"),
        (lambda: ottava.autocast(amax_reduction_group="dp"), "amax_reduction_group"),
        (lambda: ottava.autocast(recipe=Recipe()).__enter__(), "only the base"),
        (lambda: DelayedScaling(amax_history_len=2**21), "amax_history_len"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(mistake, match):
    with pytest.raises(ERRORS, match=match):
        mistake()
