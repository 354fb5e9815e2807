"""`linear_cross_entropy` against PyTorch's own loss in FP64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from harness.compare import distance
from ottava import linear_cross_entropy
from ottava._blocks import loss as loss_block
from ottava._core.torch_internals import WatchOperators

EVERYTHING = {"label_smoothing": 0.1, "softcap": 3.0, "logit_scale": 0.7, "z_loss": 0.02, "ignore_index": 5}


@pytest.fixture(params=["reference", "kernels"])
def where(request, monkeypatch):
    monkeypatch.setattr(loss_block, "CHUNK", 6)
    return torch.device("cpu") if request.param == "reference" else request.getfixturevalue("kernel_device")


def exact(hidden, weight, target, bias=None, softcap=None, logit_scale=1.0, z_loss=0.0, reduction="mean", **options):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    counted = target != options.get("ignore_index", -100)
    losses = F.cross_entropy(logits.movedim(-1, 1), target, reduction="none", **options)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def problem(device, dtype=torch.float32, classes=83, ignored=-100):
    target = torch.randint(classes, (2, 7), device=device)
    target[0, :2], target[1, -1] = ignored, classes - 1
    tensors = torch.randn(2, 7, 16), torch.randn(classes, 16) / 2, torch.randn(classes)
    return [x.to(device, dtype).requires_grad_() for x in tensors], target


def results(function, tensors, target, factor=1.0, **options):
    hidden, weight, bias = tensors
    loss = function(hidden, weight, target, bias, **options)
    upstream = torch.linspace(-1.5, 2, loss.numel(), device=loss.device).view(loss.shape) * factor
    return loss, *torch.autograd.grad(
        loss, [x for x in tensors if x is not None and x.requires_grad], upstream.to(loss)
    )


def error(tensors, target, function=linear_cross_entropy, **options):
    wide = [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    pairs = zip(results(function, tensors, target, **options), results(exact, wide, target, **options), strict=True)
    return max(distance(*pair) for pair in pairs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_the_loss_and_its_gradients(where, reduction, options):
    assert error(*problem(where, ignored=options.get("ignore_index", -100)), reduction=reduction, **options) < 1e-5


@pytest.mark.parametrize("option", sorted(EVERYTHING.keys() - {"ignore_index"}))
def test_each_option_alone_on_more_classes_than_one_step(where, option):
    assert error(*problem(where, classes=8300), **{option: EVERYTHING[option]}) < 1e-5


@pytest.mark.parametrize("frozen", [0, 1, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_frozen_tensor_gets_no_gradient(where, frozen, reduction):
    tensors, target = problem(where)
    tensors[frozen].requires_grad_(False)
    assert error(tensors, target, reduction=reduction) < 1e-5


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 4096.0)])
def test_16_bits_are_as_accurate_as_pytorch(where, dtype, factor):
    def stock(hidden, weight, target, bias):
        return F.cross_entropy(F.linear(hidden, weight, bias).float().flatten(0, 1), target.flatten())

    tensors, target = problem(where, dtype, classes=512)
    assert error(tensors, target, factor=factor) < 1.5 * error(tensors, target, stock, factor=factor)


def test_autocast_computes_in_16_bits_and_returns_gradients_in_32(where):
    tensors, target = problem(where)
    assert 1e-4 < error(tensors, target, torch.autocast(where.type, torch.bfloat16)(linear_cross_entropy)) < 0.02


def test_a_tied_weight_a_checkpoint_and_a_second_backward(where):
    (_, weight, _), target = problem(where)
    grads = []
    for function in (partial(checkpoint, linear_cross_entropy, use_reentrant=False), linear_cross_entropy, exact):
        weight.grad, loss = None, function(weight[target.clamp(min=0).roll(1)], weight, target)
        loss.backward(retain_graph=True), (2 * loss).backward()
        grads.append(weight.grad)
    assert max(distance(grad, grads[-1]) for grad in grads) < 1e-5


def test_no_token_that_counts_gives_nan_with_zero_gradients_as_in_pytorch(where):
    tensors, target = problem(where)
    loss, *grads = results(linear_cross_entropy, tensors, torch.full_like(target, -100))
    assert loss.isnan() and not any(grad.any() for grad in grads)
    assert linear_cross_entropy(tensors[0][:0], tensors[1], target[:0], reduction="sum") == 0


def test_classes_that_a_bias_rules_out(where):
    tensors, target = problem(where, classes=9000)
    tensors[2].detach()[:8500] = -math.inf
    assert error(tensors, target.clamp(min=8500)) < 1e-5


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_holds_more_than_a_chunk_of_logits(where, reduction):
    (hidden, weight, _), target = problem(where, classes=1000)
    sizes = []
    with WatchOperators(lambda operator, args, kwargs, y: sizes.append(y.shape if torch.is_tensor(y) else ())):
        linear_cross_entropy(hidden, weight, target, reduction=reduction).sum().backward()
    assert max(math.prod(size) // 1000 for size in sizes if 1000 in size and 16 not in size) == loss_block.CHUNK


@pytest.mark.parametrize("wrong", [-1, 83, 2**40])
def test_a_target_out_of_range_raises_on_a_cpu_and_gives_nan_in_the_kernel(kernel_device, wrong):
    (hidden, weight, _), target = problem(kernel_device)
    target[1, 3] = wrong
    with pytest.raises(IndexError, match=f"Target {wrong} is out of range"):
        linear_cross_entropy(hidden.cpu(), weight.cpu(), target.cpu())
    losses = loss_block.losses_of_logits(
        (hidden @ weight.t()).flatten(0, 1), target.flatten(), loss_block.CrossEntropy()
    )
    assert losses.isnan().nonzero().tolist() == [[10]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "reduction must be"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"softcap": 0.0}, "positive and finite"),
        ({"z_loss": math.nan}, "finite number"),
        ({"target": torch.zeros(2, 7)}, "as integers"),
        ({"target": torch.zeros(14, dtype=torch.long)}, r"shape \[2, 7\]"),
        ({"weight": torch.zeros(16, 83)}, r"\[classes, width\]"),
        ({"weight": torch.zeros(83, 16).half()}, "Convert one"),
        ({"bias": torch.zeros(82)}, "bias must have"),
    ],
)
def test_bad_arguments(change, message):
    (hidden, weight, _), target = problem("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(**{"hidden": hidden, "weight": weight, "target": target} | change)


@pytest.mark.gpu
def test_a_large_vocabulary_takes_a_fraction_of_the_logits(device):
    hidden, weight = (torch.randn(rows, 256, device=device).bfloat16().requires_grad_() for rows in (16500, 151936))
    target = torch.randint(len(weight), hidden.shape[:1], device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = linear_cross_entropy(hidden, weight, target, logit_scale=0.1)
    found = loss, *torch.autograd.grad(loss, (hidden, weight))
    assert torch.cuda.max_memory_allocated() - before < 0.2 * len(hidden) * len(weight) * 2
    parts = zip(hidden.float().split(1024), target.split(1024), strict=True)
    wide, summed = weight.float(), partial(exact, logit_scale=0.1, reduction="sum")
    loss = sum(checkpoint(summed, x, wide, part, use_reentrant=False) for x, part in parts) / len(target)
    assert max(map(distance, found, (loss, *torch.autograd.grad(loss, (hidden, weight))))) < 0.01
