"""Each option of `DotProductAttention`, on the reference and on the kernels, against the explicit reference."""

import itertools

import pytest
import torch

import ottava
from harness import exact_attention as explicit
from harness.attention_cases import check_attention, inputs_for, moved, placed, results, split
from harness.exact_attention import padding, totals
from harness.modules import assert_equal
from ottava import DotProductAttention
from ottava._core.torch_internals import WatchOperators
from ottava._nn import masks

RANDOM = torch.Generator().manual_seed(0)
RIGHT, LEFT, HOLES = padding("xxxxxxx", "xxx...."), padding("..xxxxx", ".xxxx.."), padding(".xx.x.x", ".......")
CROSS = {"keys": 10, "attention_type": "cross"}
PAIR = RIGHT, padding("xxxxxxxx..", "xx........")
PACKED = {"qkv_format": "thd", "batch": 1, "queries": 12, "cu_seqlens_q": totals(5, 1, 0, 6)}
GAPS = PACKED | {"queries": 16, "cu_seqlens_q": totals(1, 2, 0, 3), "cu_seqlens_q_padded": totals(4, 2, 2, 5)}


def bias(kind, *shape):
    return {
        "core_attention_bias_type": f"{kind}_scale_bias",
        "core_attention_bias": torch.randn(shape, generator=RANDOM),
    }


def mask(kind, given=None):
    return {"attn_mask_type": kind} | ({} if given is None else {"attention_mask": given})


def scattered(*shape):
    return torch.rand(shape, generator=RANDOM) < 0.4


