"""The rest of PyTorch works on these models as it does on its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ottava
from harness.modules import BF16, FP16, RECIPES, assert_equal, build, noise_like, region, scaling_state
from harness.subjects import (
    assert_near,
    batch,
    every_kind,
    every_recipe,
    forward,
    make,
    region_for,
    step,
    trainable_kinds,
)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def trained(kind, mode):
    """Its scales have a history, which a larger batch shows."""
    step(model := make(kind, mode), batch(), mode)
    return model


@every_recipe
@trainable_kinds
def test_a_grad_scaler_skips_the_steps_that_overflow_and_then_trains(kind, mode):
    model, x = make(kind, mode), batch()
    exact, start = step(copy.deepcopy(model), x, "plain"), copy.deepcopy(dict(model.named_parameters()))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 2.0**24, 2.0, 2**-4)
    for scale in (2**24, 2**20, 2**16, 2**12):
        assert scaler.get_scale() == scale
        assert_equal(dict(model.named_parameters()), start)
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            y = forward(model, x, mode).float()
        scaler.scale((4 * y * noise_like(y)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert all(tensor.isfinite().all() for tensor in scaling_state(model).values())
        if scaler.get_scale() == scale:
            break
    assert 2**12 <= scaler.get_scale() == scale < 2**20
    assert_near(gradients(model), {name: 4 * exact[name] for name in start})
    assert not any(torch.equal(parameter, start[name]) for name, parameter in model.named_parameters())


@every_recipe
@pytest.mark.parametrize(("kind", "keep"), [("layer", False), ("layer", True), ("stored", True), ("converted", False)])
def test_accumulated_gradients_are_the_sum_of_the_microbatches(kind, keep, mode):
    model, inputs = trained(kind, mode), [batch(size, tokens) for size, tokens in ((1, 6), (3, 2), (0.5, 9))]
    other = copy.deepcopy(model)
    apart = [step(other, x, mode) for x in inputs]
    model.zero_grad()
    for index, x in enumerate(inputs):
        y = forward(model, x.requires_grad_(), mode, **{"is_first_microbatch": index == 0} if keep else {})
        y.backward(noise_like(y))
    assert_equal(gradients(model), {name: sum(part[name] for part in apart) for name in gradients(model)})


@every_recipe
@pytest.mark.filterwarnings("ignore:A converted MLP calls its layers")
@trainable_kinds
def test_every_kind_of_hook_runs_once_on_every_module_and_parameter(kind, mode):
    model, x, calls = make(kind, mode), batch(), []
    exact = step(model, x, "plain")
    modules = [m for m in model.modules() if not isinstance(m, torch.nn.ModuleList | torch.nn.ModuleDict)]
    hooks = [(m, f"register_{name}_hook") for m in modules for name in ("forward_pre", "forward", "full_backward")]
    hooks += [(p, name) for p in model.parameters() for name in ("register_hook", "register_post_accumulate_grad_hook")]
    for index, (owner, name) in enumerate(hooks):
        getattr(owner, name)(lambda *_, index=index: calls.append(index))
    assert_near(step(model, x, mode), exact)
    assert sorted(calls) == list(range(len(hooks)))


@every_recipe
def test_what_a_hook_returns_is_what_is_quantized(mode):
    module, x = build("Linear", 32), batch()
    hooked = copy.deepcopy(module)
    hooked.register_forward_pre_hook(lambda _, inputs: 1024 * inputs[0])
    hooked.register_full_backward_pre_hook(lambda _, grads: (grads[0] / 1024,))
    for _ in range(2):
        expected = step(module, 1024 * x, mode, 1 / 1024)
        assert_equal(step(hooked, x, mode), expected | {"input": 1024 * expected["input"]})
    assert_equal(scaling_state(hooked), scaling_state(module))


@every_recipe
@every_kind
def test_a_copy_made_while_a_backward_is_pending_trains_alike_and_apart(kind, mode):
    model, x = trained(kind, mode), batch(3)
    pending = forward(model, batch(), mode)
    other, before = copy.deepcopy(model), scaling_state(model)
    expected = step(other, x, mode, 3)
    assert_equal(scaling_state(model), before)
    assert_equal(step(model, x, mode, 3), expected)
    after = scaling_state(other)
    pending.sum().backward()
    assert_equal(scaling_state(other), after)


@every_recipe
@every_kind
def test_a_round_trip_through_other_dtypes_changes_nothing(kind, mode):
    model, x = make(kind, mode, dtype=BF16), batch().to(BF16)
    step(model, x, mode)
    moved = copy.deepcopy(model).to(torch.float32)
    assert forward(copy.deepcopy(moved), x.float(), mode).dtype == torch.float32
    assert_equal(step(moved.to("cpu", BF16), 3 * x, mode, 3), step(model, 3 * x, mode, 3))
    assert_equal(scaling_state(moved), scaling_state(model))


@every_recipe
@every_kind
@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_a_model_built_on_the_meta_device_trains_as_the_one_it_loads(assign, kind, mode):
    model, x = make(kind, mode), batch()
    with torch.device("meta"):
        other = make(kind, mode, torch.device("meta"))
    assert all(parameter.is_meta for parameter in other.parameters())
    (other if assign else other.to_empty(device="cpu")).load_state_dict(
        copy.deepcopy(model.state_dict()), assign=assign
    )
    for size in (1, 3):
        assert_equal(step(other, size * x, mode, size), step(model, size * x, mode, size))


@every_recipe
@every_kind
def test_a_first_call_in_inference_mode_gives_the_output_of_training_and_lets_it_start(kind, mode):
    model, x = make(kind, mode), batch(tokens=40)
    other = copy.deepcopy(model)
    with torch.inference_mode():
        y = forward(other, x.clone(), mode)
    expected = [step(model, x, mode) for _ in range(2)]
    assert_equal([step(other, x, mode) for _ in range(2)], expected)
    assert_equal(y, expected[0]["output"])


@every_recipe
@every_kind
def test_a_model_that_is_saved_and_loaded_in_inference_mode_trains_on(kind, mode):
    model, x = trained(kind, mode), batch(3)
    other = copy.deepcopy(model)
    with torch.inference_mode():
        other.load_state_dict(other.state_dict())
        assert_equal(*([1 * p.t()[:2] for p in m.parameters()] for m in (other, model)))
    if kind.startswith("converted"):  # Its state dict has no scales, so any load drops them.
        model.load_state_dict(model.state_dict())
    assert_equal(step(other, x, mode, 3), step(model, x, mode, 3))


@every_recipe
@every_kind
def test_freezing_and_thawing_change_no_other_gradient(kind, mode):
    model, x = make(kind, mode), batch()
    frozen, names = copy.deepcopy(model), list(gradients(model))
    for chosen in (names, names[::2], names[1::2], []):
        for name, parameter in frozen.named_parameters():
            parameter.requires_grad_(name not in chosen)
        assert_equal(step(frozen, x, mode), step(model, x, mode) | dict.fromkeys(chosen))


@every_recipe
@every_kind
def test_a_layer_that_is_used_twice_gets_both_gradients(kind, mode):
    def twice(model, x, mode):
        with region(mode):
            return model(model(x))

    model, x = make(kind, mode), batch()
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    apart = step(torch.nn.Sequential(first, second), x, mode)
    sums = {name: apart[f"0.{name}"] + apart[f"1.{name}"] for name in gradients(model)}
    assert_equal(step(model, x, mode, run=twice), sums | {name: apart[name] for name in ("output", "input")})
    for key, history in scaling_state(model).items():
        if "amax_history" in key:
            assert_equal(history, torch.maximum(scaling_state(first)[key], scaling_state(second)[key]))


@every_recipe
def test_layers_that_share_a_weight_keep_their_own_scales(mode):
    apart, x = torch.nn.Sequential(*(build("Linear", 32, 32, bias=False) for _ in range(2))), batch()
    apart[1].weight.data = apart[0].weight.data.mul_(100).clone()
    tied = copy.deepcopy(apart)
    tied[1].weight = tied[0].weight
    for _ in range(2):
        expected = step(apart, x, mode)
        expected["0.weight"] = expected["0.weight"] + expected.pop("1.weight")
        assert_equal(step(tied, x, mode), expected)


@every_recipe
@every_kind
def test_a_layer_that_is_skipped_for_longer_than_its_history_does_not_notice(kind, mode):
    skipped, busy, x = trained(kind, mode), build("Linear", 32), batch(3)
    other = copy.deepcopy(skipped)
    for _ in range(5):
        step(busy, x, mode, 1000)
    assert_equal(step(skipped, x, mode, 3), step(other, x, mode, 3))


@every_kind
def test_threads_in_different_regions_at_once_get_their_own_results(kind):
    """Each thread runs its forward pass while all the others are inside their regions."""

    def in_company(model, x, mode):
        with region_for(model, mode):
            barrier.wait()
            y = model(x)
            barrier.wait()
        return y

    def train(model, mode, run=in_company):
        return [step(model, size * x, mode, size, run) for size in (1, 3)], scaling_state(model)

    modes, x = [*RECIPES, "delayed"], batch()
    models, barrier = (
        [make(kind, "block" if mode == "block" else "delayed") for mode in modes],
        threading.Barrier(5, timeout=60),
    )
    expected = [train(copy.deepcopy(model), mode, forward) for model, mode in zip(models, modes, strict=True)]
    with ThreadPoolExecutor(len(modes)) as pool:
        assert_equal(list(pool.map(train, models, modes)), expected)


def test_storing_weights_in_fp8_belongs_to_its_thread():
    with ottava.quantized_model_init(), ThreadPoolExecutor(1) as pool:
        theirs, ours = pool.submit(ottava.Linear, 16, 16, device="cpu").result(), ottava.Linear(16, 16, device="cpu")
    assert (theirs.primary_weights_in_fp8, ours.primary_weights_in_fp8) == (False, True)
