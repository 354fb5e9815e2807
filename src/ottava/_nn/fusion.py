"""Decides how far a layer's work is fused, from a description of its parts.

Transformer Engine's modules and converted ones both describe themselves with `LayerParts`, and `choose` alone turns
that into a path. It gives the reason too, which `ottava.report` prints.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple

from torch import Tensor, nn

from ottava._blocks.function import is_small
from ottava._blocks.padding import suits_fp8
from ottava._core import torch_internals
from ottava._weights.sharded import ToGatherInFp8
from ottava._weights.weight import is_stored


class Path(IntEnum):
    """The ways in which a layer can run, from the least fused to the most."""

    MODULES = 0  # At least one child is called as a module, with separate kernels for what lies between the children.
    BLOCKS = 1  # The layer runs its children's work itself, as one autograd node for each fused block.
    ONE_NODE = 2  # The same kernels run as a single autograd node, which costs the host less.


class Decision(NamedTuple):
    path: Path
    reason: str = ""  # Why it is not fused further.


class Feature(Enum):
    """What a layer can use that limits its fusion. Each has the most fused path that allows it."""

    RETURNED_NORM = Path.MODULES, "a norm's output is returned"
    TENSOR_PARALLELISM = Path.MODULES, "it uses tensor parallelism"
    CONTEXT_PARALLELISM = Path.MODULES, "it uses context parallelism"
    RNG_TRACKER = Path.MODULES, "its attention has an RNG tracker"
    PARALLEL_BRANCHES = Path.MODULES, "its attention and its MLP run in parallel"
    DROP_PATH = Path.MODULES, "it uses drop-path"
    UNLIKE_PARTS = Path.MODULES, "weights that would share a GEMM differ in dtype or in having a bias"
    STORED_PARTS = Path.MODULES, "weights that would share a GEMM are stored in FP8 with scales that cannot be joined"
    OTHER_ADAPTER = Path.MODULES, "it has an adapter that is not plain LoRA"
    OTHER_ATTENTION = Path.MODULES, "its attention is not SDPA with the flash backend allowed"
    OTHER_ARGUMENTS = Path.MODULES, "it is given an argument of a kind that it was not recognized with"
    CHANGED = Path.MODULES, "its code, its heads or its dropout have changed since it was converted"
    DECODING = Path.MODULES, "it decodes one token with weights in high precision, which PyTorch runs fastest"
    BEYOND_KERNELS = Path.MODULES, "its input is of a kind that the kernels cannot read, or is being traced"
    EXPERTS = Path.BLOCKS, "its MLP has experts"
    CROSS_ATTENTION = Path.BLOCKS, "it has cross-attention"
    POST_NORM = Path.BLOCKS, "its norm follows its attention"
    WIDE_RESIDUAL = Path.BLOCKS, "torch.autocast computes in another dtype than that of its input"
    PACKED_ROWS = Path.BLOCKS, "it has packed documents in several rows"
    QK_NORM = Path.BLOCKS, "it has QK norm"
    KV_CACHE = Path.BLOCKS, "it uses a KV cache"
    LEARNED_SCORES = Path.BLOCKS, "its attention has a bias, a softmax offset or learned angles"
    SDPA = Path.BLOCKS, "its attention is left to PyTorch's SDPA"
    MAIN_GRAD = Path.BLOCKS, "it uses fuse_wgrad_accumulation"
    COMPUTED_WEIGHT = Path.BLOCKS, "one of its weights is computed, as by pruning"

    __hash__ = object.__hash__  # An enum hashes its name in Python, which shows on the hot path.

    def __init__(self, path: Path, reason: str) -> None:
        self.decision = Decision(path, reason)


def in_use(features: Mapping[Feature, object]) -> list[Feature]:
    """Returns the features whose condition is true."""
    return [feature for feature, condition in features.items() if condition]


class Child(NamedTuple):
    """A child whose call fusion would skip, with the class whose work would be done in its place."""

    name: str
    module: Any
    kind: type
    idle_hooks: tuple[str, ...] = ()  # The Python modules whose hooks on it would do nothing in a fused call.


class LayerParts(NamedTuple):
    """What a layer, or one of its halves, says of itself for one call."""

    children: Sequence[Child] = ()
    features: Sequence[Feature] = ()
    weights: Sequence[Tensor] = ()  # Its matrices. Only a layer that gives these can be one node.
    tokens: int = 0

    def plus(self, other: "LayerParts") -> "LayerParts":
        """Returns these parts together with the children, the features and the weights of `other`."""
        children, features = [*self.children, *other.children], [*self.features, *other.features]
        return LayerParts(children, features, [*self.weights, *other.weights], self.tokens)


# A layer is one node while its forward GEMMs total less than this many times the limit of `is_small`. There the GPU
# takes about 8 ms a step, which is what four separate blocks can cost the host.
_SMALL_GEMMS_IN_ONE_NODE = 7
_BLOCKS, _ONE_NODE = Decision(Path.BLOCKS), Decision(Path.ONE_NODE)
_LARGE = Decision(Path.BLOCKS, "it is large enough for the host to keep up, and separate nodes free memory sooner")


def choose(parts: LayerParts) -> Decision:
    """Returns the most fused path that a layer with these parts can take."""
    for name, module, kind, idle_hooks in parts.children:
        if problem := _must_be_called(module, kind, idle_hooks):
            return Decision(Path.MODULES, f"{name} {problem}")
    if parts.features:
        return min([feature.decision for feature in parts.features])
    if not parts.weights:
        return _BLOCKS
    if any(map(is_stored, parts.weights)):
        return Decision(Path.BLOCKS, "its weights are stored in FP8")
    if any(type(weight) is ToGatherInFp8 for weight in parts.weights):
        return Decision(Path.BLOCKS, "its weights are to be gathered in FP8, but have not been sharded")
    if not (parts.tokens and all(weight.numel() and suits_fp8(*weight.shape) for weight in parts.weights)):
        return Decision(Path.BLOCKS, "a size is zero, or a width is not a multiple of 16")
    weights = sum(map(Tensor.numel, parts.weights))
    return _ONE_NODE if is_small(parts.tokens, weights // _SMALL_GEMMS_IN_ONE_NODE) else _LARGE


def can_fuse(parts: LayerParts) -> bool:
    """Returns whether a layer with these parts may skip the calls of its children."""
    return choose(parts).path > Path.MODULES


def _must_be_called(module: Any, kind: type, idle_hooks: tuple[str, ...]) -> str:
    """Returns why a child may not be skipped, or an empty string if it may.

    A subclass can be skipped if it overrides neither `forward` nor `__call__`.
    """
    own: Any = type(module)
    if own is not kind:
        if not isinstance(module, kind) or "parametrizations" in module._modules:  # type: ignore[attr-defined]
            return "has been replaced, wrapped or parametrized"
        if own.forward is not kind.forward or own.__call__ is not kind.__call__:  # type: ignore[attr-defined]
            return "has a forward of its own"
    if not isinstance(module, nn.Module):
        return ""
    if "forward" in module.__dict__:
        return "has a forward of its own"
    hooks = torch_internals.hooks_of(module) if torch_internals.has_hooks(module) else ()
    return "has a hook" if any(getattr(hook, "__module__", "") not in idle_hooks for hook in hooks) else ""


def note(layer: nn.Module, decision: Decision) -> Decision:
    """Keeps the decision of a layer's latest call for `latest_decision`, and returns it."""
    layer.__dict__["_fusion"] = decision
    return decision


def latest_decision(layer: nn.Module) -> Decision | None:
    """Returns how a module's latest call ran, or None if it is no layer or has not run."""
    return layer.__dict__.get("_fusion")
