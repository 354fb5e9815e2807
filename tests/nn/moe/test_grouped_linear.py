"""`GroupedLinear` is one `Linear` for each group. And the modules that pad groups."""

import copy

import pytest
import torch

import ottava
from harness.compare import distance
from harness.experts import RECIPES, region
from harness.modules import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")
BF16, SPLITS = torch.bfloat16, [130, 0, 1, 17]


def build(device="cpu", dtype=torch.float32, sizes=(48, 128), **options):
    module = ottava.GroupedLinear(len(SPLITS), *sizes, params_dtype=dtype, device=device, **options)
    for bias in (p for p in module.parameters() if p.ndim == 1):
        bias.data.normal_(0, 0.1)
    return module


def as_linears(module):
    layers = []
    for index in range(module.num_gemms):
        layers.append(ottava.Linear(module.in_features, module.out_features, device="meta"))
        layers[-1].weight, layers[-1].bias = (getattr(module, f"{name}{index}") for name in ("weight", "bias"))
    return lambda x, splits: torch.cat([layer(part) for layer, part in zip(layers, x.split(splits), strict=True)])


def new_input(module):
    sizes = torch.tensor([1.0, 1.0, 1e3, 1e-3]).repeat_interleave(torch.tensor(SPLITS))
    return (torch.randn(sum(SPLITS), module.in_features) * sizes[:, None]).to(
        module.weight0.device, module.weight0.dtype
    )


def step(run, module, x, recipe, splits=SPLITS, emulate=False, **options):
    x = x.detach().requires_grad_()
    with region(recipe, emulate=emulate):
        y = run(x, splits, **options)
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], incoming)


