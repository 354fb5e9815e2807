"""The GEMMs and their epilogues against their references, fused on Hopper and as a second pass elsewhere."""

import pytest
import torch

from harness.compare import E4M3, E5M2, assert_as_accurate, distance, make_cast
from ottava._core.formats import BLOCK_2D, Cast, QuantFormat
from ottava._core.operands import Operand, OutputSpec, SavedPreact
from ottava._core.specs import Dropout
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import reference
from ottava._ops.reference.quantize import compress, dequantize, expand
from ottava._scaling.plan import Accumulation

cuda = pytest.importorskip("ottava._ops.cuda")
gemm_sm90 = pytest.importorskip("ottava._ops.cuda.gemm_sm90")
launch = pytest.importorskip("ottava._runtime.launch")
BF16 = torch.bfloat16


@pytest.fixture
def route(request, kernel_device, monkeypatch):
    language, tiling = request.param.split()
    if language == "gluon" and not launch.GLUON:
        pytest.skip("this Triton release does not take the Gluon kernels")
    monkeypatch.setattr(launch, "GLUON", language == "gluon")
    if tiling == "cuBLAS":
        monkeypatch.setattr(gemm_sm90, "serves", lambda *arguments: False)
    else:
        monkeypatch.setattr(gemm_sm90, "choose_tiling", lambda *arguments: getattr(gemm_sm90, tiling))
        monkeypatch.setattr(gemm_sm90, "fills_the_chip", lambda *arguments: True)


ACTIVATION_ROUTES = ["gluon WIDE", "gluon NARROW", "gluon cuBLAS", "triton cuBLAS"]
every_activation_route = pytest.mark.parametrize("route", ACTIVATION_ROUTES, indirect=True)
every_route = pytest.mark.parametrize("route", [*ACTIVATION_ROUTES, "triton WIDE", "triton NARROW"], indirect=True)


def operands(device, kind, tokens, width, depth, dtype=E4M3):
    """Operands of small integers over 8, whose products sum exactly even on FP8 tensor cores."""
    a, b = (torch.randint(-2, 3, (rows, depth), device=device).to(BF16) / 8 for rows in (tokens, width))
    if kind == "plain":
        return Operand(a), Operand(b)
    if kind == "1x128":
        casts = make_cast("1x128", device, dtype), Cast.to(QuantFormat(E4M3, BLOCK_2D, power_of_two=True))
    else:
        casts = make_cast("given", device, dtype, scale=4.0), make_cast("given", device, scale=8.0)
    return tuple(cuda.cast(x, BF16, OutputSpec(cast)).rowwise for x, cast in zip((a, b), casts, strict=True))


def in_float32(matrix):
    return Operand(dequantize(matrix))


@pytest.mark.parametrize("kind", ["plain", "given", "1x128"])
@pytest.mark.parametrize(("tokens", "width", "depth"), [(1, 16, 16), (270, 336, 272)])
@every_route
def test_bias_dropout_and_residual(kernel_device, route, kind, tokens, width, depth):
    a, b = operands(kernel_device, kind, tokens, width, depth)
    bias, residual = (torch.randn(shape, device=kernel_device).to(BF16) for shape in (width, (tokens, width)))
    steps = bias, Dropout(torch.tensor(12345, device=kernel_device), 0.25), residual
    exact = reference.gemm(in_float32(a), in_float32(b), torch.float32, "promoted", *steps)
    assert distance(cuda.gemm(a, b, BF16, "fast", *steps), exact) <= 1.1 * distance(exact.to(BF16), exact)


