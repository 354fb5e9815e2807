"""The forms of `_extra_state` that Transformer Engine (TE) writes."""

import io
import math

import pytest
import torch

from harness.saved_scales import (
    BACKWARD,
    DELAYED_CASES,
    EXTRA,
    FIELDS,
    FORWARD,
    GOLDEN,
    RECIPES,
    SCALES,
    Calls,
    as_tensor,
    bits,
    each_writer,
    pickled,
    saved,
)
from ottava._scaling.extra_state import decode, encode


@pytest.mark.parametrize("name", DELAYED_CASES)
def test_real_te_state_holds_the_scales_that_te_used(name):
    case = GOLDEN[name]
    assert case["scales"]
    for key, expected in case["scales"].items():
        module, _, attribute = key.partition(":scaling_")
        direction, field = attribute.split(".")
        scales = decode(case["trained_extra_state"][f"{module}._extra_state".lstrip(".")])
        assert bits([getattr(scales, f"{field}_{direction}")]) == bits([expected]), key
        assert bits(decode(encode(scales))) == bits(scales)


def test_real_te_attention_state_opens():
    scales = decode(GOLDEN["layer-default"]["trained_extra_state"]["self_attention.core_attention._extra_state"])
    assert [tuple(tensor.shape) for tensor in scales] == [(9,), (4, 9), (6,), (4, 6)]


def test_real_te_state_before_training_has_no_scales():
    states = [state for case in GOLDEN.values() for key, state in case["state"].items() if key.endswith("_extra_state")]
    assert {decode(state) for state in states} == {None}


@pytest.mark.parametrize("state", [None, {}, torch.empty(0), torch.empty(0, dtype=torch.bfloat16)])
def test_empty_forms_have_no_scales(state):
    assert decode(state) is None


@each_writer
@pytest.mark.parametrize("state", [None, {}, {"forward": {}, "backward": None}])
def test_serialized_empty_forms_have_no_scales(write, state):
    assert decode(write(state)) is None


@pytest.mark.parametrize(
    "name", ["Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling", "NVFP4BlockScaling", "CustomRecipe"]
)
def test_a_stateless_recipe_has_no_scales(recipe, name):
    state = {"recipe": recipe(name, fp8_gemm_fprop=recipe("MMParams"), fp8_quant_fwd_inp=recipe("QParams"))} | EXTRA
    assert decode(pickled(state)) is None
    assert decode(pickled({"forward": state, "backward": state})) is None


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("DelayedScaling", RECIPES),
        ("TEDelayedScaling", "megatron.core.extensions.transformer_engine"),
        ("TEDelayedScaling", "megatron.core.transformer.custom_layers.transformer_engine"),
    ],
)
def test_te_2_and_megatron_pickles_open(recipe, name, module, protocol):
    assert bits(decode(pickled({"recipe": recipe(name, module)} | FIELDS | EXTRA, protocol))) == bits(SCALES)


@each_writer
def test_a_format_pickled_by_name_opens(recipe, write):
    by_name = Calls(getattr, type(recipe().fp8_format), "HYBRID")
    assert bits(decode(write({"recipe": recipe(fp8_format=by_name)} | FIELDS))) == bits(SCALES)


def test_te_ops_state_joins_its_two_directions(recipe):
    shared = {"recipe": recipe()} | EXTRA
    assert bits(decode(pickled({"forward": shared | FORWARD, "backward": shared | BACKWARD}))) == bits(SCALES)


@pytest.mark.parametrize("write", [pickled, saved, lambda state: as_tensor(saved(state).getvalue()), dict])
@pytest.mark.parametrize("device", ["cpu", "cuda:3"])
def test_te_1_state_opens_on_the_cpu(monkeypatch, write, device):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    inverses = {"scale_inv_fwd": 1 / SCALES.scale_fwd, "scale_inv_bwd": 1 / SCALES.scale_bwd}
    buffers = {"global_fp8_buffer": {"FWD_AMAX_1": [SCALES.amax_history_fwd[0]]}, "global_fp8_state": {1: None}}
    assert bits(decode(write(FIELDS | inverses | buffers | EXTRA))) == bits(SCALES)


def test_te_1_checkpoint_file_opens_as_documented(tmp_path):
    torch.save({"_extra_state": saved(FIELDS)}, tmp_path / "te1.pt")
    with torch.serialization.safe_globals([io.BytesIO]):
        checkpoint = torch.load(tmp_path / "te1.pt", map_location="cpu", weights_only=True)
    assert bits(decode(checkpoint["_extra_state"])) == bits(SCALES)


@each_writer
def test_te_views_keep_their_offsets_and_strides(write):
    views = {name: torch.stack([tensor + 1, tensor], -1)[..., 1] for name, tensor in FIELDS.items()}
    views["amax_history_fwd"] = SCALES.amax_history_fwd.T.contiguous().T
    assert bits(decode(write(views))) == bits(SCALES)


@pytest.mark.parametrize("write", [pickled, saved, dict])
def test_non_finite_amaxes_from_te_become_zero(write):
    history = torch.tensor([[0.0, 0.0], [math.inf, 2.0], [3.0, math.nan], [1.0, 0.0]])
    scales = decode(write(FIELDS | {"amax_history_bwd": history}))
    assert scales.amax_history_bwd.tolist() == [[0, 0], [0, 2], [3, 0], [1, 0]]
    assert history[1, 0] == math.inf