@pytest.mark.parametrize("stored", [False, True], ids=["plain weights", "FP8 weights"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_group_is_rounded_as_its_own_linear_would_round_it(recipe, stored):
    with ottava.quantized_model_init(stored, RECIPES[recipe]):
        module = build(save_original_input=recipe == "token")
    linears = as_linears(module)
    for _ in range(3):
        x = new_input(module)
        assert max(map(distance, step(module, module, x, recipe), step(linears, module, x, recipe))) < 1e-6


@pytest.mark.parametrize(("recipe", "stored"), [("plain", False), ("delayed", False), ("token", True), ("block", True)])
def test_the_kernels_match_the_reference(kernel_device, recipe, stored):
    with ottava.quantized_model_init(stored, RECIPES[recipe]):
        module = build(kernel_device, BF16, (48, 128 if stored else 80))
    twin = copy.deepcopy(module)
    for _ in range(1 + (recipe == "delayed")):
        x = new_input(module)
        assert max(map(distance, step(module, module, x, recipe), step(twin, twin, x, recipe, emulate=True))) < 0.005
    assert_equal(*([each.state_dict()["_extra_state"]] for each in (module, twin)))


def test_weights_may_lie_anywhere(kernel_device):
    module = build(kernel_device, BF16)
    expected = step(module, module, x := new_input(module), "current")
    module.weight2.data = torch.cat((module.weight2.new_zeros(1), module.weight2.flatten()))[1:].view(128, 48)
    assert_equal(step(module, module, x, "current"), expected)


def test_counts_on_the_device_are_not_trusted(kernel_device, monkeypatch):
    monkeypatch.setattr("ottava._nn.moe.grouped_linear.checked_counts", lambda name, counts, *_: counts)
    module = build(kernel_device, BF16)
    x, counts = new_input(module), lambda *values: torch.tensor(values, device=kernel_device)
    y, grad, *others = step(module, module, x, "current", counts(*SPLITS))
    assert_equal(step(module, module, x, "current", counts(130, -7, 1, 2**40)), (y, grad, *others))
    longer = step(module, module, torch.cat((x, torch.full_like(x[:9], torch.nan))), "current", counts(*SPLITS))
    assert torch.equal(longer[0][:-9], y) and not longer[0][-9:].any() and not longer[1][-9:].any()
    assert all(grad.isfinite().all() for grad in longer)


def test_the_parameters_and_the_scales_have_transformer_engines_layout():
    module = build()
    assert list(module.state_dict()) == [f"{name}{i}" for i in range(4) for name in ("weight", "bias")] + [
        "_extra_state"
    ]
    step(module, module, x := new_input(module), "delayed")
    forward, backward = (module.fp8_meta[f"scaling_{name}"].amax_history for name in ("fwd", "bwd"))
    assert (forward.shape, backward.shape, module.fp8_meta["num_gemms"]) == ((4, 12), (4, 8), 4)
    assert forward[-1, 6:9].tolist() == [x[130].abs().max(), module.weight2.abs().max(), 0]
    assert (backward[-1] > 0).tolist() == [True, False, False, False, True, False, True, False]
    other = build()
    ottava.load_checkpoint(other, module.state_dict())
    x = new_input(module)
    assert_equal(step(other, other, x, "delayed"), step(module, module, x, "delayed"))


def test_microbatches_keep_the_weights_and_add_to_main_grad(device):
    module = build(device, BF16, bias=False, fuse_wgrad_accumulation=True)
    for weight in module.parameters():
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    x, results = new_input(module), []
    for is_first in (True, False):
        with region("current"):
            y = module(x, SPLITS, is_first)
        y.sum().backward()
        results.append((y.detach(), module.weight3.main_grad.clone()))
        module.weight3.data.zero_()
    assert_equal(results[1], (results[0][0], 2 * results[0][1]))
    assert distance(results[0][1], x[-17:].float().sum(0).expand(128, -1)) < 0.05
    assert module.weight3.grad is None and not module.weight1.main_grad.any()


@pytest.mark.parametrize("mode", ["plain", "current", "block"])
@pytest.mark.parametrize("gap", [16, 3], ids=["in the GEMM", "misaligned"])
def test_main_grads_in_one_buffer_get_their_gradients_and_nothing_between_them(kernel_device, mode, gap, monkeypatch):
    module = build(kernel_device, BF16, bias=False, fuse_wgrad_accumulation=True)
    x, size = new_input(module), module.weight0.numel()
    buffer = torch.full((len(SPLITS), size + gap), torch.nan, device=kernel_device)
    for weight, row in zip(module.parameters(), reversed(buffer.unbind()), strict=True):
        weight.main_grad = row[:size].view_as(weight)
    if gap == 16:
        monkeypatch.delattr("ottava._core.torch_internals.update_in_place")
    for is_first in (True, False, False):
        with region(mode):
            module(x, SPLITS, is_first).sum().backward()
    expected = torch.stack([3 * rows.float().sum(0).expand(128, -1) for rows in x.split(SPLITS)])
    found = torch.stack([weight.main_grad for weight in module.parameters()])
    assert distance(found, expected) < (1e-5 if mode == "plain" else 0.05)
    assert not module.weight1.main_grad.any() and buffer[:, size:].isnan().all()


def test_the_first_weight_says_whether_all_main_grads_are_overwritten(device):
    module = build(device, bias=False, fuse_wgrad_accumulation=True)
    for weight in module.parameters():
        weight.main_grad = torch.ones_like(weight)
    module.weight0.overwrite_main_grad = True
    module(new_input(module), SPLITS).sum().backward()
    assert not module.weight1.main_grad.any()


def test_delay_wgrad_compute(device):
    module, plain = build(device, delay_wgrad_compute=True), build(device)
    plain.load_state_dict(module.state_dict())
    x = new_input(module)
    for each in (module, plain):
        each(x, SPLITS).square().sum().backward()
    assert module.weight3.grad is None
    module.backward_dw()
    assert_equal(*([p.grad for p in each.parameters()] for each in (module, plain)))


def test_return_bias_and_leading_dimensions():
    module = build(return_bias=True)
    x = new_input(module)
    y, biases = module(x.view(2, 74, 48), torch.tensor(SPLITS, dtype=torch.int32))
    assert y.shape == (2, 74, 128) and distance(y[1, -17:], x[-17:] @ module.weight3.t()) < 1e-6
    biases[2].sum().backward()
    assert torch.equal(biases[3], module.bias3) and module.bias2.grad.eq(1).all()
    assert [len(bias) for bias in build(bias=False, return_bias=True)(x, SPLITS)[1]] == [0] * 4


@pytest.mark.parametrize(("mode", "shape", "dim"), [("column", (64, 48), 0), ("row", (128, 24), 1)])
def test_it_shards_and_does_not_communicate(mode, shape, dim):
    module = build(bias=False, tp_size=2, parallel_mode=mode)
    assert (module.weight1.shape, module.weight1.partition_dim) == (shape, dim)
    assert module(new_input(module), SPLITS).shape == (148, shape[0])
    with pytest.raises(ValueError, match="no bias"):
        build(tp_size=2, parallel_mode=mode)


@pytest.mark.parametrize(
    ("splits", "error", "words"),
    [
        ([148], ValueError, "4 counts, not 1"),
        ([130, 0, 1, 16], ValueError, "sum to the input's 148 rows"),
        ([131, -1, 1, 17], ValueError, "must not be negative"),
        ([130.0, 0, 1, 17], TypeError, "must hold integers"),
    ],
)
def test_bad_counts(splits, error, words):
    module = build()
    with pytest.raises(error, match=words):
        module(new_input(module), splits)


def test_padding_and_its_inverse(kernel_device):
    pad, unpad = ottava.Fp8Padding(3, 4), ottava.Fp8Unpadding(3, 4)
    x = torch.arange(1.0, 8.0, device=kernel_device)[:, None].requires_grad_()
    padded, splits = pad(x, [5, 0, 2])
    assert (padded.flatten().tolist(), splits) == ([1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 0, 0], [8, 0, 4])
    y = unpad(padded, [5, 0, 2])
    assert torch.equal(y, x) and torch.equal(*torch.autograd.grad(y, x, y), x)
    assert pad(padded, splits)[0] is padded is unpad(padded, splits)
    assert ottava.Fp8Padding(2)(x[None], [6, 1])[0].shape == (32, 1)
    with pytest.raises(ValueError, match=r"must be \[12, width\]"):
        unpad(x, [5, 0, 2])
