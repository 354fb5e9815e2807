"""`Experts`: its results, what it keeps, and what it does with bad routing."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ottava
from harness.compare import distance
from harness.experts import RECIPES, build, exact, ours, region, routed, step
from harness.modules import never_replay

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
BF16, FP8 = torch.bfloat16, [name for name in RECIPES if name != "plain"]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("options", [{}, {"activation": "clamped_swiglu", "bias": True}, {"activation": "srelu"}])
def test_in_fp32_it_is_exact(device, options):
    module = build(device, sizes=(4, 45, 67), **options)
    inputs = routed(module)
    found, wanted = ours(module, inputs), exact(module, inputs)
    assert max(distance(found[name], wanted[name]) for name in wanted) < 2e-6
    assert not found["fc1_weight"][1].any() and not found["weights"][inputs[1] == -1].any()


@pytest.mark.parametrize(
    ("recipe", "memory", "options"),
    [
        ("plain", "default", {"activation": "glu", "bias": True, "sizes": (4, 45, 67)}),
        ("plain", "lean", {"dtype": torch.float16, "sizes": (4, 256, 64)}),
        ("delayed", "lean", {"bias": True}),
        ("current", "default", {"activation": "srelu", "bias": True}),
        ("token", "default", {"activation": "clamped_swiglu"}),
        ("block", "lean", {"bias": True, "sizes": (4, 144, 80)}),
    ],
    ids=str,
)
def test_the_kernels_are_as_accurate_as_the_reference(kernel_device, recipe, memory, options):
    module = build(kernel_device, **{"dtype": BF16} | options)
    twin, inputs = copy.deepcopy(module), routed(module)
    for _ in range(1 + (recipe == "delayed")):
        found, emulated = (
            ours(module, inputs, recipe, memory=memory),
            ours(twin, inputs, recipe, memory=memory, emulate=True),
        )
    for name, wanted in exact(module, inputs).items():
        assert (
            distance(found[name], wanted) < 1.1 * distance(emulated[name], wanted) < (0.15 if RECIPES[recipe] else 0.01)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_programs_that_take_many_tiles_of_many_experts(device, recipe):
    module = build(device, BF16, (8, 512, 256))
    inputs = routed(module, 20000)
    found, wanted = ours(module, inputs, recipe), exact(module, inputs)
    assert max(distance(found[name], wanted[name]) for name in wanted) < (0.15 if RECIPES[recipe] else 0.01)


def test_the_meta_device_gives_shapes():
    module = build("meta", bias=True)
    assert ours(module, routed(module))["fc1_weight"].shape == module.fc1_weight.shape


@pytest.mark.parametrize("recipe", FP8)
def test_each_expert_has_its_own_scale(device, recipe):
    module = build(device)
    x, _, weights = routed(module)
    chosen = (torch.arange(len(x), device=device) % 2)[:, None]
    with torch.no_grad():
        module.fc2_weight[1] *= 1e-6
    inputs = x * torch.tensor([1e3, 1e-3], device=device)[chosen], chosen, weights[:, :1]
    for _ in range(2):
        found, wanted = ours(module, inputs, recipe), exact(module, inputs)
        assert 0.01 < distance(found["y"][1::2], wanted["y"][1::2]) < 0.1
        assert distance(found["fc1_weight"][1], wanted["fc1_weight"][1]) < 0.15


def test_under_token_scaling_a_token_does_not_notice_the_others(device):
    module = build(device, BF16)
    x, chosen, weights = routed(module)
    others = torch.cat((x[:50], 300 * x[50:])), torch.cat((chosen[:50], chosen[50:].flip(0))), weights
    assert torch.equal(*(ours(module, inputs, "token")["y"][:50] for inputs in ((x, chosen, weights), others)))


@pytest.mark.parametrize("recipe", ["plain", "current"])
def test_nan_where_no_expert_reads_reaches_nothing(kernel_device, recipe):
    module = build(kernel_device, BF16, bias=True)
    x, chosen, weights = routed(module, 40)
    chosen[7], seventh = -1, torch.tensor([7], device=kernel_device)
    clean, is_unused = ours(module, (x, chosen, weights), recipe), (chosen < 0) | (chosen == 4)
    with torch.no_grad():
        x[7] = module.fc1_weight[1] = module.fc2_weight[1] = module.fc1_bias[1] = torch.nan
        module.fc2_bias[1] = torch.nan
    module.register_forward_hook(
        lambda _, __, y: y.register_hook(lambda g: g.index_fill(0, seventh, torch.nan)) and None
    )
    assert same(ours(module, (x, chosen, weights.masked_fill(is_unused, torch.nan)), recipe), clean)
    assert not clean["y"][7].any() and not clean["x"][7].any()


@pytest.mark.parametrize("recipe", ["plain", "delayed"])
def test_no_tokens_give_zero_gradients(kernel_device, recipe):
    module = build(kernel_device, BF16, bias=True)
    found = ours(module, routed(module, 0), recipe)
    assert found["y"].shape == (0, 48) and len(found) == 7 and not any(map(torch.any, found.values()))


def test_a_wild_index_on_the_device_chooses_no_expert(kernel_device, monkeypatch):
    monkeypatch.setattr("ottava._nn.moe.experts.require_within", lambda *_: None)  # It sees only a CPU's tensors.
    module = build(kernel_device, BF16)
    x, chosen, weights = routed(module, 20)
    wild = chosen.where(chosen != -1, -(2**32) + 1).where(chosen != 4, 2**32 + 2)
    assert same(ours(module, (x, wild, weights)), ours(module, (x, chosen, weights)))


@pytest.mark.filterwarnings("error:A small layer takes more host time")
@pytest.mark.parametrize(
    ("recipe", "memory", "stored"),
    [("plain", "default", False), ("delayed", "lean", False), ("token", "default", False), ("block", "default", True)],
)
def test_a_replayed_forward_pass_follows_the_routing(kernel_device, ragged, monkeypatch, recipe, memory, stored):
    from ottava._runtime.replay import recording

    def steps():
        torch.manual_seed(0)
        with ottava.quantized_model_init(stored, recipe=RECIPES[recipe]):
            module = ottava.Experts(2, 128, 128, bias=True, params_dtype=BF16, device=kernel_device)
        x, _, weights = routed(module, 5)
        choices = torch.randint(-1, 2, (5, 5, 2)).to(kernel_device)
        return [
            ours(module, (x * (1 + i), each.clone(), weights), recipe, memory=memory) for i, each in enumerate(choices)
        ]

    played, play = [], recording.Recording.play
    monkeypatch.setattr(recording.Recording, "play", lambda *arguments: played.append(1) or play(*arguments))
    found = steps()
    never_replay(monkeypatch)
    assert len(played) >= 2 and all(map(same, found, steps()))


@pytest.mark.filterwarnings("error::ottava.FallbackWarning")
def test_a_rank_that_stays_idle_gets_no_warning(kernel_device):
    module = build(kernel_device, BF16)
    assert not any(ours(module, routed(module, 0), "current")["fc1_weight"].any() for _ in range(3))


@pytest.mark.parametrize("learned", ["fc1_weight", "fc1_bias", "fc2_weight", "weights"])
def test_one_gradient_alone(device, learned):
    module = build(device, bias=True)
    x, chosen, weights = inputs = routed(module)
    whole = ours(module, inputs, "current")
    module.requires_grad_(False)
    tensor = (weights if learned == "weights" else getattr(module, learned)).requires_grad_()
    with region("current"):
        y = module(x, chosen, weights)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    if learned.endswith("_weight") or device.type == "cpu":
        assert torch.equal(tensor.grad, whole[learned])
    else:  # A kernel that has other outputs takes the same FP32 sums in another order.
        torch.testing.assert_close(tensor.grad, whole[learned])


def test_leading_dimensions_strides_and_autocast(device):
    module = build(device)
    x, chosen, weights = routed(module)
    with torch.autocast(device.type, BF16):
        flat = module(x, chosen, weights)
        y = module(*(t.view(2, 70, -1).transpose(0, 1) for t in (x, chosen.to(torch.int8), weights)))
    assert y.dtype == BF16 and torch.equal(y.transpose(0, 1).flatten(0, 1), flat)


@pytest.mark.parametrize(("memory", "bytes_each"), [("default", 2), ("lean", 1 + 4 / 64)])
def test_it_keeps_only_the_preact_and_the_routing(device, memory, bytes_each):
    module, saved = build(device, BF16, (4, 256, 256)), {}
    x, chosen, weights = routed(module, 1024)
    given = {t.data_ptr() for t in (x, weights, *module.parameters())}
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t)
    with hooks, region("current", memory):
        module(x.requires_grad_(), chosen, weights)
    preact = (chosen.numel() + 4 * 128) * 512 * bytes_each
    assert 0.9 * preact < sum(t.nbytes for address, t in saved.items() if address not in given) < preact


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "token"])
def test_checkpointing_changes_no_bit(device, recipe, reentrant):
    module = build(device, BF16)
    twin = copy.deepcopy(module)
    for number in range(3):
        x, chosen, weights = routed(module)
        chosen[:9, 0] = number // 2  # Expert 1 has its first tokens once the others have a history.
        for each in (module, twin):
            each.zero_grad()
            with region(recipe):
                y = (
                    checkpoint(each, x.requires_grad_(), chosen, weights, use_reentrant=reentrant)
                    if each is twin
                    else each(x, chosen, weights)
                )
            y.float().square().sum().backward()
        assert all(torch.equal(p.grad, q.grad) for p, q in zip(module.parameters(), twin.parameters(), strict=True))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [] if operator.is_view else [operator.overloadpacket.__name__]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_host_reads_nothing_and_its_work_does_not_grow_with_the_experts(launches, monkeypatch, recipe):
    monkeypatch.setattr("ottava._nn.moe.experts.require_within", lambda *_: None)
    for name in ("tolist", "item", "numpy", "__bool__", "__int__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, lambda _, name=name: pytest.fail(f"the host reads a tensor by {name}"))
    work = []
    for count in (4, 64):
        module = build(dtype=BF16, sizes=(count, 32, 128), bias=True)
        inputs, launches[:] = routed(module), []
        with Operators() as operators:
            ours(module, inputs, recipe)
        work.append((list(launches), operators.names))
    monkeypatch.undo()
    assert work[0] == work[1] and sum(name.startswith("grouped_") for name in work[0][0]) == 6
    assert not {"nonzero", "_local_scalar_dense", "masked_select", "bincount"} & set(work[0][1])


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_makes_the_host_wait_for_nothing_and_repeats_in_a_graph(device, recipe):
    module = build(device, BF16, (8, 256, 384), bias=True)
    inputs, graph, stream = routed(module, 1000), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    for tensor in (inputs[0], inputs[2]):
        tensor.requires_grad_()

    def run():
        with region(recipe):
            y = module(*inputs)
        return y.detach(), *torch.autograd.grad(y, [inputs[0], inputs[2], *module.parameters()], y.detach())

    with torch.cuda.stream(stream):
        run(), run()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    inputs[1].random_(8)
    before = copy.deepcopy(module.state_dict())
    graph.replay()
    module.load_state_dict(before)
    assert all(map(torch.equal, captured, run()))


def test_it_compiles_as_one_graph(device):
    module = build(device, bias=True)
    inputs, compiled = routed(module), torch.compile(module, fullgraph=True, backend="aot_eager")
    assert same(step(region("token")(compiled.__call__), module, *inputs), ours(module, inputs, "token"))


def test_an_initializer_sees_one_expert_at_a_time_and_a_pickle_does_without_it():
    shapes = []
    module = ottava.Experts(3, 16, 32, init_method=lambda w: shapes.append(w.fill_(len(shapes)).shape), device="cpu")
    assert shapes == [(64, 16)] * 3 and module.fc1_weight[:, 0, 0].tolist() == [0, 1, 2]
    assert torch.equal(pickle.loads(pickle.dumps(module)).fc1_weight, module.fc1_weight)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x, e, w: (x, e + 1, w), IndexError, "from -1 to 4, but it has 5"),
        (lambda x, e, w: (x, e - 1, w), IndexError, "it has -2"),
        (lambda x, e, w: (x, w, e), TypeError, "must hold integers"),
        (lambda x, e, w: (x[1:], e, w), ValueError, "leading sizes"),
        (lambda x, e, w: (x, e, w[:, :1]), ValueError, "leading sizes"),
        (lambda x, e, w: (x, e[:, :0], w[:, :0]), ValueError, "number of choices"),
        (lambda x, e, w: (x[:, 1:], e, w), ValueError, "last dimension must be 48"),
        (lambda x, e, w: (x, e.to("meta"), w), RuntimeError, "experts is on meta"),
    ],
)
def test_bad_input(change, error, words):
    module = build()
    with pytest.raises(error, match=words):
        module(*change(*routed(module)))


def test_fp8_needs_aligned_widths():
    module = build(sizes=(4, 48, 40))
    with pytest.raises(ValueError, match="multiples of 16, not 48 x 40"):
        ours(module, routed(module), "current")
