"""Forward and backward through `Experts`, from 8 to 256 of them, with even and with skewed routing."""

import torch
from timing import BF16, race, training_step

import ottava

TOKENS = 16384
# Experts, their width, their MLP's width, and how many a token visits.
SIZES = [(8, 4096, 14336, 2), (32, 7168, 2048, 4), (128, 2048, 768, 8), (256, 2048, 512, 8)]


def step_for(module, top_k, skewed):
    """Under skew, a tenth of the experts get half of the choices."""
    count, popular = module.num_experts, max(1, module.num_experts // 10)
    odds = torch.ones(count, device="cuda")
    odds[:popular] = (count - popular) / popular if skewed else 1
    chosen = odds.multinomial(TOKENS * top_k, replacement=True).view(TOKENS, top_k)
    x = torch.randn(TOKENS, module.hidden_size, device="cuda", dtype=BF16, requires_grad=True)
    weights = torch.rand(TOKENS, top_k, device="cuda", requires_grad=True)
    region = ottava.autocast(recipe=ottava.recipe.Float8TokenScaling())
    return training_step(region(lambda: module(x, chosen, weights)), [x, weights, *module.parameters()])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for *sizes, top_k in SIZES:
        module = ottava.Experts(*sizes, params_dtype=BF16)
        times = race({name: step_for(module, top_k, name == "skewed") for name in ("even", "skewed")})
        print(f"{top_k} of {sizes}: even {times['even']:.1f} ms, skewed {times['skewed']:.1f} ms", flush=True)
