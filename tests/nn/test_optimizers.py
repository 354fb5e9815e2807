"""`FusedAdam`, `FusedSGD` and the multi-tensor helpers, against PyTorch's own optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import ottava
from harness.compare import distance
from harness.ranks import on_ranks
from ottava import optimizers
from ottava.optimizers import FusedAdam, FusedSGD, multi_tensor_applier

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8
NUMBERS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-9, "weight_decay": 0.1}
SHAPES = [(130, 128), (7, 3), (), (0, 4)]
FORMS = {
    "masters": {"master_weights": True},
    "remainders": {"master_weights": True, "store_param_remainders": True},
    "capturable": {"master_weights": True, "capturable": True},
    "16 bits": {"master_weights": True, "master_weight_dtype": FP16, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": FP16},
    "8 bits": {"master_weights": True, "exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8},
}


def parameters(device="cpu", dtype=FP32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(x, generator=generator).bfloat16().to(device, dtype)) for x in shapes]


def train(optimizer, steps=range(3), size=2.0**-20):
    """The parameters as one vector, after steps whose gradients are too small for FP16 or FP8 without a scale."""
    learned = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for p in learned:
            p.grad = (torch.randn(p.shape, generator=generator).bfloat16() * size).to(p.device, p.dtype)
        optimizer.step()
    return flat(learned)


def flat(tensors):
    return torch.cat([x.detach().flatten().cpu() for x in tensors])


@pytest.mark.parametrize("decoupled", [True, False])
def test_it_is_pytorchs_adam_over_more_tensors_than_a_launch_takes(kernel_device, decoupled):
    shapes, theirs = SHAPES + [(5,)] * 33, torch.optim.AdamW if decoupled else torch.optim.Adam
    ours = FusedAdam(parameters(kernel_device, shapes=shapes), **NUMBERS, adam_w_mode=decoupled)
    expected = train(theirs(parameters(shapes=shapes), **NUMBERS), range(2), 1.0)
    torch.testing.assert_close(train(ours, range(2), 1.0), expected, rtol=1e-6, atol=1e-7)
    assert ours.param_groups[0]["step"] == 2


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_state_follows_fp32(kernel_device, form):
    ours, start = FusedAdam(learned := parameters(kernel_device, BF16), **NUMBERS, **FORMS[form]), flat(parameters())
    found, expected = train(ours), train(torch.optim.AdamW(parameters(), **NUMBERS))
    masters = flat(ours.get_unscaled_state(p, "master_param") for p in learned)
    if form == "remainders":
        masters = ((found.view(torch.int16).int() << 16) + masters).view(FP32)
    assert distance(masters - start, expected - start) < {"16 bits": 0.03, "8 bits": 0.03}.get(form, 1e-5)
    assert distance(found, masters.bfloat16()) < (2e-3 if form == "16 bits" else 1e-4)
    sizes = [x.itemsize for x in ours.state[learned[0]].values()]
    assert sizes == {"remainders": [2, 4, 4], "16 bits": [2, 2, 2], "8 bits": [4, 1, 1]}.get(form, [4, 4, 4])


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_state_goes_on_with_the_same_bits(device, form):
    first = FusedAdam(learned := parameters(device, BF16), **NUMBERS, **FORMS[form])
    train(first)
    second, third = FusedAdam(copy.deepcopy(learned), **FORMS[form]), copy.deepcopy(first)
    second.load_state_dict(saved := copy.deepcopy(first.state_dict()))
    assert {x.dtype for x in saved["state"][0].values()} <= {FP32, torch.int16}
    expected = train(first, range(3, 5))
    assert torch.equal(train(second, range(3, 5)), expected) and torch.equal(train(third, range(3, 5)), expected)


def test_it_goes_on_from_pytorchs_state(device):
    train(theirs := torch.optim.AdamW(learned := parameters(device), **NUMBERS))
    ours = FusedAdam(copy.deepcopy(learned))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(train(ours, [3]), train(theirs, [3]), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("options", "why"), [({"maximize": True}, "maximize"), ({"weight_decay": 0.5}, "mode=False")])
def test_a_state_that_it_would_not_follow_is_refused(options, why):
    p = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match=why):
        FusedAdam([p]).load_state_dict(torch.optim.Adam([p], **options).state_dict())


def test_hooks_see_whole_states_in_fp32():
    def renumbered(old, new):
        return lambda _, saved: saved | {"state": {new: saved["state"][old]}}

    p, seen = nn.Parameter(torch.ones(2)), []
    first, second = (FusedAdam([p], betas=(0.5, 0.5), exp_avg_dtype=FP16) for _ in range(2))
    p.grad = torch.tensor([2.0, 4.0])
    first.step()
    first.register_state_dict_post_hook(renumbered(0, "p"))
    second.register_load_state_dict_pre_hook(renumbered("p", 0))
    second.register_load_state_dict_post_hook(lambda _: seen.append(second.get_unscaled_state(p, "exp_avg").tolist()))
    second.load_state_dict(first.state_dict())
    assert seen == [[1, 2]]


def test_a_second_moment_is_not_rounded_to_zero(kernel_device):
    p = nn.Parameter(torch.zeros(2, device=kernel_device))
    optimizer = FusedAdam([p], lr=1.0, eps=1e-12, exp_avg_sq_dtype=FP8)
    for grad in ([1.0, 1e-4], [1.0, 0.0]):
        p.grad = torch.tensor(grad, device=kernel_device)
        optimizer.step()
    assert -2 < p[1] < -1


@pytest.mark.parametrize("form", ["remainders", "8 bits"])
def test_an_infinite_gradient_shows_in_its_own_element_alone(kernel_device, form):
    p = nn.Parameter(torch.ones(3, dtype=BF16, device=kernel_device))
    optimizer = FusedAdam([p], lr=0.25, **FORMS[form])
    for first in (torch.inf, 1.0):
        p.grad = torch.tensor([first, 1.0, -1.0]).to(p)
        optimizer.step()
    assert p[0].isnan() and p[1:].tolist() == pytest.approx([0.5, 1.5], abs=0.02)


def test_fp16_parameters_have_no_scale_and_any_layout_works(kernel_device):
    weights = torch.randn(3, 4, 6, device=kernel_device).half()
    learned = [nn.Parameter(x) for x in (weights[0].t(), weights[1, :, ::2], weights[2].flatten()[1:])]
    before, versions = flat(learned), [p._version for p in learned]
    with pytest.warns(ottava.FallbackWarning, match="have gaps"):
        found = train(FusedAdam(learned, lr=0.5, exp_avg_dtype=FP16), [0], 1.0)
    torch.testing.assert_close(found, before - 0.5 * flat(p.grad for p in learned).sign())
    assert all(p._version > version for p, version in zip(learned, versions, strict=True))


@pytest.mark.parametrize("recipe", [ottava.recipe.Float8CurrentScaling(), ottava.recipe.Float8BlockScaling()])
@pytest.mark.filterwarnings("error:A weight that is stored")
def test_it_trains_fp8_weights_by_steps_that_rounding_would_lose(device, recipe):
    with ottava.quantized_model_init(recipe=recipe):
        layer = ottava.Linear(128, 128, bias=False, params_dtype=BF16, device=device)
    start = layer.weight.dequantize(dtype=FP32)
    optimizer = FusedAdam(layer.parameters(), 1e-4, master_weights=True)
    for _ in range(30):
        with ottava.autocast(recipe=recipe):
            layer(torch.ones(16, 128).to(device, BF16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        weight = layer.weight.dequantize()
    master = optimizer.get_unscaled_state(layer.weight, "master_param")
    torch.testing.assert_close(master, start - 3e-3, rtol=0, atol=1e-6)
    assert torch.equal(weight, ottava.QuantizedTensor.of(master, layer.weight.cast).dequantize(dtype=BF16))
    with pytest.raises(ValueError, match="only with master_weights=True"):
        train(FusedAdam(layer.parameters()))


def test_decoupled_gradients_a_closure_and_a_grad_scaler(device):
    p = nn.Parameter(torch.zeros(2, dtype=BF16, device=device))
    optimizer = FusedAdam([{"params": [p]}, {"params": []}], lr=1.0, use_decoupled_grad=True)
    assert optimizer.step(lambda: setattr(p, "decoupled_grad", torch.ones(2, device=device)) or 7) == 7
    optimizer.zero_grad()
    assert (p.tolist(), p.decoupled_grad, optimizer.param_groups[1]["step"]) == ([-1, -1], None, 1)

    p, scaler = nn.Parameter(torch.zeros((), device=device)), torch.amp.GradScaler(device.type)
    optimizer = FusedAdam([p], lr=1.0, eps=1.0)
    for factor in (torch.inf, 1.0):
        scaler.scale(p * factor).backward()
        optimizer.step(grad_scaler=scaler)
        scaler.update()
        optimizer.zero_grad()
    assert p.item() == pytest.approx(-0.5)


@pytest.mark.gpu
def test_a_captured_step_follows_the_count_and_the_learning_rate(device):
    eager, captured = (FusedAdam(parameters(device), **NUMBERS, capturable=x) for x in (False, True))
    for optimizer in (eager, captured):
        train(optimizer, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    eager.param_groups[0]["lr"] = captured.param_groups[0]["lr"].fill_(0.5).item()
    graph.replay()
    graph.replay()
    torch.testing.assert_close(flat(captured.param_groups[0]["params"]), train(eager, [0, 0]))


def test_bad_input_changes_nothing():
    with pytest.raises(NotImplementedError, match="amsgrad"):
        FusedAdam(parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="betas must be"):
        FusedAdam(parameters(), betas=(0.9, 1.0))
    optimizer = FusedAdam([*(learned := parameters()), nn.Parameter(torch.zeros(1).double())])
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        train(optimizer)
    assert torch.equal(flat(learned), flat(parameters())) and "step" not in optimizer.param_groups[0]
    train(source := FusedAdam(parameters(dtype=BF16), **FORMS["remainders"]))
    with pytest.raises(ValueError, match="Masters are remainders"):
        FusedAdam(parameters(dtype=BF16), master_weights=True).load_state_dict(source.state_dict())


def sharded(rank):
    plain = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 1))
    models = plain, fully_shard(copy.deepcopy(plain), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    options = {"lr": 0.1, "master_weights": True, "exp_avg_dtype": FP16}
    both = [FusedAdam(model.parameters(), **options) for model in models]
    for _ in range(2):
        for model, optimizer in zip(models, both, strict=True):
            model(torch.ones(3, 6)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        saved = get_optimizer_state_dict(models[1], both[1])
        both[1] = FusedAdam(models[1].parameters(), **options)
        set_optimizer_state_dict(models[1], both[1], saved)
    torch.testing.assert_close(flat(p.full_tensor() for p in models[1].parameters()), flat(plain.parameters()))


@pytest.mark.slow
def test_under_fsdp2_with_a_distributed_checkpoint():
    on_ranks(2, sharded)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.9, "nesterov": True}])
def test_sgd(device, options):
    found, expected = (
        train(x(parameters(device), 0.1, weight_decay=0.1, **options), size=1) for x in (FusedSGD, torch.optim.SGD)
    )
    assert torch.equal(found, expected)


def test_sgd_with_the_decay_after_the_momentum():
    optimizer = FusedSGD(parameters(), 0.1, 0.9, weight_decay=0.5, wd_after_momentum=True)
    torch.testing.assert_close(train(copy.deepcopy(optimizer), size=0), flat(parameters()) * 0.95**3)


def test_the_multi_tensor_helpers(device):
    flag, xs = torch.zeros(1, dtype=torch.int32, device=device), [p.detach() * 2**17 for p in parameters(device)]
    total, each = multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [xs], True)
    exact = flat(xs).double().norm()[None], flat(x.double().norm() for x in xs[:3])
    torch.testing.assert_close((total.cpu(), each.cpu()), tuple(x.float() for x in exact))
    halves = [torch.empty_like(x, dtype=FP16) for x in xs]
    for targets in (halves, xs):
        multi_tensor_applier(optimizers.multi_tensor_scale, flag, [xs, targets], 2.0**-17)
        assert torch.equal(flat(targets), flat(parameters(dtype=targets[0].dtype)))
    assert multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [[]], False)[0].tolist() == flag.tolist() == [0]
    xs[1][0, 0] = torch.nan
    multi_tensor_applier(optimizers.multi_tensor_scale_tensor, flag, [xs, xs], torch.ones(1, device=device))
    assert flag.tolist() == [1]


@pytest.mark.parametrize(("value", "scale"), [(2.0**-10, 2.0**16), (2.0**15, 2.0**-25)])
def test_a_scale_may_be_beyond_the_range_of_its_tensors(device, value, scale):
    for given in (scale, torch.tensor([scale], device=device)):
        x, flag = torch.tensor([value], dtype=FP16, device=device), torch.zeros(1, dtype=torch.int32, device=device)
        multi_tensor_applier(optimizers.multi_tensor_scale, flag, [[x], [x]], given)
        assert x.item() == value * scale