@pytest.mark.parametrize("kind", ["plain", "given", "1x128"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("accumulate", ["fast", "promoted"])
@pytest.mark.parametrize("depth", [144, 512])
def test_product(kernel_device, kind, dtype, accumulate, depth):
    promote = accumulate == "promoted"
    a, b = operands(kernel_device, kind, 131, 144, depth, E5M2 if promote else E4M3)
    bias = None if promote or kind == "plain" else torch.randint(-8, 8, (144,), device=kernel_device) / 8
    assert torch.equal(cuda.gemm(a, b, dtype, accumulate, bias), reference.gemm(a, b, dtype, accumulate, bias))


def check_forward(device, name, kind, keep, width=192, dtype=BF16):
    f = ACTIVATIONS[name]._replace(limit=0.5) if name == "clamped_swiglu" else ACTIVATIONS[name]
    a, b = operands(device, kind, 150, width * (1 + f.gated), 144)
    if dtype != BF16:
        a, b = in_float32(a), in_float32(b)
    bias = torch.randint(-8, 8, (len(b.data),), device=device).to(dtype) / 8
    wants = [OutputSpec(make_cast(kind, device), columnwise=True) for _ in range(2)]
    ours, preact = cuda.gemm_activate(a, b, dtype, "fast", bias, f, wants[0], keep)
    twin, twin_stash = reference.gemm_activate(a, b, dtype, "fast", bias, f, wants[1], keep)
    plain = SavedPreact(reference.gemm(a, b, dtype, "fast", bias))
    assert_as_accurate(ours, twin, reference.activate(plain, torch.float32, f, OutputSpec()).rowwise.data)
    if kind in ("given", "current"):
        assert distance(wants[0].cast.amax, wants[1].cast.amax) < 1e-3
    if keep == "nothing":
        assert preact is None
        return
    assert torch.equal(expand(preact, 1 + f.gated), expand(twin_stash, 1 + f.gated))
    exact = reference.activate(preact, torch.float32, f, OutputSpec()).rowwise.data
    assert_as_accurate(cuda.activate(preact, dtype, f, wants[0]), reference.activate(preact, dtype, f, wants[1]), exact)


def check_backward(device, name, kind, keep, width=192, dtype=BF16):
    f = ACTIVATIONS[name]._replace(limit=0.5) if name == "clamped_swiglu" else ACTIVATIONS[name]
    a, b = operands(device, kind, 150, width, 144, E5M2)
    if kind == "plain":
        b = Operand(b.data.t().contiguous().t())  # As a weight is in backward.
    x = torch.randn(150, width * (1 + f.gated), device=device).to(dtype)
    preact = compress(x.float(), 1 + f.gated) if keep == "compressed" else SavedPreact(x)
    ours, twin = (
        ops.gemm_activate_backward(
            a, b, dtype, "fast", f, preact, OutputSpec(make_cast(kind, device, E5M2), True, True, True)
        )
        for ops in (cuda, reference)
    )
    exact = reference.gemm_activate_backward(
        in_float32(a), in_float32(b), torch.float32, "promoted", f, preact, OutputSpec()
    )
    assert_as_accurate(ours, twin, exact.rowwise.data)


CASES = [("plain", "plain"), ("given", "plain"), ("given", "compressed"), ("current", "compressed")]


@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.parametrize(("kind", "keep"), CASES)
@every_activation_route
def test_activation_epilogues(kernel_device, route, check, name, kind, keep):
    check(kernel_device, name, kind, keep)


@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_in_float32(kernel_device, check, name):
    check(kernel_device, name, "plain", "plain", width=48, dtype=torch.float32)


@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize(("kind", "width"), [("given", 80), ("1x128", 80), ("1x128", 256)])
def test_halves_that_split_a_tile_and_block_scaling(kernel_device, check, kind, width):
    check(kernel_device, "geglu", kind, "compressed", width)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 400, 4096])
@every_route
def test_many_tiles_for_each_program(kernel_device, route, depth):
    a, b = operands(kernel_device, "given", 4100, 2576, depth, E5M2)
    assert torch.equal(cuda.gemm(a, b, BF16, "fast"), reference.gemm(a, b, BF16, "promoted"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gemm", "depth", "mean"),
    [("wgrad", 4096, 3.0), ("wgrad", 65536, 3.0), ("dgrad", 16384, 3.0), ("dgrad", gemm_sm90.FAST_DEPTH, 0.25)],
)
def test_backward_sums_err_by_under_four_thousandths(kernel_device, gemm, depth, mean):
    """A short input gradient is summed fast. That holds the bound while a weight's mean is small, as here."""
    a, b = (
        cuda.cast(torch.randn(2048, depth, device=kernel_device) + mean, BF16, OutputSpec(cast)).rowwise
        for cast in (make_cast("current", kernel_device, E5M2), make_cast("current", kernel_device))
    )
    ours = cuda.gemm(a, b, BF16, getattr(Accumulation(), gemm))
    error = distance(ours, reference.gemm(a, b, torch.float32, "promoted"))
    print(f"{gemm}, depth {depth}, mean {mean}: {error:.5f}")
    assert error < 0.004


def test_inference_keeps_nothing(kernel_device):
    check_forward(kernel_device, "gelu", "given", "nothing")
