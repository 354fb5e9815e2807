"""Any token count, any width and any memory layout."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ottava
from harness.compare import distance
from harness.modules import (
    GEMM_MODULES,
    MODES,
    MODULES,
    RECIPES,
    angles,
    assert_equal,
    build,
    check,
    gathered,
    noise_like,
    region,
    scaling_state,
    step,
)

FLAT = ("Linear", "LayerNormLinear", "LayerNormMLP")


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("tokens", [0, 1, 7, 50])
@pytest.mark.parametrize("kind", ["LayerNorm", "Linear", "LayerNormMLP", "TransformerLayer"])
def test_token_counts(kind, tokens, mode):
    check(kind, mode, shape=(tokens, 1, 64), **({"fuse_qkv_params": True} if kind == "TransformerLayer" else {}))


@pytest.mark.parametrize("mode", ["plain", "delayed", "block", "current-lean"])
@pytest.mark.parametrize(("width", "inner"), [(712, 767), (767, 32), (32, 1)])
@pytest.mark.parametrize("kind", FLAT)
def test_ragged_widths(kind, width, inner, mode):
    check(kind, mode, (20, width), inner, **({"activation": "swiglu"} if kind == "LayerNormMLP" else {}))


@pytest.mark.parametrize("mode", ["plain", "delayed", "block-lean"])
def test_ragged_layer(mode):
    check("TransformerLayer", mode, (9, 2, 68), 50, call={"rotary_pos_emb": angles(9, 16)}, num_gqa_groups=2)


@pytest.mark.parametrize("mode", RECIPES)
def test_width_one(mode):
    check("Linear", mode, (20, 1), 24)
    check("RMSNorm", mode, (20, 1), eps=1.0)
    check("LayerNormMLP", mode, (20, 1), 24, normalization="RMSNorm", eps=1.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("width", "inner"), [(0, 16), (16, 0), (0, 0), (7, 0), (0, 7)])
@pytest.mark.parametrize("kind", FLAT)
def test_width_zero(kind, width, inner, mode):
    module = build(kind, width, inner)
    results = step(module, torch.randn(5, width), mode)
    last = "fc2_bias" if kind == "LayerNormMLP" else "bias"
    assert_equal(results["output"], getattr(module, last).detach().expand(5, -1))
    torch.testing.assert_close(results.pop(last), noise_like(results.pop("output")).sum(0))
    assert not any(grad.any() for grad in results.values())


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(MODES), st.lists(st.integers(0, 6), max_size=3), st.integers(0, 150), st.integers(0, 150))
def test_linear_of_any_shape(mode, leading, width, inner):
    torch.manual_seed(0)
    check("Linear", mode, (*leading, width), inner)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(0, 2, 64), (3, 0, 64)])
def test_no_tokens_give_zero_gradients_and_leave_the_next_step_accurate(shape, mode):
    layer, x = build("TransformerLayer", hidden_dropout=0.1, num_gqa_groups=2), torch.randn(5, 2, 64)
    before = step(layer.eval(), x, mode)
    results = step(layer.train(), torch.randn(shape), mode, rotary_pos_emb=angles(3, 16))
    assert results["output"].shape == shape
    assert not any(tensor.any() for tensor in results.values())
    assert_equal(step(layer.eval(), x, mode), before)


def test_padding_is_not_in_the_history():
    module, x = build("LayerNormLinear", 20, 7), torch.randn(3, 20)
    grad = noise_like(step(module, x, "delayed")["output"])
    normalized = torch.nn.functional.layer_norm(x, (20,), module.layer_norm_weight, module.layer_norm_bias)
    state = scaling_state(module)
    newest = torch.cat((state["", "scaling_fwd", "amax_history"][-1, :2], state["", "scaling_bwd", "amax_history"][-1]))
    expected = [t.abs().max() for t in (normalized, module.weight, grad, torch.zeros(1))]
    torch.testing.assert_close(newest, torch.stack(expected))


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: torch.stack((t, -t), -1)[..., 0],
    "misaligned": lambda t: torch.cat((t.new_zeros(1), t.flatten()))[1:].view(t.shape),
}


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", MODULES)
def test_strided_inputs_gradients_and_parameters(kind, layout, mode):
    module, x, relaid = build(kind), torch.randn(5, 3, 64), LAYOUTS[layout]
    expected = step(module, x, mode)
    for parameter in module.parameters():
        parameter.data, parameter.grad = relaid(parameter.data), None
    x = relaid(x).requires_grad_()
    with region(mode):
        y = module(x)
    y.backward(relaid(noise_like(y)))
    torch.testing.assert_close(gathered(y, x, dict(module.named_parameters())), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_strided_weight_of_a_gate_in_the_kernels(layout, kernel_device):
    module = ottava.LayerNormMLP(64, 64, activation="swiglu", params_dtype=torch.bfloat16, device=kernel_device)
    x = torch.randn(130, 64).to(module.fc1_weight)
    expected = module(x)
    module.fc1_weight.data = LAYOUTS[layout](module.fc1_weight.data)
    assert distance(module(x), expected) < 0.01


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_queries_keys_and_values(layout, device):
    module, inputs = ottava.DotProductAttention(2, 64), torch.randn(3, 32, 2, 2, 64).to(device, torch.bfloat16)
    assert_equal(module(*map(LAYOUTS[layout], inputs)), module(*inputs))


@pytest.mark.parametrize("kind", GEMM_MODULES)
def test_a_broadcast_gradient(kind):
    module, x = build(kind), torch.randn(5, 3, 64, requires_grad=True)
    with region("current"):
        y = module(x)
    assert_equal(torch.autograd.grad(y.sum(), x, retain_graph=True), torch.autograd.grad(y, x, torch.ones_like(y)))
