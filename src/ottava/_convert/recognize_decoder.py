"""Tells what a Hugging Face decoder layer computes.

Its own code, and that of its attention, runs on stand-ins for the projections, the norms, the MLP, the KV cache and the
attention function. The result must be that of one of the layouts that Ottava fuses.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ottava._convert import recognize
from ottava._convert.adapters import base_of
from ottava._convert.decoder import Branch, Layout
from ottava._convert.modules import original_class
from ottava._core.specs import Heads, QKNorm, QKSteps, RotaryTables
from ottava._ops import reference

# The norms around attention and around the MLP: Gemma 2 and 3 have four, and Llama has two.
_BRANCHES = (
    (
        Branch("input_layernorm", "post_attention_layernorm"),
        Branch("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
    (Branch("input_layernorm"), Branch("post_attention_layernorm")),
)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
_PROBE, _MASK, _DROPOUT = "ottava-probe", object(), 0.25
_HARMLESS_OPTIONS = {"position_ids", "use_cache", "sliding_window"}  # The mask has the window too.
_USUAL_ARGUMENTS = {
    *("attention_mask", "position_embeddings", "position_ids"),
    *("cache", "past_key_values", "use_cache", "cache_position"),
}
_BATCH, _TOKENS, _HIDDEN, _EPS = 2, 5, 16, 1e-6


def is_decoder_layer(module: nn.Module) -> bool:
    """Returns whether a module looks like a decoder layer of transformers."""
    return "mlp" in module._modules and hasattr(getattr(module._modules.get("self_attn"), "config", None), "model_type")


def norm_names(layout: Layout) -> list[str]:
    """Returns the names of a layer's norms, from the layer itself."""
    qk_norms = ["self_attn.q_norm", "self_attn.k_norm"] if layout.has_qk_norm else []
    return [name for name in (*layout.attention, *layout.mlp) if name is not None] + qk_norms


def projection_names(layout: Layout) -> list[str]:
    """Returns the names of the linear layers in a layer's attention, from the layer itself."""
    return [f"self_attn.{name}" for name in (*layout.qkv, "o_proj")]


@torch.inference_mode(False)
def layout_of(layer: Any) -> Layout | None:
    """Returns what a decoder layer computes around its MLP, or None if Ottava cannot fuse that."""
    if (guess := _guess(layer)) is None or not _has_only_known_parts(layer, guess):
        return None
    candidates = guess, guess._replace(rotates=False)
    # Large projections show clamps.
    layout = next((c for c in candidates if _Probe(layer, c).agrees() and _Probe(layer, c, gain=300.0).agrees()), None)
    if layout is None:
        return None
    cached = _Probe(layer, layout)
    return layout._replace(
        rotates_partly=layout.rotates and _Probe(layer, layout, rotated=layout.heads.dim // 4 * 2).agrees(),
        cache_keywords=cached.cache_keywords if cached.agrees(with_cache=True) else None,
        untried=tuple(sorted(_named_arguments(layer) | _named_arguments(layer.self_attn))),
    )


def _named_arguments(module: nn.Module) -> set[str]:
    """Returns the unusual arguments that a module's own forward names."""
    parameters = list(inspect.signature(original_class(module).forward).parameters.values())[2:]
    return {x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)} - _USUAL_ARGUMENTS


