"""Weights that are stored in FP8 alone."""

import copy
import io
import warnings

import pytest
import torch

import ottava
from harness.modules import BF16, LLAMA, RECIPES, arguments, assert_equal, build, gap, region, step
from ottava.recipe import Float8BlockScaling

KINDS = {"Linear": {}, "LayerNormMLP": {"activation": "swiglu"}, "TransformerLayer": LLAMA}


def pair(kind, device, dtype=BF16, recipe=None):
    """A module with FP8 weights, and one in high precision with the weights that they were rounded from."""
    plain = build(kind, 64, 96, device, dtype, **KINDS[kind])
    with ottava.quantized_model_init(recipe=recipe):
        stored = getattr(ottava, kind)(**arguments(kind) | KINDS[kind], params_dtype=dtype, device=device)
    stored.load_state_dict(plain.state_dict())
    return stored, plain


def linear(device="cpu", **options):
    with ottava.quantized_model_init(**options):
        return ottava.Linear(32, 48, params_dtype=BF16, device=device)


@pytest.mark.parametrize("mode", ["current", "block"])
@pytest.mark.parametrize("kind", KINDS)
def test_results_equal_those_of_rounding_on_each_call(kernel_device, kind, mode):
    stored, plain = pair(kind, kernel_device, recipe=RECIPES[mode][0])
    x = torch.randn(2, 24, 64, device=kernel_device).to(BF16)
    for _ in range(3 if kind == "Linear" else 1):  # The third runs from a recording.
        assert_equal(step(stored, x, mode), step(plain, x, mode))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_outside_a_region_only_the_weights_are_rounded(kernel_device, kind, tokens):
    stored, plain = pair(kind, kernel_device)
    plain.load_state_dict(stored.state_dict())
    x = torch.randn(2, tokens, 64, device=kernel_device).to(BF16)
    ours, expected = step(stored, x), step(plain, x)
    for name, value in expected.items():
        assert gap(ours[name], value) < 0.015 * value.float().norm(), name


def test_decoding_does_not_round_its_input(device):
    layer, x = linear(device), torch.randn(65, 32, device=device).to(BF16)
    with torch.no_grad():
        few, many = layer(x[:64]), layer(x)
        with region("delayed", device):
            assert torch.equal(layer(x[:64]), few)
            assert not layer.fp8
            assert not torch.equal(layer(x), many)
            assert layer.fp8


def test_delayed_scaling_waits_for_no_weight_amax(device, monkeypatch):
    layer, x = linear(device), torch.randn(8, 32, device=device).to(BF16)
    step(layer, x, "delayed")
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("the host waited"))
    step(layer, x, "delayed")


def test_another_kind_of_scaling_works_with_a_warning(device):
    layer, x = linear(device, recipe=Float8BlockScaling()), torch.randn(8, 32, device=device).to(BF16)
    with pytest.warns(ottava.FallbackWarning, match="another kind of scaling"):
        ours = step(layer, x, "current")
    for name, value in step(layer, x).items():
        assert gap(ours[name], value) < 0.1 * value.float().norm()


def test_one_byte_a_weight_and_nothing_more_is_kept_when_frozen(device):
    stored, _ = pair("LayerNormMLP", device)
    stored.requires_grad_(False)
    state, x = stored.state_dict(), torch.randn(80, 64, device=device).to(BF16).requires_grad_()
    assert state["fc1_weight"].dtype == state["fc2_weight"].dtype == torch.float8_e4m3fn
    kept = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
        region("current", device),
    ):
        y = stored(x)
    y.sum().backward()
    fp8 = {tensor.data_ptr() for tensor in kept if tensor.itemsize == 1}
    assert fp8 == {state["fc1_weight"].data_ptr(), state["fc2_weight"].data_ptr()}
    assert x.grad.abs().sum() > 0
    assert stored.fc1_weight.grad is None


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_is_refused_before_it_changes_anything(options):
    layer = linear()
    optimizer = torch.optim.AdamW([layer.bias, layer.weight], **options)
    layer(torch.randn(4, 32).to(BF16)).sum().backward()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"AdamW cannot step.*weight\.copy_\(master\)"):
        optimizer.step()
    assert all(torch.equal(value.float(), before[key].float()) for key, value in layer.state_dict().items())
    layer.weight.requires_grad_(False).grad = None
    optimizer.step()
    assert layer.bias.abs().sum() > 0


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_optimizer_with_a_closure_is_refused_before_it_changes_anything(by_keyword):
    layer = linear()
    optimizer = torch.optim.SGD([layer.bias, layer.weight])

    def closure():
        layer(torch.randn(4, 32).to(BF16)).sum().backward()

    with pytest.raises(RuntimeError, match="SGD cannot step"):
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert not layer.bias.any()
    optimizer.zero_grad()
    assert optimizer.step(lambda: 7) == 7


