"""Chooses which of a model's modules to convert."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import SupportsFloat

from torch import nn

from ottava._convert import recognize
from ottava._core.sizes import ALIGNMENT

ROUTER = "a router, where rounding would change the choice of experts"
_HEAD_NAMES = "head", "classifier", "score"
_ADAPTER = "lora_*"
# What torch.compile and PEFT add to a name.
_WRAPPERS = re.compile(r"^(_orig_mod\.|base_model\.model\.)+|\.base_layer$")
Patterns = str | Iterable[str] | None


def as_list(name: str, patterns: Patterns) -> list[str]:
    if patterns is None:
        return []
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{name} must be a pattern or a list of patterns, such as 'layers.0.*', not {patterns!r}")
    return listed


def matches(name: str, pattern: str) -> bool:
    """Returns whether the pattern covers whole parts of the name, anywhere in it. So a module includes its children."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def split_name(name: str) -> tuple[str, str]:
    """Returns the name of a layer's parent and its own. An adapter's wrapper stands for its `base_layer`."""
    parent, _, own = re.sub(r"(\.base_layer)+$", "", name).rpartition(".")
    return parent, own


class Choice:
    """The modules of one model that the arguments of `convert` select."""

    def __init__(self, model: nn.Module, include: Patterns, exclude: Patterns, min_features: int) -> None:
        if not isinstance(min_features, SupportsFloat):
            raise TypeError(f"min_features must be a number, not {min_features!r}")
        self._include = None if include is None else as_list("include", include)
        self._exclude, self._min_features = as_list("exclude", exclude), min_features
        self._names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._names.setdefault(module, []).append(name)
        self._heads, self.routers = _heads(model), _routers(model)

    def unmatched(self) -> list[str]:
        """Returns the patterns that match no module."""
        names = [name for names in self._names.values() for name in names]
        patterns = (self._include or []) + self._exclude
        return [pattern for pattern in patterns if not any(matches(name, pattern) for name in names)]

    def objection(self, module: nn.Module, outputs: int | None = None) -> str | None:
        """Returns why a linear layer, norm, MLP or experts module is to be left, or None if it is to be converted.

        `outputs` are those of the GEMM that a linear layer would share with others.
        """
        names = self._names[module]
        for pattern in self._exclude:
            if any(matches(name, pattern) for name in names):
                return f"excluded by {pattern!r}"
        if self._include is not None and not any(matches(name, p) for name in names for p in self._include):
            return "not included"
        if module in self._heads and set(names).isdisjoint(self._include or ()):
            return "the output head, where FP8 costs the most accuracy"
        if module in self.routers and recognize.is_linear(module):
            return ROUTER
        if any(matches(name, _ADAPTER) for name in names):
            return "an adapter"
        if obstacle := recognize.obstacle(module):
            return obstacle
        if recognize.is_linear(module) or recognize.is_experts(module):
            sizes = (
                recognize.features(module)
                if recognize.is_linear(module)
                else module.get_parameter("down_proj").shape[1:]
            )
            if min(sizes[0], outputs or sizes[1]) < max(self._min_features, 1):
                return f"{sizes[0]} to {sizes[1]} features is too small to gain (min_features={self._min_features})"
            if sizes[0] % ALIGNMENT or sizes[1] % ALIGNMENT:
                return f"{sizes[0]} to {sizes[1]} features would need padding to multiples of {ALIGNMENT}"
        return None


def _routers(model: nn.Module) -> set[nn.Module]:
    """Returns each router that stands beside a module of experts, and every module inside it."""
    parents = [module for module in model.modules() if "experts" in module._modules]
    named = [parent._modules.get(name) for parent in parents for name in ("gate", "router")]
    return {layer for router in named if router is not None for layer in router.modules()}


def _heads(model: nn.Module) -> set[nn.Module]:
    """Returns the output heads: those that a model names, those tied to an embedding, and a last layer in no block."""
    heads: set[nn.Module] = set()
    for owner in model.modules():
        if callable(getter := getattr(type(owner), "get_output_embeddings", None)) and (head := getter(owner)):
            heads.update(head.modules())
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    layers = {name: module for name, module in model.named_modules() if recognize.is_linear(module)}
    heads.update(layer for layer in layers.values() if id(layer._parameters.get("weight")) in tables)
    last = next((name for name in reversed(layers) if not matches(name, _ADAPTER)), "")
    bare, parent = _WRAPPERS.sub("", last), model.get_submodule(split_name(last)[0])
    if last and not recognize.is_mlp(parent) and ("." not in bare or any(matches(last, f"*{n}") for n in _HEAD_NAMES)):
        heads.add(layers[last])
    return heads
