"""Hopper's GEMM for a few rows and a stored weight, which it reads before the kernel before it has ended."""

import itertools

import pytest
import torch

import ottava
from harness.compare import distance, make_cast
from harness.graphs import graph_of
from ottava._core import torch_internals
from ottava._core.operands import Operand, OutputSpec
from ottava._core.sizes import ceil_div
from ottava._core.specs import Dropout
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import reference
from ottava._runtime import hardware
from ottava._weights.fp8_weight import Fp8Weight

cuda = pytest.importorskip("ottava._ops.cuda")
streamed = pytest.importorskip("ottava._ops.cuda.gemm_streamed")
ragged = pytest.importorskip("harness.ragged")
BF16, STREAMED = torch.bfloat16, "gemm_streamed_kernel"
pytestmark = pytest.mark.skipif(not ragged.launch.GLUON, reason="this Triton release does not take the Gluon kernels")


@pytest.fixture
def launched(two_sms, monkeypatch):
    """The kernels that run, on two SMs. A small weight is streamed too, and a few columns make a wide tile."""
    if hardware.chip(0).capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(streamed, "_gains", lambda *_: True)
    return ragged.note_launches(monkeypatch)


def operands(tokens, height, depth, device, dtype=BF16):
    weight = torch.randn(height, depth, device=device) * depth**-0.5
    codes, scales, format, *_ = reference.cast(weight, BF16, OutputSpec(make_cast("current", device))).rowwise
    return Operand(torch.randn(tokens, depth, device=device).to(dtype)), Operand(
        codes, scales[:1], format, is_stored=True
    )


# The long sums go round both rings. The short ones end inside a step.
@pytest.mark.parametrize(
    ("tokens", "width", "depth", "dtype"),
    [
        (1, 16, 128, BF16),
        (16, 56, 7296, BF16),
        (9, 64, 1152, torch.float16),
        (8, 176, 2688, BF16),
        (11, 304, 640, torch.float16),
        (3, 499, 256, BF16),
    ],
)
def test_the_product_and_its_epilogue(kernel_device, launched, tokens, width, depth, dtype):
    a, b = operands(tokens, width, depth, kernel_device, dtype)
    bias, residual = (torch.randn(shape, device=kernel_device).to(dtype) for shape in ((width,), (tokens, width)))
    for given in ((), (bias, Dropout(torch.tensor(7, device=kernel_device), 0.25), residual)):
        exact = reference.gemm(
            Operand(a.data.float()), Operand(reference.widen(b, torch.float32)), torch.float32, "fast", *given
        )
        assert distance(cuda.gemm(a, b, dtype, "fast", *given), exact) < torch.finfo(dtype).eps
    assert launched == [STREAMED] * 2


@pytest.mark.parametrize(("tokens", "height"), [(3, 48), (11, 336), (16, 496)])
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_an_activation(kernel_device, launched, name, tokens, height):
    a, b = operands(tokens, height, 1152, kernel_device)
    bias = torch.randn(height, device=kernel_device).to(BF16)
    (ours, preact), (twin, expected) = (
        ops.gemm_activate(a, b, BF16, "fast", bias, ACTIVATIONS[name], OutputSpec(), "plain")
        for ops in (cuda, reference)
    )
    assert launched == [STREAMED]
    assert distance(preact.data, expected.data) < 2**-8
    assert distance(ours.rowwise.data, twin.rowwise.data) < 2**-7


@pytest.mark.parametrize("num_sms", [78, 114, 132])
def test_every_tile_fits_its_sm_in_one_wave(num_sms):
    sizes = itertools.product((1, 16), range(16, 40000, 208), (1, 2))
    served = [size for size in sizes if streamed._gains(size[1] * size[2], 16384, True, num_sms)]
    assert len(served) > 200
    for tokens, width, halves in served:
        tile = streamed._tile(tokens, width, 16384, halves, num_sms)
        programs_per_sm = ceil_div(ceil_div(width, 16 * tile.strips), num_sms)
        rings = tile.options.num_warps * 128 * (16 * tile.weight_slots + 2 * tile.rows * tile.input_slots)
        assert programs_per_sm * (rings + 1536) + 1536 <= 228 * 1024  # With the barriers, what is reserved, and a norm
        assert programs_per_sm * tile.options.registers * 32 * (tile.options.num_warps + 4) <= 2**16
        assert halves * tile.strips <= 8
        assert 2 <= tile.in_flight <= tile.weight_slots  # With more, it would wait for a phase that is long over.


