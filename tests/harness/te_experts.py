"""Records Transformer Engine's results for experts: `python -m harness.te_experts`, on a Hopper GPU with TE 2.20.2.

Each case drives either library by the same lines. Its inputs come from NumPy's legacy generator, which never changes.
"""

import importlib
from functools import partial

import numpy as np
import safetensors.torch
import torch

from harness import DATA

FILE = DATA / "te_experts.safetensors"
SPLITS, WIDTH = [48, 0, 144, 16], 128
TOKENS, EXPERTS, TOP_K = 23, 8, 3
RECIPES = {
    "delayed": lambda recipes: recipes.DelayedScaling(amax_history_len=4),
    "current": lambda recipes: recipes.Float8CurrentScaling(),
    "block": lambda recipes: recipes.Float8BlockScaling(),
}


class Library:
    """Transformer Engine or Ottava, with a source of inputs on one device."""

    def __init__(self, te, recipes, device):
        self.te, self.recipes, self.device, self._random = te, recipes, device, np.random.RandomState(0)

    def noise(self, *shape, dtype=torch.float32):
        return torch.from_numpy(self._random.standard_normal(shape)).float().to(self.device, dtype)

    def leaf(self, *shape):
        return self.noise(*shape).requires_grad_()

    def routing(self):
        """Returns each token's experts, and the same as a mask. No token chooses the last expert."""
        chosen = self.noise(TOKENS, EXPERTS - 1).topk(TOP_K).indices
        return chosen, chosen.new_zeros(TOKENS, EXPERTS, dtype=torch.bool).scatter(1, chosen, True)

    def with_gradients(self, outputs, **inputs):
        incoming = [self.noise(*y.shape, dtype=y.dtype) for y in outputs.values()]
        grads = torch.autograd.grad(list(outputs.values()), list(inputs.values()), incoming)
        return outputs | {f"{name}.grad": grad for name, grad in zip(inputs, grads, strict=True)}


def new_grouped_linear(library):
    return library.te.GroupedLinear(len(SPLITS), WIDTH, WIDTH, params_dtype=torch.bfloat16, device=library.device)


def grouped_linear(library, recipe):
    """Returns every fourth row of the results of the third step, and the scales. Each group has its own magnitude."""
    module = new_grouped_linear(library)
    for index, parameter in enumerate(module.parameters()):
        parameter.data.copy_(library.noise(*parameter.shape) * 0.02 * (1 + index))
    magnitudes = torch.tensor([1.0, 1.0, 30.0, 0.01]).repeat_interleave(torch.tensor(SPLITS)).to(library.device)
    for _ in range(3):
        x = (library.noise(sum(SPLITS), WIDTH) * magnitudes[:, None]).bfloat16().requires_grad_()
        with library.te.autocast(recipe is not None, recipe=recipe and RECIPES[recipe](library.recipes)):
            y = module(x, SPLITS)
        found = library.with_gradients({"y": y}, x=x, **dict(module.named_parameters()))
    return {name: x[::4] if x.ndim == 2 else x for name, x in found.items()}, module


def _defined(row_id_map):
    """Returns a mask's map with -1 in the entries that Transformer Engine leaves undefined."""
    rows, experts, counts = row_id_map.split(EXPERTS, 1)
    is_defined = torch.arange(EXPERTS, device=counts.device) < counts
    return torch.cat((rows.where(is_defined, -1), experts.where(is_defined, -1), counts), 1)


def by_mask(library):
    x, probs, (_, mask) = library.leaf(TOKENS, 16), library.leaf(TOKENS, EXPERTS), library.routing()
    rows, weights, row_id_map = library.te.moe_permute_with_probs(x, probs, mask, TOKENS * TOP_K)
    sums = library.te.moe_unpermute(rows.sin(), row_id_map, restore_shape=x.shape)
    weighted = library.te.moe_unpermute(rows.cos(), row_id_map, probs, x.shape)
    outputs = {"rows": rows, "weights": weights, "sums": sums, "weighted": weighted}
    return library.with_gradients(outputs, x=x, probs=probs) | {"map": _defined(row_id_map)}


