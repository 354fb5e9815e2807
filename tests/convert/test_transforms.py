"""A converted model can still do what it could before: `torch.func`, second derivatives, tracing and export."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import gap
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling


class GatedMLP(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, inner), nn.Linear(32, inner), nn.Linear(inner, 32)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def pair(device, **options):
    """A model with each kind of converted module, and its original."""
    layers = nn.LayerNorm(32), nn.Linear(32, 32), nn.RMSNorm(32), GatedMLP(48)
    plain = nn.Sequential(nn.Sequential(*layers)).to(device)
    model = copy.deepcopy(plain)
    account = ottava.convert(model, min_features=16, include=["*", "0.3.down_proj"], **options)
    assert {"0.0", "0.1", "0.2", "0.3.down_proj"} <= account.converted.keys()
    return model, plain


def assert_near(ours, theirs, limit):
    for a, b in zip(*(torch.utils._pytree.tree_leaves(tree) for tree in (ours, theirs)), strict=True):
        assert gap(a, b) <= limit * b.norm().item()


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))))


def per_sample_gradients(model, x):
    def loss(parameters, row):
        return func.functional_call(model, parameters, (row,)).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "jacrev": lambda model, x: func.jacrev(model)(x[0]),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),)),
    "per-sample gradients": per_sample_gradients,
    "forward AD": dual,
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x)(x.flip(0)),
    "float64": lambda model, x: model.double()(x.double()),
}
if hasattr(torch.jit, "trace"):  # The newest PyTorch has dropped it.
    TRANSFORMS["jit.trace"] = lambda model, x: torch.jit.trace(model, x, check_trace=False)(x.flip(0))


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_runs_the_original_forward_and_warns_if_that_costs_fp8(device, transform, enabled):
    (model, plain), x = pair(device, enabled=enabled), torch.randn(4, 32, device=device)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = TRANSFORMS[transform](model, x)
    assert_near(found, TRANSFORMS[transform](plain, x), 1e-5)
    ours = [warning for warning in seen if warning.category is ottava.FallbackWarning]
    assert ["its own forward" in str(warning.message) for warning in ours] == [True] * enabled


def test_the_region_decides_whether_a_transform_warns(device):
    (model, _), x = pair(device, enabled=False), torch.randn(4, 32, device=device)
    with ottava.autocast(), pytest.warns(ottava.FallbackWarning, match="its own forward"):
        func.vmap(model)(x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_an_exported_model_runs_without_ottava(tmp_path, strict):
    (model, plain), x = pair("cpu"), torch.randn(4, 32)
    with pytest.raises(Exception, match="cannot be exported in FP8"):  # Dynamo wraps the error in one of its own.
        torch.export.export(model, (x,), strict=strict)
    with ottava.autocast(enabled=False):
        torch.export.save(torch.export.export(model, (x,), strict=strict), tmp_path / "model.pt2")
    torch.save((x, plain(x).detach()), tmp_path / "case.pt")
    script = (
        "import sys, torch; sys.modules['ottava'] = None; x, y = torch.load('case.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_what_could_not_stand_alone_is_not_exported(device):
    x = torch.randn(4, 32, device=device)
    with pytest.raises(NotImplementedError, match="stored in FP8"):
        torch.export.export(pair(device, fp8_weights=True)[0], (x,))
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(ottava.Linear(32, 32, device=device), (x,))


def test_the_kernels_of_a_native_module_refuse_a_tracer(kernel_device):
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        make_fx(ottava.Linear(32, 32, device=kernel_device))(torch.randn(4, 32, device=kernel_device))


def penalty_gradients(model, x, call=None):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad((call or model)(x).square().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), [x, *(p for p in model.parameters() if p.requires_grad)])


@pytest.mark.parametrize("frozen", ["", "gate_proj up_proj 1.", "down_proj", "weight bias"])
@pytest.mark.parametrize("memory", ["default", "lean"])
def test_a_gradient_penalty_is_exact_with_fp8_off(device, memory, frozen):
    models, x = pair(device, enabled=False, memory=memory), torch.randn(2, 8, 32, device=device)
    for name, parameter in (named for model in models for named in model.named_parameters()):
        parameter.requires_grad_(not any(part in name for part in frozen.split()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ottava.FallbackWarning)
        assert_near(*(penalty_gradients(model, x) for model in models), 1e-4)


@pytest.mark.parametrize("recipe", [Float8CurrentScaling, DelayedScaling, Float8BlockScaling])
def test_a_gradient_penalty_in_fp8_is_near_and_warns(device, recipe):
    (model, plain), x = pair(device, recipe=recipe()), torch.randn(2, 8, 32, device=device)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_near(penalty_gradients(model, x), penalty_gradients(plain, x), 0.25)
    assert any("create_graph" in str(warning.message) for warning in seen)


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
def test_a_gradient_penalty_through_replayed_kernels_checkpoints_and_stored_weights(kernel_device):
    (model, plain), x = pair(kernel_device, enabled=False), torch.randn(8, 32, device=kernel_device)
    expected = penalty_gradients(plain, x)
    for call in (model, model, model, lambda x: checkpoint(model, x, use_reentrant=False)):
        assert_near(penalty_gradients(model, x, call), expected, 1e-3)
    model, plain = (each.requires_grad_(False) for each in pair(kernel_device, fp8_weights=True))
    assert_near(penalty_gradients(model, x), penalty_gradients(plain, x), 0.25)


def test_batched_gradients_and_hessians(device):
    models, x = pair(device, enabled=False), torch.randn(2, 32, device=device)
    assert_near(*(torch.autograd.functional.jacobian(model, x, vectorize=True) for model in models), 1e-4)
    assert_near(*(torch.autograd.functional.hessian(lambda x, m=m: m(x).square().sum(), x) for m in models), 1e-4)


def test_a_second_derivative_of_a_llama(causal_lm, device):
    plain = causal_lm(device=device, attn_implementation="eager")
    model, x = copy.deepcopy(plain), torch.randn(2, 8, 64, device=device)
    assert "fused gated MLP in FP8" in ottava.convert(model, min_features=16, enabled=False).converted.values()
    found = (penalty_gradients(m.model.layers, x, lambda x, m=m: m(inputs_embeds=x).logits) for m in (model, plain))
    assert_near(*found, 1e-3)
