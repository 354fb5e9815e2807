"""The modules as parts of an autograd graph."""

import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ottava
from harness.modules import (
    BF16,
    GEMM_MODULES,
    LLAMA,
    MODES,
    MODULES,
    angles,
    assert_equal,
    build,
    gap,
    noise_like,
    region,
    step,
)
from ottava._ops import reference


def assert_freezing_changes_no_other_gradient(module, x, mode, choices):
    """`choices(names)` gives the sets of tensors to train."""
    expected, not_lean = step(module, x, mode), step(module, x, mode.removesuffix("-lean"))
    names = {"input", *dict(module.named_parameters())}
    for trained in choices(names):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in trained)
        actual = step(module, x, mode, needs_input_grad="input" in trained)
        assert {name for name in names if actual[name] is not None} == trained
        wanted = not_lean if all("fc2" in name for name in trained) else expected  # Then fc1's output is not kept.
        assert all(torch.equal(actual[name], wanted[name]) for name in trained), trained


@pytest.mark.parametrize("mode", ["plain", "plain-lean", "delayed", "current-lean", "block"])
@pytest.mark.parametrize("kind", ["LayerNorm", "Linear", "LayerNormLinear", "LayerNormMLP"])
def test_every_choice_of_frozen_tensors(kind, mode):
    def subsets(names):
        return [set(chosen) for size in range(len(names)) for chosen in itertools.combinations(names, size + 1)]

    assert_freezing_changes_no_other_gradient(build(kind, 16, 16), torch.randn(40, 16), mode, subsets)


@pytest.mark.parametrize("mode", ["plain", "current", "block-lean"])
def test_each_tensor_of_a_layer_trained_alone_and_frozen_alone(mode):
    def alone(names):
        return [*({name} for name in names), *(names - {name} for name in names)]

    layer = build("TransformerLayer", 64, 32, fuse_qkv_params=True)
    assert_freezing_changes_no_other_gradient(layer, torch.randn(4, 2, 64), mode, alone)


