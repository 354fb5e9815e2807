"""Each kernel on more than 2^31 elements.

A case runs on a few rows, and again with so many rows of zeros ahead of them that they lie past that offset. The zeros
change no amax and no sum, so the last rows must give the same results.
"""

from types import SimpleNamespace

import pytest
import torch

import ottava
from harness.compare import distance, make_cast
from harness.compiling import GLUON_ONLY
from harness.modules import BF16
from ottava import _ops
from ottava._core.operands import Operand, OutputSpec, SavedPreact
from ottava._core.specs import Heads, Norm, Rotary
from ottava._nn.inference import InferenceParams
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops.pattern import Side
from ottava._ops.reference.quantize import dequantize

LIMIT, ROWS, WIDTH = 2**31, 256, 4096
SWIGLU = ACTIVATIONS["swiglu"]


class Inputs:
    """The same random tensors for a small run and a large one."""

    def __init__(self, device, large):
        self.device, self.large = device, large
        self.ops = _ops.select(torch.ones(1, device=device))
        torch.manual_seed(0)

    def small(self, *shape, dtype=BF16):
        return torch.randn(shape, device=self.device).to(dtype)

    def tall(self, *shape, dtype=BF16):
        return self.behind_zeros(self.small(*shape or (ROWS, WIDTH), dtype=dtype))

    def behind_zeros(self, x, row=None):
        """As many zeros as fill the limit with rows of this size, which by default is that of `x`'s."""
        ahead = LIMIT // (row or x[0].numel()) if self.large else 0
        result = x.new_zeros(ahead + len(x), *x.shape[1:])
        result[ahead:] = x
        return result

    def fp8(self, x):
        return Operand(x.to(torch.float8_e4m3fn), torch.tensor([0.25, 4.0], device=self.device))

    def want(self, kind):
        return OutputSpec(make_cast(kind, self.device), columnwise=True, sums=True)


