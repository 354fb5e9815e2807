"""Experts with routing, and what they compute in FP64, one expert at a time."""

import torch
import torch.nn.functional as F

import ottava
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8TokenScaling

RECIPES = {
    "plain": None,
    "delayed": DelayedScaling(amax_history_len=4),
    "current": Float8CurrentScaling(),
    "token": Float8TokenScaling(),
    "block": Float8BlockScaling(),
}
_FUNCTIONS = {
    "swiglu": lambda a, b: F.silu(a) * b,
    "glu": lambda a, b: a.sigmoid() * b,
    "clamped_swiglu": lambda a, b: a.clamp(max=7) * (1.702 * a.clamp(max=7)).sigmoid() * (b.clamp(-7, 7) + 1),
}


def region(name, memory="default", emulate=False):
    return ottava.autocast(RECIPES[name] is not None, recipe=RECIPES[name], memory=memory, emulate=emulate)


def build(device="cpu", dtype=torch.float32, sizes=(4, 48, 80), **options):
    module = ottava.Experts(*sizes, params_dtype=dtype, device="cpu", **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.ndim == 3 else 0.3)
    return module.to(device)


def routed(module, tokens=140):
    """Expert 0 gets every token and so two tiles, expert 1 gets none, and some choices name no expert."""
    like, count = module.fc1_weight, module.num_experts
    second = torch.tensor([*range(2, count), -1, count])[torch.arange(tokens) % count]
    chosen = torch.stack((torch.zeros_like(second), second), 1).to(like.device)
    x = torch.randn(tokens, module.hidden_size).to(like.device, like.dtype)
    return x, chosen, torch.rand(tokens, 2).to(like.device)


def step(run, module, x, chosen, weights):
    """The output and every gradient. The incoming gradient depends only on the shape."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = run(x, chosen, weights)
    named = {"x": x, "weights": weights} | {name: p for name, p in module.named_parameters() if p.requires_grad}
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return {"y": y.detach()} | dict(zip(named, torch.autograd.grad(y, list(named.values()), incoming), strict=True))


def ours(module, inputs, recipe="plain", **options):
    return step(region(recipe, **options)(module.__call__), module, *inputs)


def exact(module, inputs):
    def run(x, chosen, weights):
        y, own = torch.zeros_like(x, dtype=torch.float64), {name: p.double() for name, p in module.named_parameters()}
        for expert in range(module.num_experts):
            first, second = (
                [own[f"{fc}_{n}"][expert] for n in ("weight", "bias") if f"{fc}_{n}" in own] for fc in ("fc1", "fc2")
            )
            h = F.linear(x.double(), *first)
            h = h.relu().square() if module.activation == "srelu" else _FUNCTIONS[module.activation](*h.chunk(2, -1))
            y = y + F.linear(h, *second) * (weights * (chosen == expert)).sum(-1, keepdim=True)
        return y

    return step(run, module, *inputs)
