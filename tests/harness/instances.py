"""Compile, with no GPU, the kernels that training launches on a chip: `python -m harness.instances 90`.

It prints a line of JSON for each instance. It needs a process of its own, in which Triton is not interpreting.
"""

import json
import re
import struct
import subprocess
import sys
import tempfile

import pytest
import torch
import triton

import ottava
from harness.posing import pose_as
from ottava._core.formats import BLOCK_1D, E4M3, Cast, QuantFormat
from ottava._core.microscaling import MXFP8
from ottava._core.operands import Operand, OutputSpec, SavedPreact
from ottava._core.specs import CrossEntropy, Heads, QKNorm, QKSteps, Rotary, RotaryTables
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import cuda
from ottava._ops.cuda import grouped, optimizer
from ottava._ops.reference.quantize import compress
from ottava._ops.trial import cases
from ottava._runtime import driver, launch, trials
from ottava._runtime.launch import Signature
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8TokenScaling

GPT = {"hidden_dropout": 0.1}
LLAMA = {"num_gqa_groups": 1, "activation": "swiglu", "normalization": "RMSNorm", "bias": False, "hidden_dropout": 0.0}


def train(style, recipe, memory="default", steps=1):
    layer = ottava.TransformerLayer(
        256, 4864, 2, fuse_qkv_params=True, params_dtype=torch.bfloat16, device="cpu", **style
    )
    angles = torch.zeros(128, 1, 1, 128) if style is LLAMA else None
    for _ in range(steps):
        x = torch.zeros(128, 2, 256, dtype=torch.bfloat16, requires_grad=True)
        with ottava.autocast(recipe is not None, recipe=recipe, memory=memory):
            y = layer(x, rotary_pos_emb=angles)
        y.backward(torch.zeros_like(y))
        for module in (layer.self_attention.layernorm_qkv, layer.self_attention.proj, layer.layernorm_mlp):
            for scales in module._scaling.both_scales():
                scales.assume_warm(True)


def other_weights(capability):
    weight = torch.zeros(128, 128, dtype=torch.bfloat16)
    cuda.cast_stacked((weight, weight), weight.dtype, OutputSpec())
    cuda.gemm(Operand(weight[:3]), Operand(weight), weight.dtype, "fast", residual=weight[:3])
    if capability >= 89:
        with ottava.quantized_model_init():
            mlp = ottava.LayerNormMLP(512, 512, activation="swiglu", params_dtype=torch.bfloat16, device="cpu")
        for tokens in (3, 11, 37) if capability < 100 else (37,):
            mlp(torch.zeros(tokens, 512, dtype=torch.bfloat16))
        for tokens, height in ((3, 64), (16, 256)):  # Both kinds of tile that Hopper streams.
            codes = torch.zeros(height, 4096, dtype=torch.float8_e4m3fn)
            operands = (
                Operand(weight.new_zeros(tokens, 4096)),
                Operand(codes, torch.ones(1), QuantFormat(E4M3), is_stored=True),
                weight.dtype,
                "fast",
            )
            cuda.gemm_activate(*operands, weight[:2].flatten(), ACTIVATIONS["swiglu"], OutputSpec(), "plain")
        cuda.widen(mlp.fc2_weight.operand, weight.dtype)
        cuda.transpose(mlp.fc2_weight.operand)


def partial_rotation():
    """Of a number of channels that is no power of two."""
    grads, heads = torch.zeros(3, 2, 2, 16, 80, dtype=torch.bfloat16), Heads(2, 2, 80, True, True)
    cuda.merge_heads(*grads, heads, Rotary(*torch.zeros(2, 16, 40), interleaved=False), OutputSpec())


def converted_models(capability):
    """The kernels that only a converted model launches."""
    heads, packed = Heads(4, 2, 128, False, True), torch.zeros(2, 16, 1024, dtype=torch.bfloat16)
    norm = QKNorm(packed[0, 0, :128], packed[0, 1, :128], 1e-6, False)
    spec = OutputSpec(Cast.to(QuantFormat(E4M3)) if capability >= 89 else None)
    for steps in (QKSteps(norm, RotaryTables(*packed.new_zeros(2, 1, 16, 128))), QKSteps(None, None)):
        cuda.prepare_qk_backward(cuda.prepare_qk(packed, heads, steps), steps.norm and packed, heads, steps, spec)
    for loss in (CrossEntropy(), CrossEntropy(-100, 1.0, 30.0, 0.1, 1e-4)):
        cuda.cross_entropy(packed[0], torch.zeros(16, dtype=torch.long), loss, packed[0], None)
    if capability >= 89:
        codes = torch.zeros(16, 512, dtype=E4M3)
        cuda.join_stored([Operand(codes, torch.ones(1), QuantFormat(E4M3), is_stored=True)] * 2)
        train(LLAMA, Float8TokenScaling())
    if capability == 90:  # An adapter's product goes into the epilogues of an activation.
        x, f = packed.new_zeros(128, 512), ACTIVATIONS["swiglu"]
        a, weight = (cuda.cast(y, x.dtype, spec).rowwise for y in (x, packed.new_zeros(4864, 512)))
        plain, addend = OutputSpec(next_cast=spec.cast), packed.new_zeros(128, 4864)
        cuda.gemm_activate(a, weight, x.dtype, "fast", None, f, plain, "plain", addend)
        cuda.gemm_activate_backward(a, weight, x.dtype, "fast", f, SavedPreact(addend.repeat(1, 2)), plain, addend)