def by_mask_with_padding(library):
    x, probs, (_, mask) = library.leaf(TOKENS, 16), library.leaf(TOKENS, EXPERTS), library.routing()
    rows, weights, row_id_map, offsets, counts = library.te.moe_permute_and_pad_with_probs(
        x, probs, mask, mask.sum(0), 16
    )
    weighted = library.te.moe_unpermute(rows.cos(), row_id_map, probs, x.shape, pad_offsets=offsets)
    found = library.with_gradients({"rows": rows, "weights": weights, "weighted": weighted}, x=x, probs=probs)
    return found | {"map": _defined(row_id_map), "offsets": offsets, "counts": counts}


def by_index(library):
    x, probs, (chosen, _) = library.leaf(TOKENS, 16), library.leaf(TOKENS, TOP_K), library.routing()
    rows, row_id_map = library.te.moe_permute(x, chosen.int(), TOKENS * TOP_K, map_type="index")
    weighted = library.te.moe_unpermute(rows.cos(), row_id_map, probs, map_type="index")
    return library.with_gradients({"rows": rows, "weighted": weighted}, x=x, probs=probs) | {"map": row_id_map}


def chunks(library):
    x, probs = library.leaf(TOKENS, 16), library.leaf(TOKENS)
    sizes, order = torch.tensor([[5, 0, 11, 7], [2, 0, 3, 1]], dtype=torch.int32, device=library.device)
    rows, weights = library.te.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)
    return library.with_gradients({"rows": rows, "weights": weights}, x=x, probs=probs)


def padding(library):
    x, splits = library.leaf(TOKENS, 16), [5, 0, 17, 1]
    padded, counts = library.te.Fp8Padding(4, 16)(x, splits)
    outputs = {"padded": padded, "unpadded": library.te.Fp8Unpadding(4, 16)(padded.cos(), splits)}
    return library.with_gradients(outputs, x=x) | {"counts": torch.tensor(counts)}


def top_k(library, function, pre_softmax=False, groups=(None, None), factor=None, biased=False):
    logits, bias = library.leaf(TOKENS, EXPERTS), library.noise(EXPERTS) / 4 if biased else None
    probs, mask = library.te.router.fused_topk_with_score_function(
        logits, 2, pre_softmax, *groups, factor, function, bias
    )
    return library.with_gradients({"probs": probs}, logits=logits) | {"map": mask}


def balancing_loss(library, function):
    logits, router = library.leaf(TOKENS, EXPERTS), library.te.router
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, TOP_K, function)
    loss = router.fused_moe_aux_loss(scores, mask.sum(0), TOKENS, EXPERTS, TOP_K, 100.0)
    return library.with_gradients({"scores": scores, "loss": loss}, logits=logits) | {"map": mask}


ROUTING = {
    "mask": by_mask,
    "mask with padding": by_mask_with_padding,
    "indices": by_index,
    "chunks": chunks,
    "padding": padding,
    "softmax": partial(top_k, function="softmax"),
    "softmax first": partial(top_k, function="softmax", pre_softmax=True, factor=1.5),
    "sigmoid in groups": partial(top_k, function="sigmoid", groups=(4, 2), factor=2.5, biased=True),
    "sigmoid in one group": partial(top_k, function="sigmoid", groups=(2, 1)),
    "sqrtsoftplus": partial(top_k, function="sqrtsoftplus", biased=True),
    "softmax loss": partial(balancing_loss, function="softmax"),
    "sigmoid loss": partial(balancing_loss, function="sigmoid"),
}

if __name__ == "__main__":
    modules = [importlib.import_module(f"transformer_engine.{name}") for name in ("pytorch", "common.recipe")]
    importlib.import_module("transformer_engine.pytorch.router")
    new, records = partial(Library, *modules, torch.device("cuda")), {}
    for name, case in ROUTING.items():
        records[name] = case(new())
    for name in (None, *RECIPES):
        records[name or "plain"], module = grouped_linear(new(), name)
        if name == "delayed":
            records["trained"] = {"_extra_state": module.state_dict()["_extra_state"]}
    tensors = {f"{case}/{name}": x for case, found in records.items() for name, x in found.items()}
    safetensors.torch.save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, FILE)
