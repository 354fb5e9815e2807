"""The baseline layer, the GPT, and weights that move between the two kinds of layer."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import ottava
from ottava.models import GPT, BaselineLayer, GPTConfig, copy_weights
from ottava.models._weights import parameters_by_baseline_name

CONFIG = GPTConfig(hidden=32, layers=2, heads=2, sequence=16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
either_kind = pytest.mark.parametrize("baseline", [True, False], ids=["baseline", "fused"])


def gpt(baseline, config=CONFIG, seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    return GPT(config, baseline=baseline, device=device, **options)


def scrambled(model):
    """Fresh biases are all 0 and norm weights all 1, which would hide a mix-up between them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def tokens(batch=3, length=CONFIG.sequence):
    return torch.randint(256, (batch, length), generator=torch.Generator().manual_seed(0))


def same_weights(one, other):
    one, other = parameters_by_baseline_name(one), parameters_by_baseline_name(other)
    return one.keys() == other.keys() and all(torch.equal(one[name].cpu(), other[name].cpu()) for name in one)


@pytest.mark.parametrize("attention", ["sdpa", "explicit"])
def test_baseline_layer_equals_pytorchs_encoder_layer(attention):
    torch.manual_seed(0)
    layer = scrambled(BaselineLayer(32, 48, 4, attention=attention, dtype=torch.float64)).eval()
    reference = nn.TransformerEncoderLayer(
        32, 4, 48, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True, dtype=torch.float64
    )
    prefixes = {"qkv.": "self_attn.in_proj_", "proj.": "self_attn.out_proj.", "fc": "linear"}
    weights = layer.state_dict()
    for ours, theirs in prefixes.items():
        weights = {theirs + n.removeprefix(ours) if n.startswith(ours) else n: w for n, w in weights.items()}
    reference.load_state_dict(weights)
    x = torch.randn(3, 7, 32, dtype=torch.float64)
    future = nn.Transformer.generate_square_subsequent_mask(7, dtype=torch.float64)
    torch.testing.assert_close(layer(x), reference(x, future))


@pytest.mark.parametrize("attention", ["sdpa", "explicit"])
@pytest.mark.parametrize(("hidden", "scores"), [(0.5, 0.0), (0.0, 0.5)])
def test_baseline_layer_drops_only_in_training(attention, hidden, scores):
    torch.manual_seed(0)
    layer = BaselineLayer(16, 32, 2, hidden_dropout=hidden, attention_dropout=scores, attention=attention)
    x = torch.randn(2, 8, 16)
    assert not torch.equal(layer(x), layer(x))
    layer.eval()
    assert torch.equal(layer(x), layer(x))


@pytest.mark.parametrize("device", DEVICES)
def test_fused_gpt_has_the_baselines_logits_and_gradients(device):
    baseline = scrambled(gpt(True, dtype=torch.float64))
    fused = gpt(False, seed=1, device=device)
    copy_weights(baseline, fused)
    results = []
    for model, where in ((fused, device), (baseline, "cpu")):
        logits = model(tokens().to(where))
        logits.square().mean().backward()
        results.append({"logits": logits, **{n: p.grad for n, p in parameters_by_baseline_name(model).items()}})
    for name, expected in results[1].items():
        assert (results[0][name].cpu() - expected).norm() < 1e-4 * expected.norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_both_kinds_the_same_weights(device):
    assert same_weights(gpt(True), gpt(False, device=device))


def test_another_seed_gives_other_weights():
    assert same_weights(gpt(True), gpt(True))
    assert not same_weights(gpt(True), gpt(True, seed=1))


@either_kind
def test_parameter_count(baseline):
    hidden, ffn = 32, 40
    layer = 4 * hidden**2 + 2 * hidden * ffn + 9 * hidden + ffn
    model = gpt(baseline, replace(CONFIG, ffn=ffn))
    assert sum(p.numel() for p in model.parameters()) == 2 * layer + (256 + 16 + 2 + 256) * hidden


@either_kind
def test_a_token_changes_no_earlier_logit(baseline):
    model, changed = scrambled(gpt(baseline)), tokens()
    changed[:, 9] ^= 1
    before, after = model(tokens()), model(changed)
    assert torch.equal(before[:, :9], after[:, :9])
    assert (before != after)[:, 9:].any(-1).all()


@either_kind
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (0, 4), (2, 0)], ids=str)
def test_any_batch_and_any_length_up_to_the_limit(baseline, shape):
    assert gpt(baseline)(tokens(*shape)).shape == (*shape, 256)


@pytest.mark.parametrize("shape", [(16,), (1, 17), (1, 2, 3)], ids=str)
def test_tokens_of_the_wrong_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"tokens must be \[batch, at most 16\]"):
        gpt(True)(torch.zeros(shape, dtype=torch.long))


def test_weights_survive_a_round_trip_through_the_fused_gpt():
    source, fused, target = scrambled(gpt(True)), gpt(False, seed=1), gpt(True, seed=2)
    copy_weights(source, fused)
    copy_weights(fused, target)
    assert same_weights(source, target)


@pytest.mark.parametrize(
    ("change", "message"), [({"layers": 3}, "same number of layers"), ({"sequence": 8}, "position_embedding")]
)
def test_a_copy_between_sizes_is_refused_and_changes_nothing(change, message):
    target = gpt(True, replace(CONFIG, **change), seed=1)
    before = copy.deepcopy(target)
    with pytest.raises(ValueError, match=message):
        copy_weights(gpt(True), target)
    assert same_weights(target, before)


@pytest.mark.parametrize(
    ("option", "value"), [("fuse_qkv_params", False), ("qkv_weight_interleaved", True), ("zero_centered_gamma", True)]
)
def test_a_fused_layer_whose_weights_mean_something_else_is_refused(option, value):
    options = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, option: value}
    with pytest.raises(ValueError, match=f"{option}={not value}"):
        copy_weights(BaselineLayer(16, 32, 2), ottava.TransformerLayer(16, 32, 2, device="cpu", **options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replace(CONFIG, layers=0), "layers must be at least 1"),
        (lambda: replace(CONFIG, heads=5), "multiple of heads"),
        (lambda: replace(CONFIG, dropout=1.0), "dropout"),
        (lambda: BaselineLayer(16, 32, 3), "multiple of heads"),
        (lambda: BaselineLayer(16, 32, 2, attention="flash"), "'sdpa' or 'explicit'"),
        (lambda: GPT(CONFIG, attention="explicit"), "needs baseline=True"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