def experts(capability):
    """Hopper gets each kind of GEMM. The others get the kernels in their one tiling, in the narrowest type."""
    names = ["moving rows", "experts in FP8" if capability >= 89 else "experts in BF16"]
    names += ["experts in BF16", "interleaved experts with token scaling"] if capability == 90 else []
    names += ["experts whose tokens are sorted"] if capability == 90 else []
    for name in names:
        cases.of("grouped", capability, capability >= 89)[name](grouped, cases.Inputs(torch.device("cpu")))


def adam(capability):
    found = cases.of("optimizer", capability, capability >= 89)
    for name in list(found)[0 if capability == 90 else -1 :]:
        found[name](optimizer, cases.Inputs(torch.device("cpu")))


def microscaling(capability):
    """Blackwell gets each format in the kernel that casts, and one in a norm's. Hopper gets its GEMM with scales."""
    found, trials.on_trial = cases.of("microscaling", capability, capability >= 89), "microscaling"
    names = ["a GEMM in NVFP4"] + ["a GEMM in MXFP8", "fused casts"] * (capability >= 100)
    for name in names:
        found[name](cuda, cases.Inputs(torch.device("cpu")))
    if capability == 90:
        grads, spec = torch.zeros(3, 2, 2, 128, 128, dtype=torch.bfloat16), OutputSpec(Cast.to(MXFP8), columnwise=True)
        cuda.merge_heads(*grads, Heads(2, 2, 128, True, True), None, spec)
    trials.on_trial = None


def workload(capability):
    """Other chips take paths that sm_89 takes too, so they get each kernel but fewer of its variants."""
    thorough = capability in (89, 90)
    train(GPT, None, "default" if thorough else "lean")
    if thorough:
        train(LLAMA, None, "lean")
    for width, dtype in ((8192, torch.bfloat16), (4096, torch.float32)):  # The most shared memory that a norm takes.
        layer = ottava.LayerNormLinear(width, 16, params_dtype=dtype, device="cpu")
        layer(torch.zeros(4, width, dtype=dtype)).sum().backward()
    other_weights(capability)
    partial_rotation()
    converted_models(capability)
    experts(capability)
    adam(capability)
    microscaling(capability)
    if capability >= 89:
        train(GPT, DelayedScaling(), steps=2)
    if thorough:
        train(LLAMA, Float8CurrentScaling(), "lean")
    if capability == 90:
        train(LLAMA, DelayedScaling(), "lean", steps=2)
        train(GPT, Float8BlockScaling(), "lean")
        weight = torch.zeros(128, 256, dtype=torch.bfloat16)
        want = OutputSpec(Cast.to(QuantFormat(torch.float8_e4m3fn, BLOCK_1D)), columnwise=True)
        rows = cuda.cast(weight, weight.dtype, want).rowwise
        for preact in (SavedPreact(weight), compress(weight.float(), 2)):
            cuda.gemm_activate_backward(rows, rows, weight.dtype, "promoted", ACTIVATIONS["swiglu"], preact, want)
    if thorough:
        launch.GLUON = False  # As when the Gluon kernels have failed their trial.
        train(GPT, DelayedScaling())
        train(GPT, Float8TokenScaling())


def record(capability, run, num_sms=1):
    """The distinct launches of `run()`. No kernel is executed."""
    instances = []

    def load(*instance):
        instances.append(instance)
        return lambda programs, values: None

    with pytest.MonkeyPatch.context() as monkeypatch:
        pose_as(monkeypatch, capability, num_sms, load)
        run()
    return instances


def describe(compiled, arguments):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    early = dict(zip(compiled.src.fn.arg_names, arguments, strict=True)).get("PDL") is not None
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red|cp)\.(?!\S*prefetch)\S*global|\bbra\b", ptx)[0]
    return {
        "early": early,
        "waits first": first == "griddepcontrol.wait",
        "passed": [struct.calcsize(code) for code in (*Signature(arguments).formats, driver.POINTER, driver.POINTER)],
        "name": compiled.metadata.name,
        "threads": int(re.search(r"\.reqntid (\d+)", ptx)[1]),
        "launched": 32 * compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "scratch": compiled.metadata.global_scratch_size,
        "registers": registers,
        "spilled": stack,
        "wgmma": "wgmma.mma_async" in ptx,
        "packs integers": bool(re.search(r"\.[su]16x2\b", ptx)),
        "parameters": parameter_bytes(ptx),
    }


def parameter_bytes(ptx):
    declarations = ptx.split(".entry")[1].split(")")[0].split(".param ")[1:]
    sizes = (re.search(r"\.[usfb](\d+) [^\[,]*(?:\[(\d+)\])?", text).groups() for text in declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in sizes]


if __name__ == "__main__":
    chip = int(sys.argv[1])
    for kernel, options, arguments in record(chip, lambda: workload(chip)):
        print(json.dumps(describe(kernel.compile(chip, options, arguments), arguments)), flush=True)
