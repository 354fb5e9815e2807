"""What one step leaves behind for the next: scales, kept weights, records of calls, and memory."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import BF16, RECIPES, assert_equal, build, gap, noise_like, scaling_state
from harness.posing import pose_in_plain_pytorch
from harness.subjects import (
    assert_near,
    batch,
    every_kind,
    every_recipe,
    forward,
    make,
    on_device,
    region_for,
    step,
)
from ottava.recipe import DelayedScaling, Format


@every_recipe
@pytest.mark.parametrize("stored", [False, True])
def test_a_kept_weight_stays_accurate_over_five_microbatches_while_scales_move(stored, mode):
    with ottava.quantized_model_init(stored, RECIPES[mode][0]):
        module = ottava.LayerNormMLP(32, 48, bias=False, device="cpu")
    recipe, x = copy.copy(RECIPES[mode][0]), batch()
    exact, errors = step(module, x, "plain"), []
    for index in range(5):
        if mode == "delayed" and index:
            module.fp8_meta["scaling_fwd"].scale[[1, 4]] /= 7
        with ottava.autocast(recipe=recipe, emulate=True):
            errors.append(gap(module(x, is_first_microbatch=index == 0), exact["output"]))
    assert 0 < errors[0] < 0.1 * exact["output"].norm()
    assert errors == errors[:1] * 5


@every_recipe
@every_kind
def test_validation_is_repeatable_and_changes_no_bit_of_training(kind, mode):
    model = make(kind, mode)
    validated = copy.deepcopy(model)
    for size, context, tokens in ((1, torch.inference_mode, 40), (3, torch.no_grad, 40), (2, torch.inference_mode, 1)):
        probe, x = batch(50, tokens), batch(size)
        with context():
            assert_equal(forward(validated, probe, mode), forward(validated, probe, mode))
            forward(validated, probe, "plain")
        assert_equal(step(validated, x, mode, size), step(model, x, mode, size))
        assert_equal(scaling_state(validated), scaling_state(model))


@every_recipe
@every_kind
def test_the_first_fp8_step_is_accurate_at_the_start_and_after_high_precision(kind, mode):
    model, x = make(kind, mode), batch()
    exact = copy.deepcopy(model)
    for size in (1e-12, 1e3, 1e-9):
        assert_near(step(model, x, mode, size), step(exact, x, "plain", size))
        step(model, x, "plain", size)


@every_kind
@pytest.mark.parametrize("resumed", [False, True])
def test_an_empty_batch_does_not_revive_the_scales_from_before_high_precision(resumed, kind):
    model, x = make(kind, "delayed"), batch()
    step(model, x, "delayed")
    exact = step(model, x, "plain", 1e-12)
    step(model, batch(tokens=0), "delayed")
    if resumed:
        model.load_state_dict(model.state_dict())
    assert_near(step(model, x, "delayed", 1e-12), exact)


def checkpointed(reentrant, model, x, mode):
    with region_for(model, mode):
        return checkpoint(model, x, use_reentrant=reentrant)


@every_recipe
@every_kind
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing_changes_no_gradient_or_history(reentrant, kind, mode):
    model = make(kind, mode)
    list(model.children())[-1].eval()
    other = copy.deepcopy(model)
    for size in (1, 5, 0.3):
        x = batch(size)
        assert_equal(step(other, x, mode, size, partial(checkpointed, reentrant)), step(model, x, mode, size))
        assert_equal(scaling_state(other), scaling_state(model))


class Allocations(TorchDispatchMode):
    """Follows the memory that operators allocate, and keeps none of it alive."""

    def __init__(self):
        super().__init__()
        self.made = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        storages = (x.untyped_storage() for x in tree_leaves(result) if type(x) is torch.Tensor)
        self.made.update(storage for storage in storages if not any(storage is old for old in given))
        return result

    def larger_than(self, size):
        return [storage.nbytes() for storage in self.made if storage.nbytes() > size]


@every_recipe
@every_kind
@pytest.mark.parametrize("run", [forward, partial(checkpointed, False)], ids=["plain", "checkpointed"])
def test_a_loss_that_outlives_backward_holds_no_activation_or_weight(run, kind, mode):
    model, x, a_few_scales = make(kind, mode), batch(), 200
    with Allocations() as allocations:
        loss = run(model, x, mode).sum()
        assert run is not forward or allocations.larger_than(a_few_scales)
        loss.backward()
    model.zero_grad()
    assert not allocations.larger_than(a_few_scales)


@pytest.mark.parametrize("kind", ["Linear", "converted"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointed_steps_pile_up_no_state(reentrant, kind, monkeypatch):
    monkeypatch.setattr("ottava._scaling.recompute._REMEMBERED", 3)
    model, counts = (make(kind, "delayed") if kind == "converted" else build(kind, 32)).eval(), []
    with Allocations() as allocations:
        for _ in range(7):
            step(model, batch(), "delayed", run=partial(checkpointed, reentrant))
            counts.append(len(allocations.made))
    assert counts[-1] == counts[-3] > 0


@pytest.mark.gpu
@every_recipe
@every_kind
def test_a_trained_model_leaves_the_gpu_and_trains_on_when_it_is_back(kind, mode, device):
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    x = torch.randn(48, 2, 128).to(device, BF16)
    model = on_device(kind, mode, device)
    other, weights = copy.deepcopy(model).cpu(), sum(p.numel() for p in model.parameters())
    expected = [step(model, x, mode) for _ in range(2)][1]
    before = allocated()
    y = forward(other.to(device), x.detach().requires_grad_(), mode)
    loss = (y * noise_like(y)).sum()
    del y
    loss.backward()
    other.cpu()
    assert allocated() - before - x.nbytes < 0.1 * weights  # The loss holds the input's gradient.
    assert_equal(step(other.to(device), x, mode), expected)


@every_recipe
@pytest.mark.parametrize("stored", [False, True])
def test_a_converted_model_runs_on_a_gpu_without_fp8_with_one_warning(stored, mode, monkeypatch, recwarn):
    model, x = make("converted", "plain"), batch()
    ottava.convert(model, recipe=RECIPES[mode][0], min_features=16, fp8_weights=stored)
    model.own_mode = mode
    expected = step(model, x, "plain")
    pose_in_plain_pytorch(monkeypatch, 80)
    for _ in range(2):
        assert_equal(step(model, x, mode), expected)
    assert ["fused kernels run in high precision" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("kind", ["layer", "converted"])
def test_loading_weights_alone_drops_the_scales(kind):
    model, new, x = make(kind, "delayed"), make(kind, "plain"), batch()
    for parameter in model.parameters():
        parameter.data /= 100
    step(model, x, "delayed")
    model.load_state_dict(dict(new.named_parameters()))
    with torch.no_grad():
        assert_near({"output": forward(model, x, "delayed") - x}, {"output": new(x) - x})


def test_loading_one_layer_of_a_fused_mlp_drops_its_scales():
    mlp, x = copy.deepcopy(make("converted", "delayed").mlp), batch()
    weight = mlp.up_proj.weight.detach().clone()
    mlp.up_proj.weight.data /= 1000
    step(mlp, x, "delayed")
    mlp.up_proj.load_state_dict({"weight": weight})
    assert_near({"output": forward(mlp, x, "delayed")}, {"output": forward(mlp, x, "plain")})


@pytest.mark.parametrize("kind", ["layer", "converted"])
def test_resetting_the_parameters_drops_the_scales(kind):
    module, x = build("Linear", 32, 32) if kind == "layer" else make(kind, "delayed").mixer.o_proj, batch()
    module.weight.data /= 1000
    step(module, x, "delayed")
    module.reset_parameters()
    assert_near({"output": forward(module, x, "delayed")}, {"output": forward(module, x, "plain")})


@pytest.mark.parametrize("last", [0.7, 0.01])
@pytest.mark.parametrize("formats", ["HYBRID E4M3", "E4M3 E4M3", "HYBRID HYBRID"])
def test_the_format_may_change_across_a_checkpoint(formats, last):
    def steps(module, name, size):
        def run(module, x, _):
            with ottava.autocast(recipe=DelayedScaling(fp8_format=Format[name]), emulate=True):
                return module(x)

        return [step(module, x, None, factor * grad, run) for factor in (size, last)]

    (before, after), x, grad = formats.split(), batch(), batch()
    module, loaded = build("Linear", 32, 32), build("Linear", 32, 32)
    steps(module, before, 1)
    loaded.load_state_dict(module.state_dict())
    assert_equal(steps(copy.deepcopy(loaded), after, 0.9), steps(module, after, 0.9))
