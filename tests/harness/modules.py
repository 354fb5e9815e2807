"""Build a module, run a step, and hold the results to the reference."""

import torch

import ottava
from harness.exact_modules import E4M3, Reference, Rounding
from ottava._runtime import hardware
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

CPU = torch.device("cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RECIPES = {
    "plain": (None, None),
    "delayed": (DelayedScaling(amax_history_len=4), Rounding()),
    "current": (Float8CurrentScaling(), Rounding()),
    "block": (Float8BlockScaling(), Rounding(E4M3, (1, 128), (128, 128), power_of_two=True)),
}
MODES = (*RECIPES, *(f"{name}-lean" for name in RECIPES))
GEMM_MODULES = ("Linear", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention", "TransformerLayer")
MODULES = ("LayerNorm", "RMSNorm", *GEMM_MODULES)
LLAMA = {
    "num_gqa_groups": 2,
    "fuse_qkv_params": True,
    "attn_input_format": "bshd",
    "activation": "swiglu",
    "normalization": "RMSNorm",
    "bias": False,
}


def region(mode, device=CPU, recipe=None):
    """The autocast for one of `MODES`. It emulates FP8 on a device that has none."""
    name, _, lean = mode.partition("-")
    recipe, support = recipe or RECIPES[name][0], hardware.support(device)
    emulate = recipe is not None and bool(support.no_block_scaling if name == "block" else support.no_fp8)
    return ottava.autocast(recipe is not None, recipe=recipe, memory=lean or "default", emulate=emulate)


def arguments(kind, width=64, inner=96):
    attention = {"hidden_size": width, "num_attention_heads": 4, "attention_dropout": 0.0}
    return {
        "LayerNorm": {"normalized_shape": width},
        "RMSNorm": {"normalized_shape": width},
        "Linear": {"in_features": width, "out_features": inner},
        "LayerNormLinear": {"in_features": width, "out_features": inner},
        "LayerNormMLP": {"hidden_size": width, "ffn_hidden_size": inner},
        "MultiheadAttention": attention,
        "TransformerLayer": attention | {"ffn_hidden_size": inner, "hidden_dropout": 0.0},
    }[kind]


def build(kind, width=64, inner=96, device=CPU, dtype=FP32, **options):
    """No bias or gain is left at a value that hides a mistake."""
    module = getattr(ottava, kind)(**arguments(kind, width, inner) | options, params_dtype=dtype, device=CPU)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("weight") and parameter.ndim == 2 and not kind.endswith("Norm"):
                parameter.normal_(0, max(parameter.shape[1], 1) ** -0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module.to(device)


def noise_like(y):
    """The same values for every tensor of one shape. They are exact in each dtype."""
    return (torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16) / 4).to(y)


def angles(sequence, channels, device=CPU):
    """Unrelated values, so that no two channels can be mixed up unseen."""
    return (3 * torch.randn(sequence, 1, 1, channels)).to(device)


def gathered(y, x, parameters):
    """The output and the gradients by name. The key bias's is zero but for rounding, so it joins its neighbours."""
    found = {"output": y.detach(), "input": x.grad} | {name: p.grad for name, p in parameters.items()}
    for name in [name for name in found if name.endswith("key_bias")]:
        parts = [found.pop(name.replace("key", role)) for role in ("query", "key", "value")]
        found[name] = None if parts[0] is None else torch.cat(parts)
    return found


def step(module, x, mode="plain", mixed=None, recipe=None, needs_input_grad=True, **call):
    module.zero_grad()
    x = x.detach().requires_grad_(needs_input_grad)
    with torch.autocast(x.device.type, mixed, enabled=mixed is not None), region(mode, x.device, recipe):
        y = module(x, **call)
    y.backward(noise_like(y))
    return gathered(y, x, dict(module.named_parameters()))


def reference_step(module, x, options, dtype, rounding=None):
    """It computes in `dtype`. Gradients have the dtype of their tensors, unless that is FP64."""

    def leaf(tensor):
        return tensor.detach().to(dtype if dtype == torch.float64 else tensor.dtype).requires_grad_()

    x, parameters = leaf(x), {name: leaf(p) for name, p in module.named_parameters()}
    reference = Reference({name: p.to(dtype) for name, p in parameters.items()}, options, rounding)
    y = getattr(reference, type(module).__name__)(x.to(dtype))
    y.backward(noise_like(y))
    return gathered(y, x, parameters)


def gap(a, b):
    assert a.shape == b.shape
    return (a.double() - b.double()).norm().nan_to_num(torch.inf).item()


def assert_as_accurate(ours, theirs, exact, factor, dtype):
    """Our error is at most `factor` times the reference's own, plus one rounding to `dtype`."""
    assert ours.keys() == exact.keys()
    for name, target in exact.items():
        allowed = factor * gap(theirs[name], target) + max(torch.finfo(dtype).eps / 2, 1e-6) * target.norm().item()
        assert gap(ours[name], target) <= allowed, name


def check(kind, mode="plain", shape=(24, 2, 64), inner=96, device=CPU, dtype=FP32, mixed=None, call=(), **options):
    """Compare a new module with the reference. Under delayed scaling, also its second step, which has a history."""
    module, call, compute = build(kind, shape[-1], inner, device, dtype, **options), dict(call), mixed or dtype
    x = (1.5 * torch.randn(shape) + 0.3).to(device, dtype)
    options = arguments(kind, shape[-1], inner) | options | call
    rounding = None if kind.endswith("Norm") else RECIPES[mode.partition("-")[0]][1]
    exact = reference_step(module, x, options, torch.float64)
    theirs = reference_step(module, x, options, compute, rounding)
    compressed = mode.endswith("lean") and kind in ("LayerNormMLP", "TransformerLayer")
    for _ in range(2 if mode.startswith("delayed") else 1):
        ours = step(module, x, mode, mixed, **call)
        assert ours["output"].dtype == compute
        assert_as_accurate(ours, theirs, exact, 2.0 if rounding is None else 1.8 if compressed else 1.5, compute)
        if rounding is not None:
            assert gap(ours["output"], exact["output"]) >= 0.5 * gap(theirs["output"], exact["output"]), "not FP8"
        if rounding is not None and compute == FP32 and device == CPU:  # Then both round the same values.
            for name in ["output"] if compressed else exact:
                allowed = 0.25 * gap(theirs[name], exact[name]) + 1e-6 * exact[name].norm().item()
                assert gap(ours[name], theirs[name]) <= allowed, name


def scaling_state(module):
    """Copies of every delayed scale and history in `module`."""
    return {
        (name, side, field): getattr(part.fp8_meta[side], field).clone()
        for name, part in module.named_modules()
        for side in ("scaling_fwd", "scaling_bwd")
        if side in getattr(part, "fp8_meta", {})
        for field in ("scale", "amax_history")
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def never_replay(monkeypatch):
    """Makes every pass run directly, and not from a recording."""
    for ops in ("cuda", "cuda.grouped"):
        monkeypatch.setattr(f"ottava._ops.{ops}.replay", lambda run, *_: run())