def test_master_weights_train():
    layer, x = linear(preserve_high_precision_init_val=True), torch.randn(64, 32).to(BF16)
    master = layer.weight.get_high_precision_init_val().float()
    layer.weight.clear_high_precision_init_val()
    assert layer.weight.get_high_precision_init_val() is None
    assert 0 < gap(layer.weight.dequantize(), master) < 0.04 * master.norm()
    optimizer, target, losses = torch.optim.Adam([master], 1e-2), x @ (0.1 * torch.randn(32, 48)).to(BF16), []
    for _ in range(40):
        losses.append((layer(x) - target).float().square().mean())
        master.grad = torch.autograd.grad(losses[-1], layer.weight)[0].float()
        optimizer.step()
        with torch.no_grad():
            layer.weight.copy_(master)
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.data.mul_(2),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.view(-1).zero_(),
        lambda w: setattr(w.view(-1), "data", torch.zeros(w.numel())),
        lambda w: w.chunk(2)[1].fill_(3),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_add_([w], 1.0),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write):
    weight = linear().weight
    before = weight.dequantize()
    with torch.no_grad(), pytest.raises(RuntimeError, match="stored in FP8"):
        write(weight)
    assert torch.equal(weight.dequantize(), before)


def test_other_code_reads_values_and_may_overwrite_them():
    weight, new = linear().weight, torch.randint(-7, 8, (48, 32)).float()
    weight.data.copy_(new)
    assert (weight.dtype, weight.element_size()) == (BF16, 1)
    assert torch.equal(weight.float(), new)
    assert torch.equal(weight[3] * 2, new[3].to(BF16) * 2)
    assert weight.tolist() == new.tolist()
    weight.data = 2 * new
    assert weight.dtype == torch.float32
    assert torch.equal(weight.dequantize(), 2 * new)
    torch.nn.init.zeros_(weight)
    assert not weight.any()


def test_changing_a_weight_between_forward_and_backward_raises():
    layer = linear()
    y = layer(torch.randn(4, 32).to(BF16).requires_grad_())
    layer.weight.data.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_copies_and_moves_keep_the_bytes(device):
    layer, file = linear(), io.BytesIO()
    weight, codes = layer.weight, layer.state_dict()["weight"].float()
    weight.tag = "mine"
    torch.save(layer, file)
    file.seek(0)
    for other in (copy.deepcopy(layer), torch.load(file, weights_only=False), layer.to(device, torch.float16)):
        assert isinstance(other.weight, torch.nn.Parameter)
        assert other.weight.requires_grad
        assert torch.equal(other.state_dict()["weight"].float().cpu(), codes)
    assert layer.weight is weight
    assert (weight.dtype, weight.device, weight.tag) == (torch.float16, device, "mine")
    assert layer(torch.ones(2, 32, dtype=torch.float16, device=device)).isfinite().all()


@pytest.mark.parametrize("how", ["reset", "to_empty", "assign"])
def test_from_the_meta_device(how):
    layer, source = linear("meta"), ottava.Linear(32, 48, params_dtype=BF16, device="cpu")
    if how == "reset":
        layer.reset_parameters()
        assert 0.02 < layer.weight.float().std() < 0.026
    else:
        (layer.to_empty(device="cpu") if how == "to_empty" else layer).load_state_dict(
            source.state_dict(), assign=how == "assign"
        )
        assert gap(layer.weight.dequantize(), source.weight) < 0.04 * source.weight.float().norm()
    assert layer.primary_weights_in_fp8


def test_regions_nest_and_a_split_weight_is_refused():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), ottava.fp8_model_init():
        with ottava.quantized_model_init(False):
            assert not ottava.Linear(16, 16).primary_weights_in_fp8
        assert ottava.Linear(16, 16).primary_weights_in_fp8
        with pytest.raises(ValueError, match="fuse_qkv_params=True"):
            ottava.TransformerLayer(32, 64, 2)
    assert not ottava.Linear(16, 16).primary_weights_in_fp8


def test_odd_widths(device):
    with ottava.quantized_model_init():
        mlp = ottava.LayerNormMLP(20, 35, activation="swiglu", device=device, params_dtype=BF16)
    x = torch.randn(7, 20, device=device).to(BF16)
    with warnings.catch_warnings(action="ignore"):
        ours, expected = step(mlp, x, "current"), step(mlp, x)
    assert all(gap(ours[name], value) <= 0.2 * value.float().norm() for name, value in expected.items())
