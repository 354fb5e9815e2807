"""Launch every kernel, in its main variants, at small ragged sizes. This is the workload for `compute-sanitizer`.

    python -m harness.ragged                           every case; fails if some kernel was not launched
    python -m harness.ragged --shard 3/8 --log FOLDER  every eighth case; notes in FOLDER what it launched
    python -m harness.ragged --check FOLDER            fails if some kernel is in none of those notes

Set PYTORCH_NO_CUDA_MEMORY_CACHING=1, or the sanitizer cannot tell where a tensor ends. With no GPU, the CPU poses as
one whose launches do nothing.
"""

import argparse
import importlib
import pkgutil
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import harness.experts
import ottava
from harness.compiling import GLUON_ONLY
from harness.modules import never_replay
from harness.posing import pose_as
from ottava import _kernels
from ottava._core.formats import BLOCK_2D, Cast, QuantFormat
from ottava._core.operands import OutputSpec
from ottava._nn.inference import InferenceParams
from ottava._nn.rotary import apply_rotary_pos_emb
from ottava._ops import cuda, reference
from ottava._ops.cuda import cublas, grouped, optimizer
from ottava._ops.trial import cases
from ottava._runtime import hardware, launch
from ottava._runtime.replay import recording
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DELAYED, CURRENT, BLOCK = DelayedScaling(amax_history_len=1030), Float8CurrentScaling(), Float8BlockScaling()
# On two SMs each program of a GEMM takes several tiles: narrow ones for one width, and wide ones for the other.
NUM_SMS, TOKENS, WIDTH, INNER = 2, 131, 272, 464
GPT = {"hidden_dropout": 0.1, "kv_channels": 48}
LLAMA = {"num_gqa_groups": 1, "activation": "swiglu", "normalization": "RMSNorm", "bias": False, "hidden_dropout": 0.0}


def all_kernels():
    for module in pkgutil.walk_packages(_kernels.__path__, "ottava._kernels."):
        importlib.import_module(module.name)
    return {name: kernel for name, kernel in launch.KERNELS.items() if kernel.jit.fn.__module__.startswith("ottava.")}


def note_launches(monkeypatch):
    """A list that gets the name of each kernel that is launched from now on, other than from a recording."""
    names, call = [], launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda self, *rest: names.append(self.name) or call(self, *rest))
    return names


def pose_idly(monkeypatch, num_sms=NUM_SMS):
    """The CPU takes Hopper's path from a fresh start, and launches do nothing. The list gets each new instance."""
    loaded = []
    pose_as(monkeypatch, 90, num_sms, lambda kernel, *_: loaded.append(kernel.name) or (lambda *_: None))
    monkeypatch.setattr(recording, "_recordings", {})
    for kernel in all_kernels().values():
        monkeypatch.setattr(kernel, "_instances", {})
    return loaded


