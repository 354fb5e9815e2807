"""Tensors whose memory is not what it seems, on their way into the kernels and back out of autograd."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ottava
from harness.modules import BF16, FP32, GEMM_MODULES, MODULES, RECIPES, assert_equal, build, gap, region, step
from ottava._blocks import saving
from ottava._ops import admission

pytestmark = pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
SHAPE = 8, 2, 32


def small(kind, device, dtype=BF16, **options):
    return build(kind, 32, 32, device, dtype, **options)


def noise(device, dtype=BF16):
    return torch.randn(SHAPE).to(device, dtype)


def negated_by_a_flag(x):
    return torch._neg_view(-x)


def passes(module, x, grad, mode="plain", call=None):
    module.zero_grad()
    with region(mode, x.device):
        y = (call or module)(x)
    inputs = [x, *(p for p in module.parameters() if p.requires_grad)]
    return y.detach(), *torch.autograd.grad(y, inputs, grad)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated_by_a_flag])
@pytest.mark.parametrize("kind", MODULES)
def test_an_input_and_a_gradient_are_read_by_their_values(kernel_device, kind, disguise):
    module, x, grad = small(kind, kernel_device), noise(kernel_device), noise(kernel_device)
    expected = passes(module, x.clone().requires_grad_(), grad)
    found = passes(module, disguise(x).requires_grad_(), disguise(grad))
    assert_equal([admission.admit([t])[0] for t in found], expected)


def test_a_gradient_that_is_zero_by_a_flag_gives_zeros(kernel_device):
    module, x = small("LayerNormMLP", kernel_device), noise(kernel_device).requires_grad_()
    _, *grads = passes(module, x, torch._efficientzerotensor(SHAPE, dtype=BF16, device=kernel_device))
    assert not any(grad.any() for grad in grads)


def test_a_tensor_without_memory_is_refused(kernel_device):
    module, x = small("Linear", kernel_device), noise(kernel_device)
    with pytest.raises(TypeError, match="TwoTensor"):
        module(TwoTensor(x, x.clone()))
    module.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        module(x)


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("kind", ["RMSNorm", "Linear", "LayerNormMLP"])
def test_parameters_may_be_swapped_before_backward(kernel_device, kind, mode):
    module, x, grad = small(kind, kernel_device).requires_grad_(False), noise(kernel_device), noise(kernel_device)
    originals = {parameter: parameter.data for parameter in module.parameters()}

    def then_narrowed(x):
        y = module(x)
        for parameter in originals:
            parameter.data = parameter.data.to(torch.float8_e4m3fn)
        return y

    expected = passes(module, x.requires_grad_(), grad, mode)
    for _ in range(3):  # The last is a replay.
        assert_equal(passes(module, x, grad, mode, then_narrowed), expected)
        for parameter, data in originals.items():
            parameter.data = data


def with_gaps(x):
    return torch.stack([x, x], dim=-1)[..., 0]


def transposed_in_memory(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def hook_each_saved_tensor(node, unpack):
    for saved in getattr(node, "_raw_saved_tensors", ()):
        saved.register_hooks(Tensor.detach, unpack)
    for earlier, _ in node.next_functions:
        if earlier is not None:
            hook_each_saved_tensor(earlier, unpack)


@pytest.mark.parametrize("unpack", [with_gaps, transposed_in_memory, Tensor.contiguous])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("kind", ["LayerNorm", "LayerNormMLP", "TransformerLayer", "loss of hidden", "loss of logits"])
def test_a_hook_may_change_the_strides_of_saved_tensors(kernel_device, kind, mode, when, unpack):
    x, grad = noise(kernel_device).requires_grad_(), noise(kernel_device)
    if kind in MODULES:
        module = call = small(kind, kernel_device)
    else:
        module, grad = small("Linear", kernel_device, bias=False), grad[..., 0]
        target = torch.randint(32, grad.shape, device=kernel_device)
        call = {
            "loss of hidden": lambda x: ottava.linear_cross_entropy(x, module.weight, target, reduction="none"),
            "loss of logits": lambda x: ottava.parallel_cross_entropy(module(x), target),
        }[kind]

    def hooked(x):
        if when == "before":
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
                return call(x)
        hook_each_saved_tensor((y := call(x)).grad_fn, unpack)
        return y

    expected = passes(module, x, grad, mode, call)
    for _ in range(3):  # The last is a replay.
        for ours, right in zip(passes(module, x, grad, mode, hooked), expected, strict=True):
            assert gap(ours, right) <= 0.01 * right.float().norm()


def test_an_expanded_tensor_gets_its_strides_back():
    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            saving.save(ctx, [x.expand(3, 4, 2).mT])
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            restored.extend(saving.restore(ctx))
            return grad

    x, restored = torch.randn(4, 2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(Tensor.contiguous, Tensor.detach):
        Saves.apply(x).sum().backward()
    assert restored[0].stride() == (0, 1, 2) and torch.equal(restored[0], x.expand(3, 4, 2).mT)


def test_a_parameter_that_is_not_gathered_for_backward_raises(device):
    layer, x = small("Linear", device), noise(device).requires_grad_()
    layer.weight.ds_shape = layer.weight.shape
    with region("current-lean", device):
        y = layer(x)
    layer.weight.data = x.new_empty(0)
    with pytest.raises(RuntimeError, match="must be gathered for backward"):
        y.sum().backward()


def save_products(ctx, operator, *args, **kwargs):
    is_product = operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten._scaled_mm)
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def save_everything(ctx, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize("policy", [save_products, save_everything])
@pytest.mark.parametrize(("mode", "dtype"), [*((mode, BF16) for mode in RECIPES), ("plain", FP32)])
def test_selective_checkpointing_changes_no_result(kernel_device, mode, dtype, policy):
    plain, x = small("TransformerLayer", kernel_device, dtype), noise(kernel_device, dtype)
    checkpointed = small("TransformerLayer", kernel_device, dtype)
    checkpointed.load_state_dict(plain.state_dict())
    contexts, forward = partial(create_selective_checkpoint_contexts, policy), checkpointed.forward
    checkpointed.forward = partial(checkpoint, forward, use_reentrant=False, context_fn=contexts)
    for scale in (1, 2):  # The first step has no history, and the second has.
        assert_equal(step(checkpointed, x * scale, mode), step(plain, x * scale, mode))


@pytest.mark.parametrize("kind", GEMM_MODULES[:3])
def test_a_selective_recompute_may_find_a_cached_weight(device, kind):
    module, x, grad = small(kind, device), noise(device).requires_grad_(), noise(device)
    contexts = partial(create_selective_checkpoint_contexts, save_everything)
    call = partial(module, is_first_microbatch=False)
    found = passes(module, x, grad, "current", partial(checkpoint, call, use_reentrant=False, context_fn=contexts))
    assert_equal(found, passes(module, x, grad, "current", call))


def test_a_bias_need_not_be_aligned(kernel_device):
    module, x = small("Linear", kernel_device), noise(kernel_device)
    expected = step(module, x, "current")
    module.bias = nn.Parameter(torch.cat([module.bias[:1], module.bias]).detach()[1:])
    assert_equal(step(module, x, "current"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("value_dim", [128, 64], ids=["our node", "PyTorch's node"])
def test_cudnn_attention_takes_a_gradient_in_any_layout(device, value_dim):
    attention = ottava.DotProductAttention(16, (128, value_dim))
    qkv = [torch.randn(3072, 2, 16, dim, device=device, dtype=BF16).requires_grad_() for dim in (128, 128, value_dim)]
    grad = torch.randn(3072, 2, 16 * value_dim, device=device, dtype=BF16)
    expected = torch.autograd.grad(attention(*qkv), qkv, grad)
    shifted = (torch.cat([grad[..., :by], grad], -1)[..., by:] for by in (8, 3))
    for laid_out in (grad.transpose(0, 1).contiguous().transpose(0, 1), *shifted):
        for ours, theirs in zip(torch.autograd.grad(attention(*qkv), qkv, laid_out), expected, strict=True):
            assert gap(ours, theirs) < 0.02 * theirs.float().norm()


@pytest.mark.gpu
def test_cudnn_attention_after_the_programs_own_call_with_another_layout(device):
    qkv = [torch.randn(2816, 2, 16, 128, device=device, dtype=BF16).requires_grad_() for _ in "qkv"]
    grad = torch.randn(2816, 2, 16, 128, device=device, dtype=BF16)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        y = nn.functional.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in qkv), is_causal=True)
    expected = torch.autograd.grad(y, qkv, grad.permute(1, 2, 0, 3).contiguous())
    found = torch.autograd.grad(ottava.DotProductAttention(16, 128)(*qkv), qkv, grad.flatten(2))
    for ours, theirs in zip(found, expected, strict=True):
        assert gap(ours, theirs) < 0.02 * theirs.float().norm()
