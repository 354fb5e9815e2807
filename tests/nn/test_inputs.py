"""Awkward shapes, layouts and values, in every recipe and every kind of model."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ottava
from harness.modules import BF16, RECIPES, assert_equal, build, check, gap, region, scaling_state
from harness.subjects import FP8, KINDS, assert_near, batch, every_kind, every_recipe, forward, make, step
from ottava._nn.mlp import ACTIVATIONS

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("mode", RECIPES)
def test_thousands_of_tokens_that_fill_no_tile(mode, device):
    check("LayerNormMLP", mode, (4092, 32), 32, device, BF16)


@every_recipe
@every_kind
def test_any_token_count_is_accurate(kind, mode):
    model = make(kind, mode)
    for tokens in (1, 7, 50):
        x = torch.randn(tokens, 1, 32)
        exact = step(model, x, "plain")
        ours = step(model, x, mode)
        assert not torch.equal(ours["output"], exact["output"])
        assert_near(ours, exact)


@seeded
@given(st.sampled_from(FP8), st.integers(1, 150), st.integers(1, 150), st.integers(1, 150), st.integers(1, 40))
def test_rows_of_zeros_change_neither_scales_nor_gradients(mode, tokens, width, inner, extra):
    torch.manual_seed(0)
    module, x, grad = build("Linear", width, inner), torch.randn(tokens, width), torch.randn(tokens, inner)
    other, (longer_x, longer_grad) = copy.deepcopy(module), (torch.cat((t, 0 * t[[0] * extra])) for t in (x, grad))
    expected, actual = step(module, x, mode, grad), step(other, longer_x, mode, longer_grad)
    assert not actual["input"][tokens:].any()
    torch.testing.assert_close(actual | {name: actual[name][:tokens] for name in ("output", "input")}, expected)
    assert_equal(scaling_state(other), scaling_state(module))


@every_recipe
@every_kind
@pytest.mark.parametrize("first", [True, False], ids=["as the first step", "later"])
def test_no_tokens_give_zero_gradients_and_spoil_no_scale(first, kind, mode):
    model, x = make(kind, mode), batch()
    expected = step(copy.deepcopy(model) if first else model, x, mode, 1e-9)
    results = step(model, batch(tokens=0), mode)
    assert results["output"].shape == (0, 2, 32)
    assert not any(tensor.any() for tensor in results.values())
    assert_equal(step(model, x, mode, 1e-9), expected)


@st.composite
def layouts(draw, dims=3):
    """A function that copies a tensor into memory with its dimensions in any order, with gaps, and at an offset."""
    order = draw(st.permutations(range(dims)))
    steps, starts = (draw(st.lists(st.integers(low, 3), min_size=dims, max_size=dims)) for low in (1, 0))

    def relaid(tensor):
        room = [start + size * step for start, size, step in zip(starts, tensor.shape, steps, strict=True)]
        memory = torch.empty_permuted(room, order, dtype=tensor.dtype, device=tensor.device).fill_(torch.nan)
        return memory[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))].copy_(tensor)

    return relaid


@seeded
@given(st.sampled_from(KINDS), st.sampled_from(FP8), st.integers(1, 9), st.integers(1, 3), layouts(), layouts())
def test_any_layout_gives_the_results_of_a_contiguous_copy(kind, mode, sequence, size, of_input, of_grad):
    torch.manual_seed(0)
    model, (x, grad) = make(kind, mode), torch.randn(2, sequence, size, 32)
    assert_equal(step(copy.deepcopy(model), of_input(x), mode, of_grad(grad)), step(model, x, mode, grad))


@pytest.mark.parametrize("mode", RECIPES)
def test_channels_last_on_the_kernels(mode, kernel_device):
    module = build("LayerNormLinear", 32, 48, kernel_device, BF16)
    x, grad = (torch.randn(2, 3, 5, width).to(kernel_device, BF16) for width in (32, 48))
    relaid_x, relaid_grad = (t.contiguous(memory_format=torch.channels_last) for t in (x, grad))
    assert_equal(step(copy.deepcopy(module), relaid_x, mode, relaid_grad), step(module, x, mode, grad))


@seeded
@given(st.sampled_from(FP8), st.booleans(), st.lists(st.integers(-30, 30), min_size=3, max_size=3), st.integers(1, 140))
def test_a_power_of_two_in_any_operand_passes_through_exactly(mode, stored, exponents, tokens):
    def results(of_input, of_weight, of_grad):
        with ottava.quantized_model_init(stored, RECIPES[mode][0]):
            module = ottava.Linear(144, 32, bias=False, init_method=lambda w: w.copy_(of_weight * weight), device="cpu")
        found = [step(module, size * of_input * x, mode, size * of_grad * grad) for size in (1, 3)][1]
        units = {"output": of_input * of_weight, "input": of_grad * of_weight, "weight": of_grad * of_input}
        return {name: found[name] / unit for name, unit in units.items()}

    torch.manual_seed(0)
    x, weight, grad = torch.randn(tokens, 144), torch.randn(32, 144), torch.randn(tokens, 32)
    assert_equal(results(*(2.0**exponent for exponent in exponents)), results(1, 1, 1))


@every_recipe
@pytest.mark.parametrize("stored", [False, True])
def test_rows_blocks_and_weights_of_zeros_give_exact_zeros(stored, mode):
    weight, x, grad = torch.randn(256, 256), torch.randn(130, 256), torch.randn(130, 256)
    weight[:128], x[3], x[:, 128:], grad[:128] = 0, 0, 0, 0
    for values in (weight, 0 * weight):
        with ottava.quantized_model_init(stored, RECIPES[mode][0]):
            module = ottava.Linear(256, 256, bias=False, init_method=lambda w, v=values: w.copy_(v), device="cpu")
        for _ in range(2):
            results = step(module, x, mode, grad)
            for name, exact in {"output": x @ values.T, "input": grad @ values, "weight": grad.T @ x}.items():
                assert not results[name][exact == 0].any()
                assert gap(results[name], exact) <= 0.1 * exact.norm()
        assert all((t > 0).all() and t.isfinite().all() for key, t in scaling_state(module).items() if "scale" in key)


@every_recipe
def test_a_fresh_adapter_learns_from_tiny_gradients(mode):
    adapter = torch.nn.Sequential(build("Linear", 32, 16, bias=False), build("Linear", 16, 32, bias=False))
    torch.nn.init.zeros_(adapter[1].weight)
    exact, x = copy.deepcopy(adapter), batch()
    for _ in range(3):
        assert_near(step(adapter, x, mode, 1e-9), step(exact, x, "plain", 1e-9))
        if not adapter[1].weight.any():
            adapter[1].weight.data = exact[1].weight.data = 1e-7 * torch.randn(32, 16)


@every_recipe
@every_kind
def test_a_thousandfold_jump_stays_finite_and_the_next_step_is_accurate(kind, mode):
    model, x = make(kind, mode), batch()
    exact = step(model, x, "plain", 1000.0)
    step(model, x, mode)
    assert all(tensor.isfinite().all() for tensor in step(model, x, mode, 1000.0).values())
    for _ in range(4 if mode == "delayed" else 0):  # A saturated gradient hides its size from the next GEMM down.
        step(model, x, mode, 1000.0)
    assert_near(step(model, x, mode, 1000.0), exact)


@every_recipe
@every_kind
@pytest.mark.parametrize(("bad", "where"), [(torch.nan, 0), (torch.inf, 0), (torch.nan, 1), (-torch.inf, 1)])
def test_a_bad_input_or_gradient_shows_and_the_next_step_is_accurate(bad, where, kind, mode):
    model, clean = make(kind, mode), (batch(), batch(1e-6))
    exact, spoiled = step(model, clean[0], "plain", clean[1]), [tensor.clone() for tensor in clean]
    spoiled[where][4, 1, 9] = bad
    step(model, clean[0], mode, clean[1])
    results = step(model, spoiled[0], mode, spoiled[1])
    assert not results[("output", "input")[where]][4, 1].isfinite().any()
    assert not any(grad.isfinite().all() for name, grad in results.items() if grad.ndim == 2)
    assert all(tensor.isfinite().all() for tensor in scaling_state(model).values())
    assert_near(step(model, clean[0], mode, clean[1]), exact)


@pytest.mark.parametrize(
    ("activation", "mode"), [*((name, "current") for name in ACTIVATIONS), ("relu", "delayed"), ("reglu", "block")]
)
def test_no_activation_swallows_a_nan(activation, mode):
    module = build("LayerNormMLP", 32, 32, activation=activation)
    module.fc1_weight.data[5, 5] = torch.nan
    with torch.no_grad():
        assert forward(module, batch(), mode).isnan().all()


@pytest.mark.parametrize("activation", ["relu", "sreglu", "clamped_swiglu"])
def test_no_kernel_that_clamps_swallows_a_nan(activation, kernel_device):
    module = build("LayerNormMLP", 32, 32, kernel_device, BF16, activation=activation)
    for row in (5, -5):
        spoiled = copy.deepcopy(module)
        spoiled.fc1_weight.data[row, 5] = torch.nan
        with torch.no_grad(), region("current", kernel_device):
            assert spoiled(batch().to(kernel_device, BF16)).isnan().all()


def test_two_hundred_sequence_lengths_need_few_kernels(ragged, monkeypatch):
    """The models take turns. Which kernel makes a plain product may change with the number of tokens."""
    runs = [(make("layer", mode, dtype=BF16), mode) for mode in RECIPES] + [
        (make("stored", "block", dtype=BF16), "block")
    ]
    loaded = ragged.pose_idly(monkeypatch)
    for length in range(1, 201):
        model, mode = runs[length % len(runs)]
        step(model, torch.zeros(length, 1, 32, dtype=BF16), mode)
        if length == len(runs):
            first = len(loaded)
    assert first > 30
    assert loaded.count("gemm_small_m_kernel") == 3 * 3  # Tiles of 8, 16 and 32 rows, for each of a layer's epilogues.
    assert sum(name != "gemm_small_m_kernel" for name in loaded[first:]) <= 4
