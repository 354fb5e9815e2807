"""The recipes as data, and the accumulation that each asks of its GEMMs."""

import dataclasses

import pytest
import torch

import ottava
from harness.modules import assert_equal, build, step
from ottava._ops import reference
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, MMParams

KINDS = (DelayedScaling, Float8CurrentScaling, Float8BlockScaling)


def test_format_ranges():
    ranges = {choice.name: (choice.value.max_fwd, choice.value.max_bwd) for choice in Format}
    assert ranges == {"E4M3": (448, 448), "E5M2": (57344, 57344), "HYBRID": (448, 57344), "E2M1": (6, 6)}


def test_predicates():
    names = ("delayed", "float8_current_scaling", "float8_per_tensor_scaling", "float8_block_scaling")
    found = [[name for name in (*names, "mxfp8", "nvfp4", "custom") if getattr(kind(), name)()] for kind in KINDS]
    assert found == [[names[0], names[2]], [names[1], names[2]], [names[3]]]


def test_recipes_compare_by_value():
    assert ottava.get_default_recipe() == DelayedScaling() != DelayedScaling(margin=1)
    assert dataclasses.replace(DelayedScaling(), margin=1) == DelayedScaling(1)


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        *((kind, {"fp8_format": refused}, ValueError) for kind in KINDS for refused in (Format.E5M2, Format.E2M1)),
        (Float8CurrentScaling, {"backward_override": "exact"}, ValueError),
        (DelayedScaling, {"backward_override": "dequantized"}, ValueError),
        (ottava.recipe.NVFP4BlockScaling, {"fp8_format": Format.HYBRID}, ValueError),
        (ottava.recipe.NVFP4BlockScaling, {"row_scaled_activation": True}, NotImplementedError),
        (DelayedScaling, {"margin": float("nan")}, ValueError),
        (DelayedScaling, {"amax_history_len": 0}, ValueError),
        (DelayedScaling, {"amax_compute_algo": "mean"}, ValueError),
        (DelayedScaling, {"scaling_factor_compute_algo": "max"}, ValueError),
        (Float8CurrentScaling, {"fp8_gemm_fprop": True}, ValueError),
        (Float8BlockScaling, {"w_block_scaling_dim": 3}, ValueError),
        (Float8BlockScaling, {"x_block_scaling_dim": 2}, NotImplementedError),
        (Float8BlockScaling, {"fp8_gemm_wgrad": MMParams(False)}, ValueError),
    ],
)
def test_a_bad_field_raises_when_given_or_set_later(kind, options, error):
    with pytest.raises(error):
        kind(**options)
    recipe = kind()
    vars(recipe).update(options)
    with pytest.raises(error), ottava.autocast(recipe=recipe):
        pytest.fail("The region was entered")


def test_retired_keywords_are_taken_at_their_defaults_only():
    assert DelayedScaling(interval=1, override_linear_precision=(False, False, False)) == DelayedScaling()
    for options in ({"interval": 2}, {"override_linear_precision": (False, False, True)}):
        with pytest.raises(NotImplementedError, match="retired"):
            DelayedScaling(**options)
    with pytest.raises(TypeError, match="amax_history_length"):
        DelayedScaling(amax_history_length=4)


def test_a_subclass_runs_as_its_base():
    class Custom(Float8BlockScaling):
        pass

    module, x = build("Linear"), torch.randn(5, 64)
    assert_equal(step(module, x, "block", recipe=Custom()), step(module, x, "block"))


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (DelayedScaling(), ("fast", "bounded", "promoted")),
        (Float8CurrentScaling(), ("fast", "bounded", "promoted")),
        (
            Float8CurrentScaling(fp8_gemm_fprop=MMParams(), fp8_gemm_dgrad=MMParams(False)),
            ("promoted", "fast", "promoted"),
        ),
        (Float8CurrentScaling(fp8_gemm_wgrad=MMParams(False)), ("fast", "bounded", "fast")),
        (Float8BlockScaling(), ("promoted", "promoted", "promoted")),
    ],
)
def test_accumulation_of_fprop_dgrad_and_wgrad(recipe, expected, monkeypatch):
    by_shape, gemm = {}, reference.gemm

    def spy(a, b, dtype, accumulate, *rest, **named):
        by_shape[len(a.data), len(b.data)] = accumulate
        return gemm(a, b, dtype, accumulate, *rest, **named)

    monkeypatch.setattr(reference, "gemm", spy)
    step(build("Linear"), torch.randn(5, 64), "current", recipe=recipe)
    assert (by_shape[5, 96], by_shape[5, 64], by_shape[96, 64]) == expected
