"""Under `torch.compile` a module is one operator, which gives the eager results."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import (
    BF16,
    LLAMA,
    MODES,
    MODULES,
    angles,
    assert_equal,
    build,
    gap,
    noise_like,
    region,
    scaling_state,
    step,
)
from ottava._compile import operators

pytestmark = pytest.mark.slow


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def assert_trains_alike(eager, run, batches, mode, **call):
    """`run(module)` is what to call in place of a copy of `eager`."""
    module = copy.deepcopy(eager)
    function = run(module)
    for x in batches:
        results = []
        for model, forward in ((eager, eager), (module, function)):
            model.zero_grad(), torch.manual_seed(3)
            source = x.clone().requires_grad_()
            with region(mode, x.device):
                outputs = forward(source, **call)
            outputs = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.numel()]
            torch.autograd.backward(outputs, list(map(noise_like, outputs)))
            results.append((outputs, source.grad, [p.grad for p in model.parameters()], scaling_state(model)))
        assert_equal(*results)


@pytest.mark.parametrize("kind", MODULES)
def test_one_graph_serves_every_recipe_and_length(compiler, device, kind):
    options = {"hidden_dropout": 0.2} if kind == "TransformerLayer" else {}
    batches = [size * torch.randn(length, 2, 64, device=device) for size, length in ((1, 5), (3, 9), (2, 7))]
    for mode in MODES:
        module = build(kind, device=device, **options)
        assert_trains_alike(
            module, lambda m: torch.compile(m, backend=compiler, fullgraph=True, dynamic=True), batches, mode
        )
    assert compiler.frame_count == 1


@pytest.mark.parametrize(
    ("kind", "options", "call"),
    [
        ("LayerNormLinear", {"return_bias": True, "return_layernorm_output": True}, {"is_first_microbatch": True}),
        ("LayerNormMLP", {"return_bias": True, "bias": False, "checkpoint": True}, {}),
        ("MultiheadAttention", {"return_bias": True}, {"window_size": (2, 0), "softcap": 3.0}),
        ("TransformerLayer", LLAMA, {"rotary_pos_emb": (angles(9, 16), angles(9, 16))}),
        (
            "TransformerLayer",
            {"self_attn_mask_type": "padding"},
            {"attention_mask": torch.eye(2, 6).bool()[:, None, None]},
        ),
    ],
)
def test_other_arguments_and_results(compiler, kind, options, call):
    batches = torch.randn(2, 6, 2, 64)
    assert_trains_alike(
        build(kind, **options), lambda m: torch.compile(m, backend=compiler, fullgraph=True), batches, "delayed", **call
    )


def test_attention_on_slices_of_one_tensor(compiler):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = ottava.DotProductAttention(4, 16)

        def forward(self, x):
            return self.attention(*x.unbind(2)).mul(2)

    batches = torch.randn(2, 6, 2, 3, 4, 16)
    assert_trains_alike(Attend(), lambda m: torch.compile(m, backend=compiler, fullgraph=True), batches, "plain")


class Twice(nn.Module):
    """One layer used twice, with cheap steps around it that the compiler makes again or does in place."""

    def __init__(self, device, wrap=lambda f, x: f(x), **options):
        super().__init__()
        self.layer, self.wrap = build("TransformerLayer", device=device, **options), wrap

    def forward(self, x):
        return self.wrap(lambda x: self.layer(self.layer(2 * x) * 0.5), x * 4) * 2


@pytest.mark.parametrize("where", ["none", "inside", "outside", "outside reentrant"])
def test_checkpointing_with_inductor(device, where):
    torch.compiler.reset()

    def run(module):
        if where == "inside":
            module.wrap = lambda f, x: checkpoint(f, x, use_reentrant=False)
        function = torch.compile(module, fullgraph=True)
        if where.startswith("outside"):
            return lambda x: checkpoint(function, x, use_reentrant=where.endswith("reentrant"))
        return function

    batches = [size * torch.randn(8, 2, 64, device=device) for size in (1, 3, 2)]
    assert_trains_alike(Twice(device, hidden_dropout=0.2), run, batches, "delayed")


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
def test_an_rmsnorm_block_trains_for_100_steps(compiler, device, recipe):
    eager, x, losses = build("TransformerLayer", device=device, **LLAMA), torch.randn(2, 8, 64, device=device), []
    for model in (eager, torch.compile(copy.deepcopy(eager), backend=compiler, fullgraph=True)):
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        losses.append([])
        for _ in range(100):
            with torch.autocast(device.type, BF16), region(recipe, device):
                loss = model(x).float().square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            losses[-1].append(loss.item())
    assert losses[1][-1] < 0.1 * losses[1][0]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert compiler.frame_count == 1


@pytest.mark.filterwarnings("ignore:FP8 on the CPU")
@pytest.mark.parametrize("fp8_weights", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_converted_model_is_one_graph(compiler, device, fp8_weights):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes)).to(device)
    ottava.convert(model, min_features=16, fp8_weights=fp8_weights)
    model.layers.requires_grad_(not fp8_weights)
    function = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for length in (5, 9, 7):
        tokens = torch.randint(32, (2, length), device=device)
        outputs = [run(tokens).last_hidden_state for run in (model, function)]
        expected, ours = (torch.autograd.grad(y, model.embed_tokens.weight, noise_like(y))[0] for y in outputs)
        assert gap(ours, expected) < 0.02 * expected.norm()
    assert model.layers[0].self_attn.q_proj.fp8


def test_nothing_is_kept_once_the_output_is_gone(compiler):
    function, x = torch.compile(build("LayerNormMLP"), backend=compiler, fullgraph=True), torch.randn(4, 64)
    gc.collect()
    y = function(x)
    assert len(operators._saved_calls) == 1
    del y
    assert not operators._saved_calls
    y = function(x)
    y.sum().backward()
    with torch.no_grad():
        assert_equal(function(x), y.detach())
    with torch.inference_mode():
        assert_equal(function(x), y.detach())
    assert not operators._saved_calls


def test_hooks_fire_once_and_main_grad_is_filled(compiler):
    layer, x, seen = build("Linear", fuse_wgrad_accumulation=True), torch.randn(4, 64), []
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer.bias.register_hook(seen.append)
    torch.compile(layer, backend=compiler, fullgraph=True)(x).sum().backward()
    assert len(seen) == 1
    torch.testing.assert_close(layer.weight.main_grad, x.sum(0).expand(96, 64))


def test_a_region_inside_breaks_the_graph_and_still_applies(compiler):
    def run(layer, x):
        with fp8:
            return layer(2 * x) * 2

    layer, x, fp8 = build("TransformerLayer"), torch.randn(5, 2, 64), region("current")
    assert_equal(torch.compile(run, backend=compiler)(layer, x), 2 * step(layer, 2 * x, "current")["output"])


def test_two_calls_on_one_input_drop_different_values(compiler):
    layer, x = build("TransformerLayer", hidden_dropout=0.5), torch.randn(5, 2, 64)
    y = torch.compile(lambda x: layer(x) - 3 * layer(x), backend=compiler, fullgraph=True)(x)
    y.sum().backward()
    assert len(torch.compile(lambda x: layer(x) - layer(x), backend=compiler, fullgraph=True)(x).nonzero()) > 300


def test_keywords_in_any_order_and_many_kinds_of_module(compiler):
    x, mask = torch.randn(5, 2, 64), torch.zeros(2, 1, 1, 5, dtype=torch.bool)
    for kind in MODULES:
        function = torch.compile(build(kind), backend=compiler, fullgraph=True)
        assert_equal(function(x).detach(), torch.no_grad()(function)(x))
    assert_equal(function(attention_mask=mask, hidden_states=x), function(x, mask))


def test_what_is_learned_outside_the_parameters_gets_its_gradient(compiler):
    pruned, layer = prune.l1_unstructured(build("Linear"), "weight", 0.5), build("MultiheadAttention")
    x, shift = torch.randn(5, 2, 64), torch.zeros(64, requires_grad=True)
    torch.compile(pruned, backend=compiler)(x).sum().backward()
    assert torch.equal(pruned.weight_orig.grad != 0, pruned.weight_mask.bool())
    layer.proj.register_forward_hook(lambda module, given, y: y + shift)
    torch.compile(layer, backend=compiler)(x).sum().backward()
    assert (shift.grad == 10).all()


def test_a_tracker_is_replayed_in_a_checkpoint(compiler, device):
    tracker, x, grads = ottava.CudaRNGStatesTracker(), torch.randn(5, 2, 64, device=device), []
    tracker.add("model-parallel-rng", 5)
    options = {"get_rng_state_tracker": lambda: tracker}
    layer, states = ottava.MultiheadAttention(64, 4, attention_dropout=0.5, **options), tracker.get_states()
    for run in (layer, torch.compile(lambda x: ottava.checkpoint(layer, x, **options), backend=compiler)):
        tracker.set_states(states)
        grads.append(torch.autograd.grad(run(x).square().sum(), list(layer.parameters())))
    assert_equal(*grads)


@pytest.mark.filterwarnings("ignore:FP8 on the CPU")
def test_recomputing_a_converted_module_with_scales_of_its_own_is_refused(compiler):
    layer = nn.Linear(32, 32)
    ottava.convert(layer, recipe=ottava.recipe.DelayedScaling(), min_features=16)
    y = checkpoint(torch.compile(layer, backend=compiler), torch.randn(4, 32), use_reentrant=False)
    with pytest.raises(RuntimeError, match=r"inside ottava\.autocast"):
        y.sum().backward()
