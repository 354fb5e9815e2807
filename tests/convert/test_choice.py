"""Which modules `convert` takes, and what it says."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ottava

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


def stack(count=4):
    return nn.Sequential(*(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(count)))


def linears(account):
    return [name for name, text in account.converted.items() if text.startswith("FP8")]


def test_excluding_the_first_and_last_linear():
    model = stack()
    account = ottava.convert(model, exclude=["0.1", "3.1"], min_features=32)
    assert linears(account) == ["1.1", "2.1"]
    assert account.left == {"0.1": "excluded by '0.1'", "3.1": "excluded by '3.1'"}
    assert [type(block[1]) is nn.Linear for block in model] == [True, False, False, True]
    assert "*.1 (2)  FP8\n" in str(account)
    assert "  3.1  excluded by '3.1'" in str(account)


@pytest.mark.parametrize("argument", ["include", "exclude"])
def test_a_pattern_that_matches_nothing_is_reported(argument):
    with pytest.warns(UserWarning, match="match no module: 'lm_haed'$"):
        account = ottava.convert(stack(), **{argument: ["2", "lm_haed"]})
    assert account.unmatched == ["lm_haed"]
    assert "The pattern 'lm_haed' matches no module" in str(account)


def test_the_head_and_small_or_ragged_layers_are_left():
    def model():
        sizes = [(512, 512), (512, 256), (520, 512), (512, 512)]
        return nn.Sequential(*(nn.Linear(*pair, device="meta") for pair in sizes))

    account = ottava.convert(model())
    assert linears(account) == ["0"]
    assert all(word in account.left[name] for name, word in (("1", "too small"), ("2", "padding"), ("3", "head")))
    assert "expect a gain only" in str(account)
    assert linears(ottava.convert(model(), include=["*", "3"], min_features=256)) == ["0", "1", "3"]
    assert linears(ottava.convert(nn.Linear(512, 512))) == [""]


def test_what_cannot_be_taken_over_is_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(32, 32)
    patched.forward = lambda x: x
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    parts = Doubled(32, 32), patched, normed, nn.MultiheadAttention(32, 2), nn.Linear(32, 32).double()
    others = nn.LazyLinear(32), nn.LayerNorm((4, 8)), ottava.Linear(32, 32), ottava.LayerNorm(32)
    account = ottava.convert(nn.Sequential(nn.Sequential(*parts, *others)), min_features=16)
    assert (account.converted, len(account.left)) == ({}, 10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_ties_frozen_weights_and_bare_norms(device, dtype):
    norms = nn.LayerNorm(32, bias=False), nn.LayerNorm(32, elementwise_affine=False), nn.RMSNorm(32)
    body = nn.Sequential(*(part for norm in norms for part in (norm, nn.Linear(32, 32))))
    model = nn.Sequential(nn.Embedding(48, 32), body, nn.Linear(32, 48, bias=False)).to(device, dtype)
    model[2].weight, body[3].weight = model[0].weight, body[1].weight
    body[5].requires_grad_(False)
    stock, tokens = copy.deepcopy(model), torch.arange(48, device=device)
    optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    account = ottava.convert(model, min_features=16)
    assert account.left.keys() == {"1.2", "2"}
    assert all(a is b and a.dtype == dtype for a, b in zip(parameters, model.parameters(), strict=True))
    assert body[3].weight is body[1].weight
    with ottava.autocast(False):
        torch.testing.assert_close(model(tokens), stock(tokens), rtol=0, atol=0.15)
    F.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
    moved = [not torch.equal(a, b) for a, b in zip(model.parameters(), stock.parameters(), strict=True)]
    assert moved == [parameter.requires_grad for parameter in parameters]


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_weights", [False, True])
def test_no_memory_spike(fp8_weights):
    model = nn.Sequential(nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda", torch.bfloat16) for _ in range(16))))
    before, one = torch.cuda.memory_allocated(), 2 * 2048**2
    torch.cuda.reset_peak_memory_stats()
    ottava.convert(model, fp8_weights=fp8_weights)
    assert torch.cuda.max_memory_allocated() - before <= (1.01 * one if fp8_weights else 0)
    assert before - torch.cuda.memory_allocated() == pytest.approx(8 * one * fp8_weights, rel=0.01)


class Gated(nn.Module):
    def __init__(self, act_fn, after=lambda x: x):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.act_fn, self.after = act_fn, after

    def forward(self, x):
        return self.down_proj(self.after(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))


@pytest.mark.parametrize(
    ("parts", "fused"),
    [
        ((F.silu,), True),
        ((nn.GELU("tanh"),), True),
        ((nn.GELU(),), False),
        ((F.silu, nn.Dropout(0.1).eval()), False),
        ((F.silu, nn.Hardtanh(-1000, 1000)), False),
        ((F.silu, nn.LayerNorm(48)), False),
    ],
)
def test_only_a_true_gated_mlp_is_fused(parts, fused):
    model, x = Gated(*parts), torch.randn(5, 32)
    expected, account = model(x), ottava.convert(model, min_features=16, enabled=False)
    assert ("" in account.converted) == fused
    torch.testing.assert_close(model(x), expected)


def test_a_norm_that_only_looks_like_one_is_left():
    class OddRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(32)), 1e-6

        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    assert "does not compute" in ottava.convert(OddRMSNorm()).left[""]


def test_a_norm_with_a_case_for_images_or_a_flag_named_bias_is_left():
    class ImageLayerNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, 3)).movedim(3, 1) if x.ndim == 4 else super().forward(x)

    flagged = nn.RMSNorm(32)
    flagged.bias = False
    assert ottava.convert(nn.Sequential(ImageLayerNorm(32), flagged, nn.RMSNorm(32))).left.keys() == {"0", "1"}


@pytest.mark.parametrize("oddity", ["wider output", "Conv1D"])
def test_an_mlp_of_another_layout_runs_unfused(oddity):
    model, x = Gated(F.silu), torch.randn(5, 32)
    if oddity == "Conv1D":
        layer = pytest.importorskip("transformers.pytorch_utils").Conv1D
        model.gate_proj, model.up_proj, model.down_proj = (layer(32, 32) for _ in range(3))
    else:
        model.down_proj = nn.Linear(48, 64)
    expected, account = model(x), ottava.convert(model, min_features=16, enabled=False)
    assert (len(linears(account)), list(account.left)) == (3, [""])
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(("include", "fused"), [("*_proj", True), ("up_proj", False)])
def test_converting_the_layers_of_a_fused_mlp_again(include, fused):
    model, x = Gated(F.silu), torch.randn(80, 32)
    expected = model(x)
    ottava.convert(model, min_features=16, enabled=False)
    account = ottava.convert(model, min_features=16, include=include)
    assert ("" in account.converted, "" in account.left) == (fused, not fused)
    assert not torch.allclose(model(x), expected, atol=1e-4)
    ottava.convert(model, min_features=16, include=include, enabled=False)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("wrapper", ["compile", "LoRA"])
def test_the_head_is_left_inside_a_wrapper(wrapper):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    first, last = model[0], model[2]
    if wrapper == "LoRA":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2"]))
    ottava.convert(torch.compile(model) if wrapper == "compile" else model, min_features=16)
    assert [type(layer) is nn.Linear for layer in (first, last)] == [False, True]


def test_a_layer_that_was_resized_compiles():
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(4, 32)
    ottava.convert(layer, min_features=16)
    layer.weight = nn.Parameter(torch.randn(48, 32))
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def test_converting_again_changes_the_options():
    model, x = Gated(F.silu), torch.randn(80, 32)
    expected = model(x)
    with pytest.raises(RuntimeError, match="has had no backward"):
        ottava.convert(model, min_features=16, fp8_weights=True)
    expected = expected.detach()
    ottava.convert(model, min_features=16)
    assert not torch.allclose(model(x), expected, atol=1e-4)
    ottava.convert(model, min_features=16, enabled=False)
    torch.testing.assert_close(model(x), expected)
    ottava.convert(model, min_features=16, fp8_weights=True)
    assert model.state_dict()["up_proj.weight"].itemsize == 1
    with ottava.autocast(enabled=False):
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"recipe": "delayed"}, TypeError),
        ({"memory": "low"}, ValueError),
        ({"exclude": [nn.Linear]}, TypeError),
        ({"exclude": 3}, TypeError),
        ({"min_features": None}, TypeError),
    ],
)
def test_a_bad_option_changes_nothing(options, error):
    model = stack()
    with pytest.raises(error, match=next(iter(options))):
        ottava.convert(model, **options)
    assert type(model[0][0]) is nn.LayerNorm