def saved_bytes(module, x, mode):
    """What a forward pass keeps, beyond the input and the parameters."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), region(mode):
        y = module(x)
    assert y.requires_grad
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *module.parameters())}
    return sum(size for address, size in sizes.items() if address not in given)


def test_a_frozen_weight_keeps_nothing_that_grows_with_tokens():
    module = build("Linear", dtype=BF16).requires_grad_(False)
    few, many = (torch.randn(tokens, 64, dtype=BF16, requires_grad=True) for tokens in (512, 1024))
    assert saved_bytes(module, few, "current") == saved_bytes(module, many, "current")


@pytest.mark.parametrize("inner", [256, 250])
@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
def test_lean_keeps_no_more_after_a_module_that_drops_its_output(inner):
    modules = [build(kind, 64, inner, dtype=BF16) for kind in ("LayerNormMLP", "LayerNormLinear")]
    modules.append(torch.nn.Sequential(build("LayerNorm", dtype=BF16), build("Linear", 64, inner, dtype=BF16)))
    for module in modules:
        x = torch.randn(512, 64, dtype=BF16)
        assert saved_bytes(module, x, "current-lean") <= saved_bytes(module, x, "current")


def test_lean_keeps_no_copy_of_an_original_input():
    x = torch.randn(512, 64, dtype=BF16)
    usual, original = (build("Linear", dtype=BF16, save_original_input=flag) for flag in (False, True))
    assert saved_bytes(usual, x, "current-lean") - saved_bytes(original, x, "current-lean") == x.numel()


def test_lean_keeps_no_cast_of_an_original_input():
    x, module = torch.randn(512, 64), build("Linear", save_original_input=True)
    with torch.autocast("cpu", BF16):
        assert saved_bytes(module, x, "current-lean") <= saved_bytes(module, x, "current")


@pytest.mark.parametrize("mode", ["plain", "delayed", "current", "block"])
def test_lean_keeps_less(mode):
    layer, x = build("TransformerLayer", 128, 512, dtype=BF16, fuse_qkv_params=True), torch.randn(16, 16, 128).to(BF16)
    assert saved_bytes(layer, x, f"{mode}-lean") < 0.7 * saved_bytes(layer, x, mode)


@pytest.mark.parametrize("mode", MODES)
def test_saved_tensors_are_freed_while_the_loss_lives(mode):
    layer, kept = build("TransformerLayer"), []

    def pack(tensor):
        copy = tensor.detach().clone()
        kept.append(weakref.ref(copy))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), region(mode):
        loss = layer(torch.randn(5, 2, 64)).sum()
    assert kept
    assert all(reference() is not None for reference in kept)
    loss.backward()
    assert all(reference() is None for reference in kept)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("mode", "width"), [("plain", 64), ("current", 64), ("current", 68)])
@pytest.mark.parametrize("kind", MODULES)
def test_an_output_can_be_changed_in_place(kind, mode, width, deterministic, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    module, x = build(kind, width), torch.randn(5, 2, width, requires_grad=True)
    leaves = [x, *module.parameters()]
    with region(mode):
        losses = module(x).relu_().sum(), module(x).relu().sum()
    assert_equal(*(torch.autograd.grad(loss, leaves) for loss in losses))


@pytest.mark.parametrize("mode", ["plain", "current-lean"])
@pytest.mark.parametrize("changed", ["input", "weight"])
def test_changing_what_backward_needs_raises(changed, mode):
    module, x = build("Linear", save_original_input=True), torch.randn(5, 64, requires_grad=True)
    with region(mode):
        y = module(x)
    (x if changed == "input" else module.weight).detach().add_(1)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        y.sum().backward()


@pytest.mark.parametrize("mode", MODES)
def test_retain_graph(mode):
    layer, x = build("TransformerLayer", hidden_dropout=0.2), torch.randn(5, 2, 64, requires_grad=True)
    with region(mode):
        y = layer(x)
    leaves, grad = [x, *layer.parameters()], noise_like(y)
    assert_equal(torch.autograd.grad(y, leaves, grad, retain_graph=True), torch.autograd.grad(y, leaves, grad))
    assert_equal(grad, noise_like(y))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(grad)


@pytest.mark.parametrize("kind", MODULES)
def test_a_second_derivative_raises(kind):
    x = torch.randn(5, 2, 64, requires_grad=True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(build(kind)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", MODES)
def test_inference_gives_the_output_of_training(mode, context):
    layer, x = build("TransformerLayer"), torch.randn(5, 2, 64)
    with context(), region(mode):
        y = layer(x)
    assert_equal(y, step(layer, x, mode)["output"])


CHILDREN = ("self_attention", *(f"self_attention.{name}" for name in ("layernorm_qkv", "core_attention", "proj")))


@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward"])
@pytest.mark.parametrize("child", [*CHILDREN, "layernorm_mlp"])
@pytest.mark.parametrize("options", [{}, LLAMA], ids=["gpt", "llama"])
def test_a_hook_on_a_child_runs_and_changes_nothing(options, child, hook):
    layer, x, calls = build("TransformerLayer", **options), torch.randn(5, 3, 64), []
    call = {"rotary_pos_emb": angles(5, 16), "is_first_microbatch": True}
    expected = step(layer, x, "current", **call)
    getattr(layer.get_submodule(child), f"register_{hook}_hook")(lambda *_: calls.append(child))
    torch.testing.assert_close(step(layer, x, "current", **call), expected)
    assert calls == [child]


def test_a_replaced_child_is_called():
    layer, x = build("TransformerLayer"), torch.randn(5, 2, 64)
    expected, theirs = layer(x), torch.nn.Linear(64, 64)
    theirs.load_state_dict(dict(layer.self_attention.proj.named_parameters()))
    layer.self_attention.proj = theirs
    torch.testing.assert_close(layer(x), expected)
    assert torch.autograd.grad(layer(x).sum(), theirs.weight)[0].any()


@pytest.mark.parametrize("kind", GEMM_MODULES)
def test_backward_ignores_the_regions_around_it(kind):
    module, x = build(kind), torch.randn(5, 2, 64, requires_grad=True)
    expected = step(module, x, "current")["input"]
    with region("current"):
        y = module(x)
    with region("block-lean"):
        assert_equal(torch.autograd.grad(y, x, noise_like(y))[0], expected)


def branch_only(branch, width, rate):
    """A layer whose other branch gives zero."""
    layer = build("TransformerLayer", width, hidden_dropout=rate, fuse_qkv_params=True)
    for name, parameter in layer.named_parameters():
        if ("fc2" if branch == "attention" else "proj") in name:
            parameter.detach().zero_()
    return layer


@pytest.mark.parametrize(("mode", "width"), [("plain", 64), ("current", 64), ("block-lean", 64), ("current", 68)])
@pytest.mark.parametrize("branch", ["attention", "mlp"])
def test_hidden_dropout_has_one_mask_in_both_passes(branch, mode, width):
    layer, x = branch_only(branch, width, 0.25), torch.randn(30, 4, width, requires_grad=True)
    with region(mode):
        dropped, again, whole = layer(x) - x, layer(x) - x, layer.eval()(x) - x
    kept, grad = dropped != 0, noise_like(x)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert (kept == (again != 0)).float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.02)
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    leaves = [x, *(p for name, p in layer.named_parameters() if branch in name)]
    actual, expected = (
        torch.autograd.grad(dropped, leaves, grad),
        torch.autograd.grad(whole * kept / 0.75, leaves, grad),
    )
    for ours, target in zip(actual, expected, strict=True):
        assert gap(ours, target) < (1e-5 if mode == "plain" else 0.02) * target.norm()  # A wrong mask gives 0.7.


def test_hidden_dropout_follows_the_seed_and_can_drop_everything():
    layer, x = build("TransformerLayer", hidden_dropout=0.5), torch.randn(5, 2, 64)
    outputs = [torch.manual_seed(seed) and layer(x) for seed in (1, 1, 2)]
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert_equal(build("TransformerLayer", hidden_dropout=1.0)(x), x)


def test_attention_dropout_has_one_mask_in_both_passes():
    module = ottava.DotProductAttention(1, 32, attention_dropout=0.25, attn_mask_type="no_mask")
    q, v = torch.zeros(32, 8, 1, 32), torch.eye(32)[:, None, None].repeat(1, 8, 1, 1).requires_grad_()
    weights, grad = module(q, q, v), torch.randn(32, 8, 32)  # The values are the identity, so these are the weights.
    assert (weights != 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(weights, (weights != 0) / 32 / 0.75)
    torch.testing.assert_close(
        torch.autograd.grad(weights, v, grad)[0][:, :, 0], torch.einsum("sbt,sbd->tbd", weights, grad)
    )
    torch.testing.assert_close(module.eval()(q, q, v), torch.full_like(weights, 1 / 32))


@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerLayer"])
def test_attention_dropout_applies_in_training_only(kind):
    module, without, x = build(kind, attention_dropout=0.5), build(kind), torch.randn(5, 2, 64)
    without.load_state_dict(module.state_dict())
    assert not torch.allclose(module(x), without(x))
    assert_equal(module.eval()(x), without(x))


def test_the_reference_frees_saved_activations_before_its_backward_ends():
    y = ottava.LayerNormMLP(32, 80, device="cpu")(torch.randn(8, 32, requires_grad=True))
    wide, alive = [StorageWeakRef(x.untyped_storage()) for x in y.grad_fn.saved_tensors if x.shape == (8, 80)], []
    backward = reference.normalize_backward

    def last_step(*arguments, **options):
        alive.extend(not storage.expired() for storage in wide)
        return backward(*arguments, **options)

    with mock.patch.object(reference, "normalize_backward", last_step):
        y.sum().backward()
    assert alive and not any(alive)
