"""`fuse_wgrad_accumulation`, and `LayerNormMLP(checkpoint=True)`."""

import pytest
import torch

import ottava
from harness.compare import distance
from harness.modules import BF16, assert_equal, build, gap, noise_like, region, scaling_state, step
from ottava._core import torch_internals
from ottava._runtime import hardware
from ottava._weights import main_grad
from ottava.recipe import Float8BlockScaling, Format

CASES = [
    ("Linear", 64, {}),
    ("Linear", 64, {"parameters_split": ("a", "b")}),
    ("LayerNormLinear", 40, {}),
    ("LayerNormMLP", 64, {}),
    ("LayerNormMLP", 40, {"activation": "swiglu"}),
    ("TransformerLayer", 64, {"fuse_qkv_params": True}),
]


def with_main_grads(kind, width=64, device="cpu", **options):
    module = build(kind, width, 3 * width // 2, device, BF16, fuse_wgrad_accumulation=True, **options)
    weights = {name: parameter for name, parameter in module.named_parameters() if parameter.ndim == 2}
    for weight in weights.values():
        weight.main_grad = torch.full_like(weight, 5, dtype=torch.float32)
    return module, weights


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize(("kind", "width", "options"), CASES)
def test_microbatches_add_up_in_fp32(device, kind, width, options, mode):
    module, weights = with_main_grads(kind, width, device, **options)
    plain = build(kind, width, 3 * width // 2, device, BF16, **options)
    plain.load_state_dict(module.state_dict())
    batches = torch.randn(3, 12, 2, width, device=device).to(BF16)
    for index, x in enumerate(batches):
        with region(mode, device):
            y = module(x, is_first_microbatch=index == 0)
        y.backward(noise_like(y))
    steps = [step(plain, x, mode) for x in batches]
    for name, weight in weights.items():
        expected = sum(found[name].float() for found in steps)
        assert weight.grad is None
        assert 0 < gap(weight.main_grad, expected) < 2**-8 * expected.norm(), "nearly equal, and not rounded to BF16"
    assert all(parameter.grad is not None for parameter in module.parameters() if parameter.ndim == 1)


def test_the_flags_on_a_weight():
    layer, x = with_main_grads("Linear")[0], torch.randn(4, 64).to(BF16)
    weight, expected = layer.weight, x.float().sum(0).expand(96, 64)
    layer(x).sum().backward()
    torch.testing.assert_close(weight.main_grad, 5 + expected)
    weight.overwrite_main_grad, weight.grad_added_to_main_grad = True, False
    layer(x).sum().backward()
    torch.testing.assert_close(weight.main_grad, expected)
    assert weight.grad_added_to_main_grad
    assert not weight.grad.any()


def microbatches(module, weights, mode, device, firsts=(True, False, False, False, True, False)):
    """Each `main_grad` after each of enough microbatches to replay one. Every time, it is at a new address."""
    found = []
    for index, is_first in enumerate(firsts):
        x = torch.randn(16, 2, 32, generator=torch.Generator().manual_seed(index)).to(device, BF16)
        with region(mode, device):
            y = module(x, is_first_microbatch=is_first)
        stale = [weight.main_grad for weight in weights.values()]
        for weight, old in zip(weights.values(), stale, strict=True):
            weight.main_grad = torch.full_like(old, torch.nan) if is_first else old.clone()
        y.backward(y.detach())
        found.append({name: weight.main_grad.clone() for name, weight in weights.items()})
    return found


@pytest.mark.filterwarnings("error:A small layer takes more host time")
@pytest.mark.parametrize("mode", ["plain", "delayed", "block"])
@pytest.mark.parametrize(("kind", "options"), [("Linear", {"parameters_split": ("a", "b")}), ("LayerNormMLP", {})])
@pytest.mark.parametrize("ours", [True, False], ids=["our GEMM", "cuBLAS"])
def test_the_gemm_adds_what_a_second_pass_would(kernel_device, kind, options, mode, ours, monkeypatch):
    monkeypatch.setattr("ottava._runtime.trials.on_trial", "grouped Gluon" if ours else "main_grad")
    monkeypatch.setattr("ottava._runtime.replay.recording._recordings", {})  # Their keys do not have that switch.
    monkeypatch.setattr("ottava._ops.cuda.gemm_sm90.fills_the_chip", lambda a, b: True)

    def run():
        torch.manual_seed(0)
        return microbatches(*with_main_grads(kind, 32, kernel_device, **options), mode, kernel_device)

    passes, update = [], torch_internals.update_in_place
    monkeypatch.setattr(torch_internals, "update_in_place", lambda *arguments: passes.append(update(*arguments)))
    found = run()
    is_hopper = hardware.chip(0).capability == 90
    in_gemm = kind == "LayerNormMLP" and (mode == "plain" or (is_hopper if ours else hardware.has_scaled_addmm()))
    assert len(passes) == (0 if in_gemm else len(found) * (2 if kind == "LayerNormMLP" else 1))
    monkeypatch.setattr(main_grad, "claimer", lambda proxy: None)
    for sums, expected in zip(found, run(), strict=True):
        assert all(distance(sums[name], expected[name]) < 1e-3 for name in expected)


def test_an_older_pytorch_adds_after_the_gemm_and_says_so(kernel_device, monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "scaled_addmm_", raising=False)
    monkeypatch.setattr("ottava._runtime.trials.on_trial", "main_grad")
    layer = with_main_grads("Linear", 32, kernel_device)[0]
    with region("current", kernel_device):
        y = layer(torch.ones(16, 32, device=kernel_device, dtype=BF16))
    with pytest.warns(ottava.FallbackWarning, match="added to main_grad after their GEMM.*no scaled_addmm_"):
        y.sum().backward()
    torch.testing.assert_close(layer.weight.main_grad, torch.full_like(layer.weight.main_grad, 5 + 16))


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize(
    "make",
    [
        lambda ones: ones.to(BF16),
        lambda ones: ones.half(),
        lambda ones: ones.t().contiguous().t(),
        lambda ones: ones.new_ones(ones.numel() + 1)[1:].view_as(ones),
    ],
    ids=["BF16", "FP16", "transposed", "misaligned"],
)
def test_any_main_grad_gets_the_gradient(kernel_device, make, mode):
    layer = with_main_grads("Linear", 32, kernel_device)[0]
    layer.weight.main_grad = total = make(torch.ones_like(layer.weight.main_grad))
    for _ in range(4):
        with region(mode, kernel_device):
            layer(torch.ones(16, 32, device=kernel_device, dtype=BF16)).sum().backward()
    torch.testing.assert_close(total, torch.full_like(total, 1 + 4 * 16))


def test_block_scaled_gradients_in_e5m2_which_pytorch_cannot_add_in_the_gemm(kernel_device):
    layer = with_main_grads("Linear", 32, kernel_device)[0]
    with ottava.autocast(recipe=Float8BlockScaling(fp8_format=Format.HYBRID)):
        layer(torch.ones(16, 32, device=kernel_device, dtype=BF16)).sum().backward()
    torch.testing.assert_close(layer.weight.main_grad, torch.full_like(layer.weight.main_grad, 5 + 16))


def test_the_trial_comes_before_backward_fills_the_gpu(kernel_device, monkeypatch):
    layer, asked = with_main_grads("Linear", 32, kernel_device)[0], []
    monkeypatch.setattr(hardware, "run_main_grad_trial", asked.append)
    for mode in ("plain", "current"):
        with region(mode, kernel_device):
            layer(torch.ones(16, 32, device=kernel_device, dtype=BF16))
    assert asked == [kernel_device]


def test_a_gradient_of_the_input_alone_leaves_main_grad_as_it_is(device):
    layer, x = with_main_grads("Linear", device=device)[0], torch.ones(4, 64, device=device, dtype=BF16)
    layer.weight.grad_added_to_main_grad = False
    y = layer(x.requires_grad_()).sum()
    torch.autograd.grad(y, x, retain_graph=True)
    assert layer.weight.main_grad.eq(5).all() and not layer.weight.grad_added_to_main_grad
    y.backward(retain_graph=True)
    y.backward()
    assert layer.weight.main_grad.eq(5 + 2 * 4).all() and layer.weight.grad_added_to_main_grad


def test_a_frozen_part_keeps_its_main_grad(device):
    layer = with_main_grads("Linear", device=device, parameters_split=("a", "b"))[0]
    layer.a_weight.requires_grad_(False)
    layer(torch.ones(4, 64, device=device, dtype=BF16)).sum().backward()
    assert layer.a_weight.main_grad.eq(5).all() and layer.b_weight.main_grad.eq(5 + 4).all()


def test_a_missing_main_grad_is_an_error():
    layer = build("Linear", fuse_wgrad_accumulation=True)
    with pytest.raises(RuntimeError, match=r"needs weight\.main_grad"):
        layer(torch.randn(4, 64)).sum().backward()


def test_a_checkpointed_mlp_keeps_nothing_but_its_input(device):
    plain, lean = (build("LayerNormMLP", device=device, checkpoint=flag) for flag in (False, True))
    lean.load_state_dict(plain.state_dict())
    for x in torch.randn(2, 8, 64, device=device):
        assert_equal(step(lean, x, "delayed"), step(plain, x, "delayed"))
    assert_equal(scaling_state(lean), scaling_state(plain))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        lean(x)
    assert sum(kept) <= x.numel()


def test_delayed_weight_gradients_under_the_compiler(device):
    layer, x = build("Linear", device=device, delay_wgrad_compute=True), torch.ones(3, 64, device=device)
    torch.compile(layer, backend="aot_eager")(x).sum().backward()
    layer.backward_dw()
    assert layer.weight.grad.eq(3).all()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("Linear", {"parameters_split": ("a", "b")}), ("LayerNormMLP", {})])
def test_delayed_weight_gradients_come_one_backward_at_a_time(kernel_device, kind, options, fused):
    def gradients(delay):
        torch.manual_seed(0)
        module, weights = with_main_grads(kind, 32, kernel_device, delay_wgrad_compute=delay, **options)
        module.fuse_wgrad_accumulation, found = fused, []

        def note():
            found.append([(w.main_grad if fused else w.grad).clone() for w in weights.values()])

        module.register_wgrad_accumulation_and_reduce_hooks(note)
        for x in torch.randn(4, 8, 32).to(kernel_device, BF16):
            with region("current", kernel_device):
                module(x, is_first_microbatch=False).square().sum().backward()
            delay or note()
        assert not delay or all(w.grad is None and w.main_grad.eq(5).all() for w in weights.values())
        for _ in range(4):
            module.backward_dw()
        return found

    assert_equal(gradients(True), gradients(False))