def last_rows(forms):
    """Both forms of a result, in FP32 and by rows."""
    rows, columns, _ = forms
    if rows.block:
        rows = Operand(rows.data[-ROWS:], rows.scales[:, -ROWS:], rows.format)
        columns = Operand(columns.data[:, -ROWS:], columns.scales[-ROWS // 128 :], columns.format)
        return [dequantize(rows), dequantize(columns).t()]
    parts = rows._replace(data=rows.data[-ROWS:]), columns._replace(data=columns.data[:, -ROWS:].t())
    return list(map(dequantize, parts))


def casts(make):
    x, results = make.tall(), []
    for kind in ("current", "1x128"):
        forms = make.ops.cast(x, BF16, make.want(kind))
        results += [*last_rows(forms), forms.sums.sum(0)]
    return results


def sums(make):
    return make.ops.sum_partials([(make.tall(dtype=torch.float32), torch.float32)])


def norms(make):
    x, norm = make.tall(), Norm(make.small(WIDTH), torch.zeros_like(make.small(WIDTH)), 1e-5, True, False)
    forms, stats = make.ops.normalize(x, norm, OutputSpec(make_cast("given", make.device)))
    again = make.ops.renormalize(
        x, norm, stats, OutputSpec(make_cast("given", make.device), rowwise=False, columnwise=True)
    )
    dx, *partials = make.ops.normalize_backward(make.tall(), x, norm, stats, make.tall())
    return [*last_rows(forms._replace(columnwise=again.columnwise)), dx[-ROWS:], *(part.sum(0) for part in partials)]


def many_tokens(make):
    a, b = make.fp8(make.tall()), make.fp8(make.small(WIDTH, WIDTH) / 16)
    return [make.ops.gemm(a, b, BF16, "fast", make.small(WIDTH), None, make.tall())[-ROWS:]]


def many_features(make):
    a, b = make.fp8(make.small(ROWS, WIDTH)), make.fp8(make.tall())
    residual = a.data.new_zeros((ROWS, len(b.data)), dtype=BF16)
    return [make.ops.gemm(a, b, BF16, "fast", None, None, residual)[:, -ROWS:]]


def activations(make):
    a, grad = (make.fp8(make.behind_zeros(make.small(ROWS, 128), WIDTH)) for _ in range(2))
    fc1, fc2 = (make.fp8(make.small(rows, 128)) for rows in (2 * WIDTH, WIDTH))
    forms, preact = make.ops.gemm_activate(a, fc1, BF16, "fast", None, SWIGLU, make.want("given"), "compressed")
    results = last_rows(forms) + last_rows(make.ops.activate(preact, BF16, SWIGLU, make.want("given")))
    del forms
    return results + last_rows(
        make.ops.gemm_activate_backward(grad, fc2, BF16, "fast", SWIGLU, preact, make.want("given"))
    )


def separate_activation(make):
    return last_rows(make.ops.activate(SavedPreact(make.tall()), BF16, SWIGLU, make.want("1x128")))


def gate_in_halves(make):
    grad, fc2 = Operand(make.behind_zeros(make.small(ROWS, 128), WIDTH)), Operand(make.small(WIDTH // 2, 128))
    operands = (make.ops.cast(x.data, BF16, OutputSpec(make_cast("1x128", make.device))).rowwise for x in (grad, fc2))
    preact = SavedPreact(make.tall())
    return last_rows(make.ops.gemm_activate_backward(*operands, BF16, "promoted", SWIGLU, preact, make.want("1x128")))


def heads(make):
    layout, table = Heads(WIDTH // 128, WIDTH // 256, 64, True, True), make.small(8, 64, dtype=torch.float32)
    rotary = Rotary(table, table, False)
    parts = make.ops.split_heads(make.tall(ROWS // 8, 8, WIDTH), layout, rotary)
    merged = make.ops.merge_heads(*parts, layout, rotary, make.want("given"))
    return [*(part[-ROWS // 8 :] for part in parts), *last_rows(merged)]


def stored_weights(make):
    weight = make.fp8(make.tall())
    weight = weight._replace(scales=weight.scales[:1])
    product = make.ops.gemm(Operand(make.small(3, WIDTH)), weight, BF16, "fast")
    return [make.ops.widen(weight, BF16)[-ROWS:], make.ops.transpose(weight).data[:, -ROWS:], product[:, -ROWS:]]


def streamed_weight(make):
    codes, scales, format, *_ = make.fp8(make.tall(ROWS, 32 * WIDTH))
    weight = Operand(codes, scales[:1], format, is_stored=True)
    return [make.ops.gemm(Operand(make.small(3, 32 * WIDTH)), weight, BF16, "fast")[:, -ROWS:]]


def stacked_weights(make):
    forms = make.ops.cast_stacked(
        [make.tall(), make.tall()], BF16, OutputSpec(make_cast("given", make.device), columnwise=True)
    )
    return [*last_rows(forms), forms.rowwise.data.chunk(2)[0][-ROWS:]]


def attended(make, inputs, rows, groups=2, bias=(), **options):
    inputs = [x.requires_grad_() for x in inputs]
    y = ottava.DotProductAttention(2, inputs[0].shape[-1], groups)(*inputs, **options)
    grad = torch.zeros_like(y)
    grad[-rows:] = make.small(*grad[-rows:].shape)
    return [x[-rows:] for x in (y.detach(), *torch.autograd.grad(y, [*inputs, *bias], grad))]


def many_sequences(make):
    inputs = [make.tall(2, 128, 2, 128) for _ in range(3)]
    return attended(make, inputs, 2, qkv_format="bshd", window_size=(40, 0))


def one_packed_row(make):
    inputs = [make.tall(ROWS, 2, 128) for _ in range(3)]
    totals = torch.arange(0, len(inputs[0]) + 1, ROWS, dtype=torch.int32, device=make.device)
    return attended(make, inputs, ROWS, qkv_format="thd", attn_mask_type="padding_causal", cu_seqlens_q=totals)


def attention_bias(make):
    bias = make.tall(2, 2, 128, 128).requires_grad_()
    inputs = [make.behind_zeros(make.small(2, 128, 2, 16), bias[0].numel()) for _ in range(3)]
    options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    return attended(make, inputs, 2, bias=[bias], qkv_format="bshd", **options)


def padding_masks(make):
    from ottava._ops.cuda import attention

    columns, rows = torch.arange(WIDTH, device=make.device), torch.arange(ROWS, device=make.device)[:, None]
    padding = make.behind_zeros((columns < rows % 50) | (columns > 100 + rows))
    return [attention._layout(Side(padding=padding), WIDTH).extents[-ROWS:]]


def rotation(make):
    x, angles = make.tall(2, 128, 2, 128), make.small(128, 1, 1, 128, dtype=torch.float32)
    return [ottava._nn.rotary.apply_rotary_pos_emb(x, angles, tensor_format="bshd")[-2:]]


def decoding(make):
    """The last of nine sequences starts at the limit, in the cache of keys and in that of values."""
    sequences, results = 9, []
    cache = InferenceParams(sequences, LIMIT // (8 * 2 * 128) if make.large else 8192, 2, 128, BF16)
    module = ottava.DotProductAttention(2, 128, qkv_format="bshd", attn_mask_type="padding_causal")
    for tokens in (300, 1):
        cache.pre_step(dict.fromkeys(range(sequences), tokens))
        inputs = [make.small(sequences, tokens, 2, 128) for _ in range(3)]
        results.append(module(*inputs, inference_params=cache)[-1])
    return results


def experts(make):
    """The rows of zeros choose the first expert, and the others the second."""
    module = ottava.Experts(2, WIDTH, 128, params_dtype=BF16, device=make.device)
    chosen, weights = (
        make.behind_zeros(x, WIDTH)
        for x in (torch.ones(ROWS, 1, dtype=torch.int64, device=make.device), make.small(ROWS, 1))
    )
    inputs, grad = (make.tall().requires_grad_(), chosen, weights.requires_grad_()), make.tall()
    with ottava.autocast(recipe=ottava.recipe.Float8TokenScaling()):
        y = module(*inputs)
    by_token = y.detach(), *torch.autograd.grad(y, inputs[::2], grad, retain_graph=True)
    return [x[-ROWS:] for x in by_token] + [x[1] for x in torch.autograd.grad(y, list(module.parameters()), grad)]


def sorted_tokens(make):
    """The rows of zeros are the first group. The last ends within a tile, and its rows then move to the front."""
    module = ottava.GroupedLinear(2, WIDTH, WIDTH, bias=False, params_dtype=BF16, device=make.device)
    x = make.tall(ROWS - 3, WIDTH)
    splits = [len(x) - (ROWS - 3), ROWS - 3]
    with torch.no_grad(), ottava.autocast(recipe=ottava.recipe.Float8BlockScaling()):
        return [
            ottava.moe_sort_chunks_by_index(module(x, splits), torch.tensor(splits), torch.tensor([1, 0]))[: ROWS - 3]
        ]


def case(function, *kernels, gluon=True):
    return SimpleNamespace(run=function, kernels={f"{name}_kernel" for name in kernels}, gluon=gluon)


GRADIENTS = "attention", "query_gradient", "key_gradient"
CASES = {
    "casts": case(casts, "epilogue"),
    "casts in Triton": case(casts, "epilogue", gluon=False),
    "sums": case(sums, "sum_partials"),
    "norms": case(norms, "normalize", "renormalize", "normalize_backward"),
    "many tokens": case(many_tokens, "gemm_sm90"),
    "many tokens in Triton": case(many_tokens, "gemm_persistent", gluon=False),
    "many features": case(many_features, "gemm_sm90"),
    "activations": case(activations, "gemm_sm90", "epilogue"),
    "separate activation": case(separate_activation, "epilogue"),
    "gate in halves": case(gate_in_halves, "gate_backward"),
    "heads": case(heads, "pack_heads"),
    "stored weights": case(stored_weights, "widen", "gemm_small_m", "epilogue"),
    "streamed weight": case(streamed_weight, "gemm_streamed"),
    "stacked weights": case(stacked_weights, "stack"),
    "experts": case(experts, "lay_out", "gather", "grouped_sm90", "sum_rows"),
    "experts in Triton": case(experts, "grouped_gemm", "grouped_wgrad", gluon=False),
    "sorted tokens": case(sorted_tokens, "grouped_sm90", "reorder", "invert", "take_rows"),
    "many sequences": case(many_sequences, *GRADIENTS),
    "one packed row": case(one_packed_row, *GRADIENTS),
    "attention bias": case(attention_bias, *GRADIENTS, "bias_gradient"),
    "padding masks": case(padding_masks, "measure"),
    "rotation": case(rotation, "rotate"),
    "decoding": case(decoding, "append", "attention", "decode", "combine"),
}


@pytest.fixture
def room():
    torch.cuda.empty_cache()
    if torch.cuda.get_device_capability() != (9, 0) or torch.cuda.mem_get_info()[0] < 44 * 2**30:
        pytest.skip("needs a Hopper GPU with 44 GiB free")
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("name", CASES)
def test_the_rows_past_two_to_the_31_are_right(name, device, ragged, monkeypatch):
    case, launch = CASES[name], ragged.launch
    if case.kernels & GLUON_ONLY and not launch.GLUON:
        pytest.skip("this Triton release does not take the Gluon kernels")
    monkeypatch.setattr(launch, "GLUON", launch.GLUON and case.gluon)
    expected = [x.float() for x in case.run(Inputs(device, large=False))]
    launched = ragged.note_launches(monkeypatch)
    actual = [x.float() for x in case.run(Inputs(device, large=True))]
    assert case.kernels <= set(launched)
    assert all(x.any() for x in expected)
    errors = [distance(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) <= 2**-8, errors  # One rounding to BF16, because a sum may be split in another way.