def test_nan_stays_in_its_row_or_column(kernel_device, launched):
    a, b = operands(3, 176, 256, kernel_device)
    a.data[1, 200], b.data.view(torch.uint8)[48, 9] = torch.nan, 0x7F
    expected = torch.zeros(3, 176, dtype=torch.bool)
    expected[1], expected[:, 48] = True, True
    assert torch.equal(cuda.gemm(a, b, BF16, "fast").isnan().cpu(), expected)
    assert launched == [STREAMED]


def test_an_input_that_tma_cannot_read_takes_the_other_kernel(kernel_device, launched):
    a, b = operands(3, 32, 256, kernel_device)
    shifted = torch.cat((a.data[0, :1], a.data.flatten()))[1:].view(3, 256)
    assert distance(cuda.gemm(Operand(shifted), b, BF16, "fast"), cuda.gemm(a, b, BF16, "fast")) < 2**-8
    assert launched == ["gemm_small_m_kernel", STREAMED]


def test_a_weight_that_the_last_kernel_may_have_written_is_not_read_early(kernel_device, launched):
    a, b = operands(3, 256, 256, kernel_device)
    wide = reference.widen(b, BF16)
    for weight in (Operand(wide), reference.cast(wide, BF16, OutputSpec(make_cast("current", kernel_device))).rowwise):
        cuda.gemm(a, weight, BF16, "fast")
    assert launched == ["gemm_small_m_kernel"] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter shows when memory is read")
def test_nothing_but_the_weight_is_read_before_the_wait(kernel_device, launched, monkeypatch):
    """Each group of warps waits for itself, and each is a thread here."""
    from harness.interpreter import reads_before_waiting

    a, b = operands(3, 32, 256, kernel_device)
    bias, residual = torch.ones(32, dtype=BF16), torch.ones(3, 32, dtype=BF16)
    early = reads_before_waiting(monkeypatch)
    cuda.gemm(a, b, BF16, "fast", bias, None, residual)
    assert launched == [STREAMED]
    assert early and all(0 <= address - b.data.data_ptr() < b.data.nbytes for address in early)


@pytest.mark.parametrize("source", ["stored", "plain", "fill"])
def test_a_stored_weight_writes_its_scales_after_its_bytes(source):
    with ottava.quantized_model_init():
        weight, other = (ottava.Linear(32, 32, device="cpu").weight.detach() for _ in range(2))
    written = []

    def note(operator, args, kwargs, *_):
        written.extend(x.data_ptr() for x in torch_internals.written_by(operator, args, kwargs))

    with torch_internals.WatchOperators(note):
        weight._write({"stored": other, "plain": torch.randn(32, 32), "fill": torch.ones(())}[source])
    assert written[-2:] == [weight.codes.data_ptr(), weight.inverse_scales.data_ptr()]


@pytest.mark.gpu
@torch.no_grad()
def test_a_weight_that_was_just_written_is_read_whole(device, monkeypatch):
    if hardware.chip(0).capability != 90:
        pytest.skip("needs Hopper")
    launched = ragged.note_launches(monkeypatch)
    with ottava.quantized_model_init():
        module, *sources = (ottava.LayerNormLinear(4096, 8192, params_dtype=BF16) for _ in range(3))
    x = torch.randn(16, 4096, device=device, dtype=BF16)
    expected = [source(x) for source in sources] * 4

    # The bytes of these lie by columns, so that a kernel copies them. Nothing starts early after a plain copy.
    weights = [
        Fp8Weight(w.codes.t().contiguous().t(), w.inverse_scales, w.cast, BF16) for w in (s.weight for s in sources)
    ]

    def steps():
        return [(module.weight.copy_(weight), module(x))[1] for weight in weights * 4]

    graph, results = graph_of(steps)
    assert STREAMED in launched
    for _ in range(50):
        graph.replay()
        assert all(map(torch.equal, results, expected))