def _guess(layer: Any) -> Layout | None:
    """Returns the layout that the names and the shapes of a layer's children suggest."""
    module = layer.self_attn
    branches = next((pair for pair in _BRANCHES if layer._modules.keys() >= {*pair[0], *pair[1]} - {None}), None)
    qkv = next((names for names in _PROJECTIONS if module._modules.keys() >= {*names, "o_proj"}), None)
    dim = getattr(module, "head_dim", None)
    if branches is None or qkv is None or not isinstance(dim, int) or dim < 2 or dim % 2:
        return None
    *first, proj = layers = [base_of(module._modules[name]) for name in (*qkv, "o_proj")]
    if not all(isinstance(x, nn.Linear) for x in layers):
        return None
    heads, width = proj.in_features // dim, sum(x.out_features for x in first)
    groups = (width // dim - heads) // 2
    if groups < 1 or heads % groups or (heads * dim, (heads + 2 * groups) * dim) != (proj.in_features, width):
        return None
    has_qk_norm = all(recognize.is_norm(module._modules.get(name)) for name in ("q_norm", "k_norm"))
    return Layout(*branches, qkv, Heads(heads, groups, dim, interleaved=False, batch_first=True), has_qk_norm)


def _has_only_known_parts(layer: Any, layout: Layout) -> bool:
    """Returns whether nothing but the parts of the layout has parameters or drops values, and QK norm is ours."""
    known = tuple(f"{name}." for name in ("mlp", *norm_names(layout), *projection_names(layout)))
    if not all(name.startswith(known) for name, _ in layer.named_parameters()):
        return False
    if recognize.has_dropout(layer) or recognize.has_dropout(layer.self_attn):
        return False
    if not layout.has_qk_norm:
        return True
    norms = layer.self_attn.q_norm, layer.self_attn.k_norm
    if any(recognize.obstacle(x) or recognize.shape_of(x.weight) != (layout.heads.dim,) for x in norms):
        return False
    kind, other = map(recognize.norm_kind, norms)
    if kind is None or kind != other or kind.centered or any(len(list(x.parameters())) > 1 for x in norms):
        return False
    return bool(getattr(norms[0], kind.eps_name) == getattr(norms[1], kind.eps_name))


class _Probe:
    """One run of a layer's own code on stand-ins, beside what the layout says that it gives."""

    def __init__(self, layer: Any, layout: Layout, gain: float = 1.0, rotated: int | None = None) -> None:
        draw, heads = recognize.drawer(), layout.heads
        self._layer, self._layout, self._x = layer, layout, draw(_BATCH, _TOKENS, _HIDDEN)
        self._tables = RotaryTables(*draw(2, _BATCH, _TOKENS, heads.dim if rotated is None else rotated))
        self._qkv, self._mlp = draw(heads.width, _HIDDEN) * gain / _HIDDEN**0.5, draw(_HIDDEN, _HIDDEN)
        self._proj = draw(_HIDDEN, heads.heads * heads.dim) / (heads.heads * heads.dim) ** 0.5
        self._gains = {name: draw(heads.dim if "." in name else _HIDDEN) for name in norm_names(layout)}
        self.cache_keywords: tuple[str, ...] = ()

    def agrees(self, with_cache: bool = False) -> bool:
        """Returns whether the layer's code gives the layout's result, and its gradient."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        ALL_ATTENTION_FUNCTIONS[_PROBE] = self._attention
        try:
            pair = recognize.tried(
                lambda: [self._with_gradient(run, with_cache) for run in (self._own, self._expected)]
            )
        finally:
            del ALL_ATTENTION_FUNCTIONS[_PROBE]
        return pair is not None and bool(((pair[0] - pair[1]).norm(dim=-1) <= 1e-4 * pair[1].norm(dim=-1)).all())

    @torch.enable_grad()
    def _with_gradient(self, run: Callable[[Tensor, bool], Tensor], with_cache: bool) -> Tensor:
        """Returns a result, stacked on a gradient of its input."""
        x = self._x.clone().requires_grad_()
        y = run(x.clone(), with_cache)
        return torch.stack((y.detach(), *torch.autograd.grad(y, x, self._x.flip(0))))

    def update(self, key: Tensor, value: Tensor, layer_idx: int, **keywords: Any) -> tuple[Tensor, Tensor]:
        """Stands for a KV cache. Newer releases of transformers pass it the layer's other arguments as `kwargs`."""
        if layer_idx != self._layer.self_attn.layer_idx or keywords.keys() - {"kwargs"}:
            raise ValueError("The cache is called in an unknown way")
        self.cache_keywords = self.cache_keywords or tuple(keywords)
        return key.flip(2), value.flip(3)

    def _own(self, x: Tensor, with_cache: bool) -> Any:
        layer, module, layout, heads = self._layer, self._layer.self_attn, self._layout, self._layout.heads
        sizes = [count * heads.dim for count in (heads.heads, heads.groups, heads.groups)]
        weights = *(self._qkv.split(sizes) if len(layout.qkv) > 1 else [self._qkv]), self._proj
        parts = {name: self._norm(name) for name in self._gains}
        parts |= {name: _linear(weight) for name, weight in zip(projection_names(layout), weights, strict=True)}
        inner = {name.removeprefix("self_attn."): part for name, part in parts.items() if "." in name}
        config = copy.copy(module.config)
        config._attn_implementation_internal = _PROBE
        attention = recognize.stand_in(
            module, _modules=module._modules | inner, config=config, attention_dropout=_DROPOUT
        )
        modules = layer._modules | parts | {"self_attn": attention, "mlp": self._gated}
        forward = recognize.stand_in(layer, _modules=modules, gradient_checkpointing=False)
        positions = 10**6 + torch.arange(_TOKENS, device="cpu")[None]  # Some models scale late queries.
        arguments = {"attention_mask": _MASK, "position_embeddings": tuple(self._tables), "position_ids": positions}
        if with_cache:
            arguments["cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"] = self
        return forward(x, **arguments)

    def _expected(self, x: Tensor, with_cache: bool) -> Tensor:
        layout, module = self._layout, self._layer.self_attn
        gains, norm = self._gains, None
        if layout.has_qk_norm:
            norm = QKNorm(gains["self_attn.q_norm"], gains["self_attn.k_norm"], _EPS, zero_centered_gamma=False)
        packed = F.linear(self._norm(layout.attention.before)(x), self._qkv)
        query, key, value = reference.prepare_qk(
            packed, layout.heads, QKSteps(norm, self._tables if layout.rotates else None)
        )
        if with_cache:
            key, value = self.update(key, value, module.layer_idx)
        attended, _ = self._attention(module, query, key, value, _MASK, _DROPOUT, module.scaling)
        x = x + self._norm(layout.attention.after)(F.linear(attended.flatten(2), self._proj))
        return x + self._norm(layout.mlp.after)(self._gated(self._norm(layout.mlp.before)(x)))

    def _norm(self, name: str | None) -> Callable[[Tensor], Tensor]:
        return lambda x: x if name is None else F.rms_norm(x, x.shape[-1:], self._gains[name], _EPS)

    def _gated(self, x: Tensor) -> Tensor:
        return (x @ self._mlp).tanh()

    @staticmethod
    def _attention(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        dropout: float,
        scaling: float,
        **options: Any,
    ) -> tuple[Tensor, None]:
        given = {name for name, option in options.items() if option is not None}
        if attention_mask is not _MASK or dropout != _DROPOUT or given - _HARMLESS_OPTIONS:
            raise ValueError("Attention is called in an unknown way")
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * scaling  # With no softmax, which large projections would saturate.
        return (scores @ value).transpose(1, 2).contiguous(), None


def _linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: F.linear(x, weight)
