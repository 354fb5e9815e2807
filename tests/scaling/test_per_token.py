"""`Float8TokenScaling`: no token's result depends on another token."""

import pytest
import torch

import ottava
from harness.compare import distance
from ottava.recipe import Float8CurrentScaling, Float8TokenScaling, MMParams

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
BF16 = torch.bfloat16
MODULES = {
    "Linear": lambda **options: ottava.Linear(272, 144, **options),
    "LayerNormLinear": lambda **options: ottava.LayerNormLinear(272, 144, **options),
    "LayerNormMLP": lambda **options: ottava.LayerNormMLP(272, 144, activation="swiglu", **options),
}


def step(module, x, recipe, **options):
    x = x.clone().requires_grad_()
    with ottava.autocast(recipe is not None, recipe=recipe, **options):
        y = module(x)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y.detach(), *torch.autograd.grad(y, (x, *module.parameters()), grad)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("emulate", [False, True])
def test_a_token_does_not_notice_the_others(kernel_device, kind, emulate):
    module = MODULES[kind](params_dtype=BF16, device=kernel_device)
    x = torch.randn(150, 272, device=kernel_device).to(BF16)
    other = torch.cat((x[:70], x[70:].flip(1) * 300))
    other[100, 5], other[101], other[102] = 3e4, torch.nan, 0

    def first_tokens(x, recipe):
        return step(module, x, recipe, emulate=emulate)[0][:70]

    assert torch.equal(first_tokens(x, Float8TokenScaling()), first_tokens(other, Float8TokenScaling()))
    assert not torch.equal(first_tokens(x, Float8CurrentScaling()), first_tokens(other, Float8CurrentScaling()))


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("dtype", "fprop", "memory"),
    [
        (BF16, None, "default"),
        (BF16, MMParams(), "lean"),
        (torch.float16, MMParams(), "default"),
        (torch.float32, None, "lean"),
    ],
)
def test_the_kernels_are_as_accurate_as_the_reference(kernel_device, kind, dtype, fprop, memory):
    module, recipe = MODULES[kind](params_dtype=dtype, device=kernel_device), Float8TokenScaling(fp8_gemm_fprop=fprop)
    x = (torch.randn(150, 272) * torch.logspace(-2, 1, 150)[:, None]).to(kernel_device, dtype)
    exact, ours = step(module, x, None), step(module, x, recipe, memory=memory)
    for found, emulated, wanted in zip(ours, step(module, x, recipe, memory=memory, emulate=True), exact, strict=True):
        assert distance(found, wanted) <= 1.15 * distance(emulated, wanted) + 1e-3 < 0.15


def test_a_small_token_keeps_its_precision_beside_a_large_one(kernel_device):
    module = ottava.Linear(64, 64, bias=False, params_dtype=BF16, device=kernel_device)
    x = (torch.randn(32, 64) * torch.tensor([1e4, 1e-4]).repeat(16)[:, None]).to(kernel_device, BF16)
    exact, by_token, by_tensor = (
        step(module, x, r)[0][1::2] for r in (None, Float8TokenScaling(), Float8CurrentScaling())
    )
    assert distance(by_token, exact) < 0.05 < 0.9 < distance(by_tensor, exact)


def test_the_report_has_no_one_scale_for_an_input(device):
    module = ottava.LayerNormMLP(64, 64, device=device)
    with ottava.monitor(module):
        step(module, torch.randn(32, 64, device=device), Float8TokenScaling())
    for row in ottava.report(module).rows:
        assert (row.scale is None, row.saturated) == (row.tensor == "input", 0.0)