def noise(device, *shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def train(module, x, recipe, memory="default", **call):
    for _ in range(2 if recipe is DELAYED else 1):
        with ottava.autocast(recipe is not None, recipe=recipe, memory=memory):
            y = module(x, **call)
        y.backward(torch.randn_like(y))


def layer(recipe, options, device, memory="default", dim=None):
    """With `dim`, heads have that many channels, of which all but 8 rotate."""
    options = options | {"attention_dropout": 0.0, "fuse_qkv_params": True} | ({"kv_channels": dim} if dim else {})
    module = ottava.TransformerLayer(WIDTH, INNER, 2, params_dtype=BF16, device=device, **options)
    angles = torch.randn(45, 1, 1, dim - 8, device=device) if dim else None
    train(module, noise(device, 45, 3, WIDTH), recipe, memory, rotary_pos_emb=angles)


def mlp(recipe, activation, device, memory="default", dtype=BF16, sizes=(TOKENS, WIDTH, INNER)):
    module = ottava.LayerNormMLP(*sizes[1:], activation=activation, params_dtype=dtype, device=device)
    train(module, noise(device, *sizes[:2], dtype=dtype), recipe, memory)


def norms(device):
    for kind, tokens, width in ((ottava.LayerNorm, 1, 1), (ottava.RMSNorm, 67, 33), (ottava.LayerNorm, 11, 8209)):
        train(kind(width, dtype=BF16, device=device), noise(device, tokens, width), None)


def stored_weights(recipe, activation, device):
    with ottava.quantized_model_init(recipe=recipe):
        module = ottava.LayerNormMLP(WIDTH, INNER, activation=activation, params_dtype=BF16, device=device)
        narrow = ottava.Linear(WIDTH, 112, params_dtype=BF16, device=device)
    train(module, noise(device, TOKENS, WIDTH), recipe)
    with torch.no_grad():
        for tokens in (3, 11, 37, TOKENS):
            narrow(module(noise(device, tokens, WIDTH)))


@torch.no_grad()
def streamed(device):
    """Each sum ends inside a step, and the last tile of each GEMM is part empty."""
    with ottava.quantized_model_init():
        wide = ottava.LayerNormMLP(1152, 208, activation="swiglu", params_dtype=BF16, device=device)
        narrow = ottava.Linear(4224, 112, params_dtype=BF16, device=device)
    for tokens in (3, 11):
        wide(noise(device, tokens, 1152))
        narrow(noise(device, tokens, 4224))


def stacked(device):
    parts = [noise(device, rows, WIDTH).detach() for rows in (256, 128, 48)]
    for cast in (None, Cast.to(QuantFormat(torch.float8_e4m3fn)), Cast.to(QuantFormat(torch.float8_e4m3fn, BLOCK_2D))):
        cuda.cast_stacked(parts, BF16, OutputSpec(cast, columnwise=True))


def without_gluon(case, device):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(launch, "GLUON", False)
        case(device)


def attend(device, dims, shape=(TOKENS, 2), keys=None, dtype=BF16, at_init=(), **call):
    module = ottava.DotProductAttention(4, dims, 2, **dict(at_init), device=device)
    key, value = (noise(device, *(keys or shape), 2, dim, dtype=dtype) for dim in dims)
    train(
        partial(module, key_layer=key, value_layer=value), noise(device, *shape, 4, dims[0], dtype=dtype), None, **call
    )


def padded(device):
    index = torch.arange(TOKENS, device=device)
    mask = torch.stack((index < 70, (index > 90) | (index == 7)))[:, None, None]
    attend(device, (64, 64), attn_mask_type="padding_causal", attention_mask=mask, at_init={"attention_dropout": 0.1})


def packed(device):
    lengths, rooms = (
        torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
        for sizes in ((130, 1, 0, 17), (133, 8, 0, 17))
    )
    options = {"cu_seqlens_q": lengths, "cu_seqlens_q_padded": rooms, "attn_mask_type": "padding_causal"}
    attend(device, (80, 40), (158,), qkv_format="thd", **options)


def biased(bias_shape, device):
    attend(
        *(device, (24, 24)),
        at_init={"softmax_type": "learnable", "softcap": 3.0},
        attention_mask=torch.rand(TOKENS, TOKENS, device=device) < 0.2,
        core_attention_bias_type="post_scale_bias",
        core_attention_bias=noise(device, *bias_shape),
    )


@torch.no_grad()
def decode(batch, stored, device):
    """One group of one sequence is split among programs, and several are not. The last step fills the cache."""
    groups = min(batch, 2)
    module = ottava.MultiheadAttention(WIDTH, 6, 40, 0.0, num_gqa_groups=groups, params_dtype=BF16, device=device)
    cache, angles = InferenceParams(batch, 301, groups, 40, stored), torch.randn(301, 1, 1, 32, device=device)
    for tokens in (300, 1):
        cache.pre_step({index: max(1, tokens - 99 * (batch - 1 - index)) for index in range(batch)})
        x = noise(device, tokens, batch, WIDTH)
        module(x, attn_mask_type="padding_causal", inference_params=cache, rotary_pos_emb=angles)


def rotate(device):
    for interleaved in (False, True):
        angles = torch.randn(TOKENS, 1, 1, 24, device=device)
        train(
            partial(apply_rotary_pos_emb, freqs=angles, interleaved=interleaved), noise(device, TOKENS, 2, 3, 40), None
        )


def converted(device):
    """The kernels that converted models add, at the ragged sizes of their trials."""
    found = cases.of("16-bit", 90, fp8=True) | cases.of("FP8", 90, fp8=True)
    for name in ("QK norm and rotary tables", "the loss", "token scaling", "FP8 weights"):
        found[name](cuda, cases.Inputs(device))


def trial_of(family, ops, device):
    for case in cases.of(family, 90, fp8=True).values():
        case(ops, cases.Inputs(device))


def experts(recipe, sizes, tokens, device):
    module = harness.experts.build(device, BF16, sizes, bias=True)
    harness.experts.ours(module, harness.experts.routed(module, tokens), recipe, memory="lean")


CASES = {
    "grouped": partial(trial_of, "grouped", grouped),  # It has an empty group, a ragged one, and choices of none.
    "grouped Gluon": partial(trial_of, "grouped Gluon", grouped),
    "Adam": partial(trial_of, "optimizer", optimizer),
    "microscaling": partial(trial_of, "microscaling", cuda),
    "Llama, NVFP4": partial(layer, ottava.recipe.NVFP4BlockScaling(), LLAMA, dim=128),
    "experts, odd widths": partial(experts, "plain", (5, 45, 67), TOKENS),
    "experts, block": partial(experts, "block", (4, WIDTH, 80), TOKENS),
    "experts, no tokens": partial(experts, "delayed", (4, 48, 80), 0),
    "GPT, delayed": partial(layer, DELAYED, GPT),
    "Llama, delayed, lean": partial(layer, DELAYED, LLAMA, memory="lean", dim=48),
    "GPT, current, lean": partial(layer, CURRENT, GPT, memory="lean"),
    "Llama, block": partial(layer, BLOCK, LLAMA, dim=128),
    "GPT, block, lean": partial(layer, BLOCK, GPT, memory="lean"),
    "GPT, plain": partial(layer, None, GPT),
    "Llama, plain, pairs": partial(layer, None, LLAMA | {"rotary_pos_interleaved": True}, dim=40),
    "GPT, current, Triton": partial(without_gluon, partial(layer, CURRENT, GPT)),
    "Llama, plain, Triton": partial(without_gluon, partial(layer, None, LLAMA | {"hidden_dropout": 0.1}, dim=48)),
    "odd widths": partial(mlp, None, "geglu", dtype=FP16, sizes=(7, 67, 45)),
    "one token in FP32": partial(mlp, CURRENT, "srelu", dtype=FP32, sizes=(1, 16, 48)),
    "gate, block, lean": partial(mlp, BLOCK, "clamped_swiglu", memory="lean", sizes=(TOKENS, WIDTH, 256)),
    "stored weights": partial(stored_weights, CURRENT, "swiglu"),
    "stored blocks": partial(stored_weights, BLOCK, "gelu"),
    "streamed weights": streamed,
    "norms": norms,
    "converted": converted,
    "stacked weights": stacked,
    "padded": padded,
    "packed": packed,
    "window": partial(attend, dims=(128, 128), window_size=(37, 0)),
    "cross": partial(
        attend, dims=(192, 128), keys=(201, 2), attn_mask_type="causal_bottom_right", core_attention_bias_type="alibi"
    ),
    "window in FP32": partial(attend, dims=(7, 5), dtype=FP32, window_size=(3, 0)),
    "bias": partial(biased, (1, 4, TOKENS, TOKENS)),
    "bias for each key": partial(biased, (2, 1, 1, TOKENS)),
    "decode one": partial(decode, 1, BF16),
    "decode three": partial(decode, 3, BF16),
    "decode from FP8": partial(decode, 3, torch.float8_e4m3fn),
    "rotate": rotate,
}


def product_on_the_cpu(a, b, dtype, promote, bias=None):
    operands = (matrix._replace(data=matrix.data.cpu(), scales=_moved(matrix.scales)) for matrix in (a, b))
    return reference.gemm(*operands, dtype, "promoted", _moved(bias)).to(a.data.device)


def _moved(tensor):
    return None if tensor is None else tensor.cpu()


def run(names, on_gpu):
    """The kernels that these cases launch."""
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    with pytest.MonkeyPatch.context() as monkeypatch:
        if on_gpu:
            chip = hardware.chip(0)._replace(num_sms=NUM_SMS)
            monkeypatch.setattr(hardware, "chip", lambda index: chip)
            monkeypatch.setattr(cublas, "product", product_on_the_cpu)  # cuBLAS's kernels crash under racecheck.
        else:
            pose_idly(monkeypatch)
        never_replay(monkeypatch)  # It would hide launches from `note_launches`, and tensors' ends from the sanitizer.
        launched = note_launches(monkeypatch)
        for name in names:
            before = len(launched)
            torch.manual_seed(0)
            CASES[name](device)
            if on_gpu:
                torch.cuda.synchronize()
            print(f"{name}: {len(launched) - before} launches", flush=True)
    return set(launched)


def main(arguments=None):
    """Returns what is wrong, or None."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shard", default="0/1", metavar="INDEX/COUNT")
    parser.add_argument("--log", type=Path, metavar="FOLDER")
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    options = parser.parse_args(arguments)
    index, count = map(int, options.shard.split("/"))
    if options.check:
        launched = {name for file in options.check.glob("*.launched") for name in file.read_text().split()}
    else:
        launched = run(list(CASES)[index::count], torch.cuda.is_available())
    if options.log:
        (options.log / f"{index}.launched").write_text("".join(f"{name}\n" for name in sorted(launched)))
    unusable = set() if launch.GLUON else GLUON_ONLY
    missing = sorted(all_kernels().keys() - launched - unusable) if count == 1 else []
    return f"No case launched {', '.join(missing)}" if missing else None


if __name__ == "__main__":
    sys.exit(main())
