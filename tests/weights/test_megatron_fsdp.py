"""Weights as Megatron's own FSDP treats them. `compat/test_megatron.py` runs the real one."""

import copy
from types import SimpleNamespace

import pytest
import torch

import ottava
from harness.modules import BF16, assert_equal, build, gathered, noise_like, region, step


def manage(module, is_sharded=True):
    """Marks the parameters as Megatron-FSDP does. Returns a dict of the gradient buffers that have been asked for."""
    buffers = {}
    for name, parameter in module.named_parameters():
        junk = torch.full_like(parameter, torch.nan, dtype=torch.float32)
        vars(parameter).update(
            __fsdp_param__=True,
            overwrite_main_grad=True,
            grad_added_to_main_grad=False,
            get_main_grad=lambda name=name, junk=junk: buffers.setdefault(name, junk.clone()),
            _gbuf=SimpleNamespace(is_data_distributed=is_sharded),
        )
    return buffers


def move(module):
    """Gathers the parameters into another buffer, and gives the old one to other values."""
    for parameter in module.parameters():
        old = parameter.data
        parameter.data = torch.stack((old, old))[1]
        old.fill_(torch.nan)


def assert_moving_changes_nothing(still, x, mode, *arguments):
    def run(module, between):
        module.zero_grad()
        with region(mode, x.device):
            y = module(leaf := x.clone().requires_grad_(), *arguments)
        between(module)
        y.backward(noise_like(y))
        return gathered(y, leaf, dict(module.named_parameters()))

    manage(moved := copy.deepcopy(still))
    expected = run(still, between=lambda _: None)
    for _ in range(3):  # The last is replayed.
        assert_equal(run(moved, between=move), expected)


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP", "TransformerLayer"])
def test_weights_may_move_between_forward_and_backward(kernel_device, kind, mode):
    module = build(kind, 32, 32, kernel_device, BF16, **{"fuse_qkv_params": True} if kind == "TransformerLayer" else {})
    assert_moving_changes_nothing(module, torch.randn(16, 2, 32).to(kernel_device, BF16), mode)


@pytest.mark.parametrize("mode", ["plain", "current"])
def test_stacked_weights_may_move_although_a_view_of_them_is_saved(kernel_device, mode):
    experts = ottava.Experts(2, 32, 32, params_dtype=BF16, device=kernel_device)
    routing = torch.randint(2, (16, 1), device=kernel_device), torch.rand(16, 1, device=kernel_device)
    assert_moving_changes_nothing(experts, torch.randn(16, 32).to(kernel_device, BF16), mode, *routing)


def test_transposed_weights_may_move_although_a_view_of_them_is_saved(kernel_device):
    model = torch.nn.Sequential(pytest.importorskip("transformers.pytorch_utils").Conv1D(128, 32))
    ottava.convert(model.to(kernel_device, BF16), min_features=16, include=["0"])
    assert_moving_changes_nothing(model, torch.randn(64, 32).to(kernel_device, BF16), "current")


def test_no_fp8_weight_is_kept_for_the_next_microbatch(device):
    manage(layer := build("Linear", 32, 32, device, BF16, bias=False))
    x = torch.randn(16, 32).to(device, BF16)
    first = step(layer, x, "current", is_first_microbatch=True)["output"]
    layer.weight.data.neg_()
    assert_equal(step(layer, x, "current", is_first_microbatch=False)["output"], -first)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("width", [32, 40], ids=["in the GEMM", "padded"])
def test_each_backward_pass_asks_for_the_gradient_buffer(device, width, compiled):
    plain = build("Linear", width, 32, device, BF16, fuse_wgrad_accumulation=True)
    managed, x = copy.deepcopy(plain), torch.randn(16, width).to(device, BF16)
    buffers, plain.weight.main_grad = manage(managed), torch.zeros(32, width, device=device)
    step(plain, x, "current")
    for _ in range(2):
        step(torch.compile(managed, backend="aot_eager") if compiled else managed, x, "current")
        assert_equal(buffers.pop("weight"), plain.weight.main_grad)
        assert vars(managed.weight).pop("grad_added_to_main_grad")
        managed.weight.grad_added_to_main_grad = False


def test_fused_accumulation_raises_if_gradients_are_not_sharded():
    manage(layer := build("Linear", fuse_wgrad_accumulation=True), is_sharded=False)
    with pytest.raises(NotImplementedError, match="optim_grads"):
        step(layer, torch.randn(16, 64))


def test_delayed_weight_gradients_raise():
    manage(layer := build("Linear", delay_wgrad_compute=True))
    with pytest.raises(NotImplementedError, match="under FSDP"):
        layer(torch.randn(16, 64))


def test_a_cuda_graph_of_fused_accumulation_raises(device, replays):
    manage(layer := build("Linear", device=device, fuse_wgrad_accumulation=True))
    with pytest.raises(NotImplementedError, match="Megatron-FSDP"):
        ottava.make_graphed_callables(layer, (torch.randn(16, 64, device=device),))
