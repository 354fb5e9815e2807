"""The rules by which transformers and vLLM read a folder with `quant_method: "fp8"`.

Both take every linear layer for FP8 unless it is on a list, and transformers skips some more by rules of its own. A
layer that it skips gets the saved bytes for values, with no scale. So the files and the lists must follow the rules.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from ottava._convert.modules import original_class
from ottava._core.formats import BLOCK
from ottava._core.sizes import ceil_div
from ottava._io.pretrained_keys import loaded_keys
from ottava._weights.fp8_weight import Fp8Weight

# vLLM runs the neighbours of each set as one GEMM.
_JOINED = (
    {"q_proj", "k_proj", "v_proj", "query", "key", "value", "wq", "wk", "wv"},
    {"gate_proj", "up_proj", "w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
)
_EXPERTS = re.compile(r".*\.experts(?=\.|$)")
_HEADS = ("lm_head", "score", "classifier")


def objection(model: Any, name: str, layer: nn.Module, weight: Fp8Weight) -> str | None:
    """Returns why a reader would misread or refuse this layer's weight in FP8, or None if both take it."""
    if weight.ndim == 3:
        layout: Any = layer._layout
        if not name.endswith(".experts") or layout.biases or layout.transposed or layout.interleaved:
            return "transformers reads FP8 experts only in its usual layout, and without biases"
        config = getattr(layer, "config", None) or model.config.get_text_config()
        if not (hasattr(config, "hidden_act") or hasattr(config, "hidden_activation")):
            return "transformers reads FP8 experts only if their configuration has hidden_act"
        if any(size % BLOCK for size in layer.get_parameter("down_proj").shape[1:]):
            return f"a side is not a multiple of {BLOCK}"
    elif original_class(layer) is not nn.Linear:
        return "transformers reads FP8 only into a plain nn.Linear"
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if any(re.search(pattern.replace("*", ".*"), f"{name}.weight") for pattern in in_fp32):
        return "transformers keeps this layer in high precision"
    rows, columns = weight.shape[-2:]
    # Without an FP8 GPU, transformers takes the blocks to divide the weight evenly.
    ragged_rows = rows % BLOCK and rows > BLOCK and (weight.format.block or rows % ceil_div(rows, BLOCK))
    if columns % BLOCK or ragged_rows:
        return f"a side is not a multiple of {BLOCK}"
    return None


def broken_groups(model: nn.Module, in_fp8: Collection[str]) -> list[str]:
    """Returns those of `in_fp8` that vLLM would join with a layer that is not in FP8, or across a block's border."""
    groups: dict[Any, dict[str, nn.Linear]] = defaultdict(dict)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.Linear):
            parent, _, own = name.rpartition(".")
            if experts := _EXPERTS.match(name):
                groups[experts[0]][name] = layer
            elif joined := next((names for names in _JOINED if own in names), None):
                groups[parent, min(joined)][name] = layer
    broken = []
    for group in groups.values():
        *leading, _ = group.values()
        if not all(name in in_fp8 for name in group) or any(len(layer.weight) % BLOCK for layer in leading):
            broken += [name for name in group if name in in_fp8]
    return broken


def quantization_config(model: Any, in_fp8: Collection[str], other_matrices: Iterable[str]) -> dict[str, Any]:
    """Returns the entry of `config.json`. `other_matrices` has the keys of the weights that are in high precision."""
    names = {owner for key in other_matrices if (owner := _owner(key))}
    # transformers replaces any module with such a name as a whole, whatever it holds.
    skipped = names | {name for name, _ in model.named_modules() if name.endswith(".experts") and name not in in_fp8}
    # Another class may open the folder: one without the model's head and prefix, or one with a new head.
    others = {name.removeprefix(f"{model.base_model_prefix}.") for name in skipped} | set(_HEADS)
    skipped |= others - set(in_fp8)
    loaded = loaded_keys(model, (f"{name}." for name, _ in model.named_modules() if name in skipped))
    renamed = {name.removesuffix(".") for name, result in loaded.items() if result != name}
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": [_pattern(name, in_fp8, name in renamed) for name in sorted(skipped)],
        "ignored_layers": sorted(names),
    }


def _owner(key: str) -> str | None:
    """Returns the name by which the readers know the layer that has this weight. All experts count as one layer."""
    if experts := _EXPERTS.match(key):
        return experts[0]
    return key.removesuffix(".weight") if key.endswith(".weight") else None


def _pattern(name: str, in_fp8: Iterable[str], is_renamed: bool) -> str:
    """Returns an entry that skips `name` and none of `in_fp8`.

    transformers applies its renaming rules to an entry, and then tries it as a regex and as a suffix. If those rules
    would change `name` (`is_renamed`), it is escaped so that they do not match.
    """
    loose = re.compile(re.escape(name).replace(r"\.", "."))
    is_safe = loose.pattern == name and not any(loose.match(other) or other.endswith(name) for other in in_fp8)
    return name if is_safe and not is_renamed else f"{re.escape(name)}$"
