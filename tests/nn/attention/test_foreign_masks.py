"""Hugging Face's masks under a causal mask type, as Transformer Engine's Llama example passes them."""

import pytest
import torch

import ottava
from harness.modules import LLAMA, angles, build
from ottava._core.torch_internals import WatchOperators
from ottava._nn import foreign_masks

TOKENS = 8
CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
FORMS = {
    "int64": lambda real: real.long(),
    "int32": lambda real: real.int(),
    "boolean": lambda real: real[:, None, None] & CAUSAL.to(real.device),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def rows(*patterns):
    return torch.tensor([[mark == "x" for mark in pattern] for pattern in patterns])


def results(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


def attend(x, mask=None, kind="causal"):
    return ottava.DotProductAttention(2, 16, qkv_format="bshd")(x, x, x, mask, attn_mask_type=kind)


@every_form
def test_a_right_padded_batch_gives_the_results_of_no_mask_at_every_token(form, device):
    layer, x = build("TransformerLayer", device=device, **LLAMA), torch.randn(3, TOKENS, 64, device=device)
    mask, rotary = form(rows("xxxxx...", "xxxxxxxx", "x.......").to(device)), angles(TOKENS, 16, device)
    actual, expected = (results(lambda x, m=m: layer(x, m, rotary_pos_emb=rotary), x) for m in (mask, None))
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() < (1e-5 if device.type == "cpu" else 5e-3) * wanted.norm()  # A GPU may use TF32.


@every_form
def test_other_padding_is_hidden(form, device):
    real, x = rows("...xxxxx", "xx..xxx.").to(device), torch.randn(2, TOKENS, 2, 16, device=device)
    y = attend(x, form(real))
    for row in range(2):
        expected = attend(x[row, real[row]][None].double())[0].float()
        assert (y[row, real[row]] - expected).norm() < 5e-3 * expected.norm()


def test_a_window_in_which_true_attends_is_applied():
    x, window = torch.randn(2, TOKENS, 2, 16), CAUSAL.triu(-2)
    assert torch.equal(attend(x, window), attend(x, ~window, "arbitrary"))


HIDING = {
    "the future": ~CAUSAL,
    "nothing": torch.zeros_like(CAUSAL),
    "everything": torch.ones_like(CAUSAL),
    "each token from itself": CAUSAL.triu(),
    "the far past": CAUSAL.tril(-3),
    "the first key": ~rows(".xxxxxxx").expand(TOKENS, -1),
    "the last key": ~rows("xxxxxxx.").expand(TOKENS, -1),
    "the last query": ~rows("xxxxxxx.").t().expand(-1, TOKENS),
    "left padding": ~(rows("..xxxxxx") & CAUSAL),
}


@pytest.mark.parametrize("mask", HIDING.values(), ids=HIDING)
def test_a_mask_in_which_true_hides_keeps_its_meaning(mask):
    assert torch.equal(foreign_masks.hidden_by(mask[None, None])[0, 0], mask)


def test_no_value_is_read_on_the_host():
    tags, real = set(), rows("xxxxx...", "..xxxxxx")
    with WatchOperators(lambda operator, *_: tags.update(operator.tags)):
        foreign_masks.tokenizer_padding(real.long(), 2, TOKENS)
        foreign_masks.hidden_by(FORMS["boolean"](real))
    assert tags
    assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@pytest.mark.parametrize(
    ("mask", "kind", "error"),
    [
        (torch.ones(2, TOKENS, dtype=torch.int64), "padding", TypeError),
        (torch.ones(2, TOKENS, dtype=torch.int64), "no_mask", TypeError),
        (torch.ones(2, TOKENS, dtype=torch.uint8), "causal", TypeError),
        (torch.zeros(2, 1, TOKENS, TOKENS), "causal", TypeError),
        (torch.ones(3, TOKENS, dtype=torch.int64), "causal", ValueError),
        (torch.ones(2, TOKENS, dtype=torch.bool), "causal", ValueError),
    ],
)
def test_a_refusal_names_the_convention(mask, kind, error):
    with pytest.raises(error, match=r"(1|True) attends"):
        attend(torch.randn(2, TOKENS, 2, 16), mask, kind)


def test_one_boolean_row_could_mean_either_and_warns():
    with pytest.warns(ottava.FallbackWarning, match="True hides"):
        attend(torch.randn(1, TOKENS, 2, 16), rows("xxxxx..."))