CASES = {
    "causal, more keys": CROSS,
    "bottom right, more keys": CROSS | mask("causal_bottom_right"),
    "bottom right, fewer keys": mask("causal_bottom_right") | {"keys": 4},
    "right padding": mask("padding", RIGHT),
    "left padding": mask("padding,causal", LEFT) | {"qkv_format": "bshd"},
    "holes": mask("causal_padding", HOLES) | {"window_size": (2, 0)},
    "padding of both": CROSS | mask("padding_causal", PAIR),
    "padding, bottom right": CROSS | mask("padding_causal_bottom_right", PAIR),
    "left padding, bottom right": CROSS | mask("padding_causal_bottom_right", (LEFT, PAIR[1].flip(3))),
    "padding of keys": CROSS | mask("padding", PAIR[1]),
    "lengths": mask("padding_causal") | {"cu_seqlens_q": totals(3, 7)},
    "lengths of both": CROSS | mask("padding") | {"cu_seqlens_q": totals(3, 7), "cu_seqlens_kv": totals(9, 0)},
    "lengths and padding": mask("padding", LEFT) | {"cu_seqlens_q": totals(4, 7)},
    "arbitrary": CROSS | mask("arbitrary", scattered(2, 4, 7, 10)),
    "arbitrary, broadcast": mask("arbitrary", scattered(7, 7)) | {"window_size": (3, 1)},
    "causal with a mask": mask("causal", LEFT),
    "no_mask with a mask": mask("no_mask", scattered(2, 1, 7, 7)),
    "window": {"window_size": (2, 0)},
    "window of one": {"window_size": (0, 0), "softmax_type": "off-by-one"},
    "window on both sides": CROSS | mask("no_mask") | {"window_size": (1, 2)},
    "window from the top left": CROSS | mask("no_mask") | {"window_size": (1, 2), "bottom_right_diagonal": False},
    "window open on one side": mask("no_mask") | {"window_size": (2**40, 1)},
    "packed": PACKED | mask("padding_causal"),
    "packed with gaps": GAPS | mask("padding") | {"window_size": (1, 1)},
    "packed cross": GAPS | CROSS | mask("padding_causal_bottom_right") | {"cu_seqlens_kv": totals(3, 1, 2, 3)},
    "alibi": {"core_attention_bias_type": "alibi", "heads": 6},
    "alibi, bottom right": CROSS | mask("padding", PAIR) | {"core_attention_bias_type": "alibi"},
    "alibi for each sequence": PACKED
    | mask("padding")
    | {"core_attention_bias_type": "alibi", "alibi_slopes": torch.rand(4, 4, generator=RANDOM)},
    "bias": bias("post", 2, 4, 7, 7),
    "bias shared by the batch": bias("pre", 1, 4, 7, 7) | mask("padding", HOLES),
    "bias shared by heads": bias("post", 2, 1, 7, 10) | CROSS | mask("no_mask"),
    "bias of keys": bias("post", 4, 1, 7),
    "bias of queries": bias("pre", 7, 1) | {"softcap": 1.5},
    "softcap": {"softcap": 1.5, "softmax_scale": 0.7},
    "softcap and bias": bias("post", 1, 4, 7, 7) | {"softcap": 1.5},
    "negative scale": {"softmax_scale": -0.5, "window_size": (3, 0)},
    "off by one": {"softmax_type": "off-by-one"},
    "learnable": mask("padding_causal", LEFT) | {"softmax_type": "learnable"},
    "narrow values": {"dims": (24, 10), "window_size": (4, 0), "groups": 1},
    "wide values": {"dims": (5, 32), "groups": 4} | mask("padding", RIGHT),
    "one query": {"queries": 1, "keys": 9, "softmax_type": "learnable"} | mask("causal_bottom_right"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_option_matches_the_reference(case, either_device):
    check_attention(either_device, **CASES[case])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["left padding", "packed with gaps", "softcap and bias"])
def test_in_16_bits(case, dtype, either_device):
    check_attention(either_device, dtype, **CASES[case])


@pytest.mark.parametrize(("given", "window"), list(itertools.product([None, LEFT], [None, (2, 0)]))[1:], ids=range(3))
@pytest.mark.parametrize("kind", ["causal", "causal_bottom_right", "padding_causal"])
def test_a_causal_mask_never_drops_left_padding_or_a_window(kind, given, window, either_device):
    given = padding("x" * 7, "x" * 7) if given is None and "padding" in kind else given
    check_attention(either_device, groups=1, heads=1, **mask(kind, given), window_size=window)


@pytest.mark.parametrize("case", ["packed with gaps", "holes", "learnable", "bias shared by the batch"])
def test_padding_gives_exact_zeros_whatever_it_holds(case, either_device):
    options = dict(CASES[case])
    inputs = inputs_for(options, options.pop("batch", 2), *[options.pop("queries", 7)] * 2, 4, 2, (8, 8))
    qkv_format = options.get("qkv_format", "sbhd")
    shaped = explicit.batch_first(inputs["query"], qkv_format)
    is_padding = torch.ones(shaped.shape[:2], dtype=torch.bool)
    for row, tokens in explicit.sequences(shaped, options, "q", options.get("attention_mask")):
        is_padding[row, tokens] = False
    is_padding = explicit.from_batch_first(is_padding, qkv_format)
    at_init, at_call = split(DotProductAttention, placed(options, either_device, torch.float32))
    module = DotProductAttention(4, 8, 2, **at_init).to(either_device)

    def run(filling):
        filled = {name: x.masked_fill(is_padding[..., None, None], filling) for name, x in inputs.items()}
        tensors = {name: moved(x, either_device, torch.float32) for name, x in filled.items()}
        y = module(*tensors.values(), **at_call)
        y.register_hook(lambda grad: grad.masked_fill(is_padding[..., None].to(either_device), filling))
        return results(y, tensors | at_call | dict(module.named_parameters()))

    clean, dirty = run(0.0), run(torch.nan)
    assert_equal(dirty, clean)
    for name in ("output", "query", "key", "value"):
        assert not dirty[name].cpu()[is_padding].any()
        assert dirty[name].cpu()[~is_padding].any()


def test_forward_overrides_the_constructor():
    options = {"attn_mask_type": "no_mask", "window_size": (1, 2), "bottom_right_diagonal": False, "softcap": 2.0}
    inputs = torch.randn(2, 5, 4, 8), *torch.randn(2, 2, 9, 4, 8)
    other = DotProductAttention(4, 8, window_size=(3, 0), bottom_right_diagonal=True, softcap=1.0)
    expected = DotProductAttention(4, 8, qkv_format="bshd", **options)(*inputs)
    assert_equal(other(*inputs, qkv_format="bshd", **options), expected)


def test_a_window_outlasts_the_mask_type_of_the_constructor():
    inputs, module = torch.randn(3, 5, 2, 4, 8), DotProductAttention(4, 8, window_size=(-1, 1))
    torch.testing.assert_close(module(*inputs), DotProductAttention(4, 8)(*inputs))
    expected = DotProductAttention(4, 8, attn_mask_type="no_mask", window_size=(-1, 1))(*inputs)
    assert_equal(module(*inputs, attn_mask_type="no_mask"), expected)


@pytest.mark.parametrize(("window", "dense"), [((-1, 0), True), ((-1, 1), True), ((2, 1), False)])
def test_a_window_that_hides_no_more_than_a_causal_mask_keeps_the_dense_backends(window, dense, monkeypatch):
    patterns, check = [], masks.checked_pattern
    monkeypatch.setattr(masks, "checked_pattern", lambda *args: patterns.append(check(*args)) or patterns[-1])
    DotProductAttention(4, 8, window_size=window)(*torch.randn(3, 5, 2, 4, 8))
    assert [pattern is masks.CAUSAL for pattern in patterns] == [dense]


@pytest.mark.parametrize("dim", [-3, -2])
def test_packed_inputs_are_the_separate_ones(dim):
    module, (query, key, value) = DotProductAttention(3, 8, window_size=(2, 0)), torch.randn(3, 5, 2, 3, 8)
    expected = module(query, key, value)
    assert_equal(module(qkv_layer=torch.stack((query, key, value), dim), qkv_interleave_dim=dim), expected)
    assert_equal(module(query, kv_layer=torch.stack((key, value), dim), qkv_interleave_dim=dim), expected)


def test_dropout_has_one_mask_in_both_passes(either_device):
    """With the identity for values, the output is the weights themselves."""
    options = {"qkv_format": "bshd", "window_size": (9, 0), **bias("post", 1, 2, 16, 16)}
    inputs = inputs_for(options, 2, 16, 16, 2, 1, (8, 16)) | {"value": torch.eye(16)[:, None].expand(2, 16, 1, 16)}
    tensors = {name: moved(x, either_device, torch.float32) for name, x in inputs.items()}
    at_init, at_call = split(DotProductAttention, given := placed(options, either_device, torch.float32))
    module = DotProductAttention(2, (8, 16), 1, 0.25, **at_init)
    y = module(*tensors.values(), **at_call)
    weights = explicit.attention(tensors["query"], tensors["key"], tensors["value"].detach(), given)
    assert (y[weights > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    expected = (weights * (y != 0) / 0.75).unflatten(2, (2, 16)).transpose(1, 2) @ tensors["value"].transpose(1, 2)
    expected = expected.transpose(1, 2).flatten(2)
    assert not torch.equal(module(*tensors.values(), **at_call), y)
    torch.testing.assert_close(module.eval()(*tensors.values(), **at_call), weights)
    torch.testing.assert_close(results(y, tensors | given), results(expected, tensors | given))


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty_inputs_give_zeros(queries, keys, batch, either_device):
    inputs = inputs_for({}, batch, queries, keys, 4, 2, (8, 8))
    tensors = {name: moved(x, either_device, torch.float32) for name, x in inputs.items()}
    found = results(DotProductAttention(4, 8, 2, window_size=(1, 0))(*tensors.values()), tensors)
    assert found["output"].shape == (queries, batch, 32)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("options", [{}, mask("no_mask"), mask("causal_bottom_right"), {"window_size": (-1, 0)}])
def test_large_dense_attention_is_left_to_pytorch(options, device, monkeypatch):
    monkeypatch.setattr("ottava._ops.attention._LITTLE_WORK", 0)
    monkeypatch.setattr("ottava._ops.attention._cudnn_shapes", set())
    operators, inputs = [], torch.randn(3, 300, 2, 2, 64, device=device, dtype=torch.bfloat16)
    with WatchOperators(lambda operator, *_: operators.append(operator.__name__)):
        ottava.DotProductAttention(2, 64, **options)(*inputs)
    assert any("scaled_dot_product" in name for name in operators)


@pytest.mark.parametrize("change", [lambda y: y.mT.contiguous().mT, lambda y: y.float()])
def test_keys_and_values_that_a_hook_has_changed(change, device):
    module = ottava.MultiheadAttention(32, 2, attention_dropout=0.0, attention_type="cross", device=device)
    x, memory = torch.randn(2, 5, 3, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        expected = module(x, encoder_output=memory)
        module.key_value.register_forward_hook(lambda _, inputs, y: change(y))
        assert (module(x, encoder_output=memory) - expected).norm() < 0.02 * expected.norm()


def test_dense_attention_under_torch_func():
    module, x = DotProductAttention(2, 8), torch.randn(5, 2, 2, 8, requires_grad=True)
    expected = torch.autograd.grad(module(x, x, x).square().sum(), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: module(x, x, x).square().sum())(x), expected)


SHORT = torch.tensor([0, 3], dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (mask("padding"), ValueError, "needs an attention_mask"),
        (mask("arbitrary"), ValueError, "needs an attention_mask"),
        (mask("padding", RIGHT.float()), TypeError, "attention_mask must be a tensor of torch.bool"),
        (mask("padding", RIGHT[..., 1:]), ValueError, r"attention_mask must be \[2, 1, 1, 7\]"),
        (mask("padding", (RIGHT,)), ValueError, "attention_mask must be one tensor"),
        (mask("padding", RIGHT.to("meta")), RuntimeError, "attention_mask is on meta"),
        (mask("causal", scattered(3, 1, 7, 7)), ValueError, "attention_mask must broadcast"),
        (mask("causal", scattered(4, 7, 7)), ValueError, "A 3-D attention_mask"),
        (mask("padding_causal", (RIGHT, LEFT)), ValueError, "not a pair"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"window_size": 4}, ValueError, "window_size"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"softcap": "1"}, ValueError, "softcap"),
        ({"cu_seqlens_q": SHORT}, ValueError, "cu_seqlens_q must have one entry more"),
        ({"cu_seqlens_q": totals(3, 8)}, ValueError, "cu_seqlens_q gives a sequence more"),
        ({"cu_seqlens_kv": totals(3, -1)}, ValueError, "cu_seqlens_kv must never fall"),
        ({"cu_seqlens_q": totals(3, 3).long()}, TypeError, "cu_seqlens_q must be a tensor of torch.int32"),
        ({"cu_seqlens_q_padded": totals(3, 3)}, ValueError, "cu_seqlens_q_padded is only for"),
        ({"core_attention_bias_type": "bias"}, ValueError, "core_attention_bias_type"),
        ({"core_attention_bias_type": "pre_scale_bias"}, ValueError, "needs a core_attention_bias"),
        ({"core_attention_bias": torch.zeros(7, 7)}, ValueError, "takes no core_attention_bias"),
        (bias("post", 7, 6), ValueError, "core_attention_bias must broadcast"),
        ({"alibi_slopes": torch.ones(4)}, ValueError, "alibi_slopes needs"),
        ({"core_attention_bias_type": "alibi", "alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes must be"),
        ({"qkv_layer": torch.zeros(7, 2, 3, 4, 8)}, ValueError, "qkv_layer alone"),
        ({"inference_params": object()}, TypeError, "must be an InferenceParams"),
        ({"qkv_format": "thd"}, ValueError, "needs a padding mask type"),
        ({"qkv_format": "thd"} | mask("padding"), ValueError, "needs cu_seqlens_q"),
        ({"qkv_format": "thd"} | mask("padding", RIGHT), ValueError, "attention_mask cannot be applied"),
        ({"qkv_format": "thd", "cu_seqlens_q": totals(5, 3)} | mask("padding"), ValueError, "within the tokens"),
        (
            {"qkv_format": "thd", "cu_seqlens_q": SHORT, "cu_seqlens_kv": totals(1, 2)} | mask("padding"),
            ValueError,
            "the same number of sequences",
        ),
        (
            {"qkv_format": "thd", "cu_seqlens_q_padded": totals(4, 3)}
            | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), totals(1, 2))
            | mask("padding"),
            ValueError,
            "must be given together",
        ),
        (
            {"qkv_format": "thd", "cu_seqlens_q": SHORT} | mask("padding") | bias("post", 7, 7),
            NotImplementedError,
            "core_attention_bias in the format 'thd'",
        ),
    ],
)
def test_bad_input_raises(options, error, message):
    inputs = inputs_for(options, 2, 7, 7, 4, 2, (8, 8))
    with pytest.raises(error, match=message):
        DotProductAttention(4, 8, 2)(*inputs.values(), **options)
