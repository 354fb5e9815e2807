"""A Hugging Face decoder layer that runs as fused blocks on its children's parameters."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ottava._blocks import layer, linear, mlp
from ottava._blocks.attention import Attention
from ottava._blocks.function import may_be_checkpointed
from ottava._blocks.norm import normalize
from ottava._compile.trace import fits_one_operator, one_operator
from ottava._convert import adapters, attention, masks
from ottava._convert.modules import IDLE_HOOKS, Projection, WithGemms, beyond_kernels, converted_class, linear_parts
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._core.specs import Heads, Norm, QKNorm, QKSteps, RotaryTables
from ottava._core.tensors import autocast_dtype
from ottava._nn import checks, fusion
from ottava._nn.fusion import Child, Feature, LayerParts, in_use
from ottava._ops.attention import Allowed


class Branch(NamedTuple):
    """The names of the norms around attention, or around the MLP."""

    before: str
    after: str | None = None


class Layout(NamedTuple):
    """What a decoder layer has been seen to compute."""

    attention: Branch
    mlp: Branch
    qkv: tuple[str, ...]  # The names of the projections in `self_attn`: three, or one that packs them.
    heads: Heads
    has_qk_norm: bool
    rotates: bool = True
    rotates_partly: bool = False  # Whether tables that are narrower than a head rotate its leading channels.
    cache_keywords: tuple[str, ...] | None = None  # Those that it passes to a cache's `update`. None is unknown.
    untried: tuple[str, ...] = ()  # The arguments that it, or its attention, names beyond the usual ones.


class ConvertedDecoderLayer(WithGemms):
    """Runs four blocks, as one node if it can: the norm with QKV, attention, the output projection, and the MLP.

    Its own scaling state is that of the joint QKV projection. The other GEMMs use that of their own modules. An MLP
    with experts is called as a module, because it has the model's own router.
    """

    self_attn: Any
    mlp: Any
    _casts_input = False
    _layout: Layout
    _kinds: dict[tuple[str, ...], tuple[Any, Any]]  # By path, the mixin and the class of each child that is no GEMM.
    _code: list[tuple[Any, str, Any]]  # The functions that its own forward runs, each with its holder and its name.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_code"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def _start(self) -> None:
        """Notes the code that was recognized, which a patch may later replace, and asks for masks as patterns."""
        self._code = []
        for kind in (self._original, self._kinds["self_attn",][1]):
            forward = inspect.unwrap(kind.forward)
            names = [name for name in forward.__code__.co_names if inspect.isfunction(forward.__globals__.get(name))]
            self._code.append((vars(kind), "forward", vars(kind).get("forward")))
            self._code += [(forward.__globals__, name, forward.__globals__[name]) for name in names]
        masks.serve(getattr(self.self_attn, "config", self))

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(self._original.forward).parameters)[2:] if args else []
        x, arguments = hidden_states, dict(zip(names, args, strict=False)) | kwargs
        feature = Feature.DECODING if self._decodes_without_plan(x) else None
        if feature is None and beyond_kernels(x):  # Its children then warn if they leave FP8.
            feature = Feature.BEYOND_KERNELS
        is_apart = feature is not None
        if torch.compiler.is_compiling():
            if isinstance(mask := arguments.get("attention_mask"), masks.Mask):
                arguments["attention_mask"] = mask.dense()
            has_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values"))
            is_apart = is_apart or has_cache or self._has_experts or not fits_one_operator(self)
        elif feature is not None:  # Compiled code notes nothing, because a compiled checkpoint refuses side effects.
            fusion.note(self, fusion.choose(LayerParts(features=[feature])))
        return self._unfused(x, arguments) if is_apart else self._fused(x, **arguments)

    def _unfused(self, x: Tensor, arguments: dict[str, Any]) -> Any:
        return self._original.forward(self, x, **_with_document_mask(self, x, arguments))

    @property
    def _has_experts(self) -> bool:
        return ("mlp",) not in self._kinds

    def _result_dtype(self, x: Tensor, mixed: torch.dtype | None) -> torch.dtype:
        return x.dtype if mixed is None else torch.promote_types(x.dtype, mixed)

    @one_operator
    def _fused(self, x: Tensor, **given: Any) -> Any:
        """Runs the layer as far fused as it can be."""
        arguments = dict(given)
        mask, tables = arguments.pop("attention_mask", None), arguments.pop("position_embeddings", None)
        cache = arguments.pop("cache" if "cache" in arguments else "past_key_values", None)
        parts = self._parts()
        takes = bool(parts.weights) and self._takes(x, tables, cache, arguments)
        how, feature = self._attention(x, mask, cache, arguments) if takes else (None, Feature.OTHER_ARGUMENTS)
        features = parts.features if feature is None else [*parts.features, feature]
        decision = fusion.note(self, fusion.choose(parts._replace(features=features, tokens=x.shape[:-1].numel())))
        if decision.path == fusion.Path.MODULES:
            warn_once(
                f"A converted decoder layer calls its modules one by one, which is slower, because {decision.reason}."
            )
            return self._unfused(x, given)
        with self._region():
            if decision.path == fusion.Path.ONE_NODE and how is not None:
                return self._one_node(x, tables, how)
            return self._mlp_branch(self._attention_branch(x, mask, tables, cache, arguments))

    def _attention(
        self, x: Tensor, mask: Any, cache: Any, options: dict[str, Any]
    ) -> tuple[Attention | None, Feature | None]:
        """Returns how attention would run inside one node, or else what keeps this call from being one."""
        (batch, tokens, _), (heads, groups, dim, *_), module = x.shape, self._layout.heads, self._modules["self_attn"]
        if cache is not None:
            return None, Feature.KV_CACHE
        if (pattern := attention.pattern_of(module, x, batch, tokens, mask, options)) is None:
            return None, Feature.SDPA  # It may cost a dense mask, so the report names it ahead of what follows.
        if self._layout.attention.after is not None:
            return None, Feature.POST_NORM
        if autocast_dtype(x) not in (None, x.dtype):
            return None, Feature.WIDE_RESIDUAL
        if attention.packs_rows(pattern, batch):
            return None, Feature.PACKED_ROWS
        shapes = (batch, heads, tokens, dim), (batch, groups, tokens, dim)
        how = attention.how_to_attend(module, x, *shapes, pattern)
        return how, Feature.SDPA if how is None else None

    def _one_node(self, x: Tensor, tables: Any, how: Attention) -> Tensor:
        """Returns the layer's result from one autograd node."""
        layout, modules = self._layout, cast(Any, self._modules)
        norms = modules[layout.attention.before]._spec(x), modules[layout.mlp.before]._spec(x)
        steps, (qkv, proj) = self._qk_steps(x, tables), self._projections(x)
        mlp_plan, second = self.mlp._block_inputs(x)
        owner = adapters.base_of(self.self_attn.o_proj)
        plan, proj_plan = self._plan(x, qkv.weights[0]), owner._plan(x, proj.weights[0])
        parameters = layer.Parameters(
            attention_norm=norms[0],
            qkv=self._affine(plan.gemms[0], qkv),
            heads=layout.heads,
            proj=owner._affine(proj_plan.gemms[0], proj),
            proj_input_is_kept=True,
            mlp_norm=norms[1],
            fc1=second.fc1,
            activation=second.activation,
            fc2=second.fc2,
        )
        double_backward = not how.dropout
        inputs = layer.Inputs(
            x, parameters, how, None, 0.0, steps, double_backward, has_last_step=may_be_checkpointed()
        )
        call = layer.call(plan._replace(gemms=plan.gemms + proj_plan.gemms + mlp_plan.gemms), inputs)
        return call.apply([x] if double_backward else (), are_saved=True)

    def _attention_branch(self, x: Tensor, mask: Any, tables: Any, cache: Any, options: dict[str, Any]) -> Tensor:
        """Returns `x` plus the result of attention."""
        layout, module = self._layout, self.self_attn
        normalized, norm = self._branch_input(x, layout.attention)
        steps, (qkv, proj) = self._qk_steps(x, tables), self._projections(normalized)
        plan = self._plan(normalized, qkv.weights[0])
        inputs = linear.Inputs(normalized, norm, self._affine(plan.gemms[0], qkv))
        query, key, value, residual = linear.linear_to_prepared_heads(plan, inputs, layout.heads, steps)
        if cache is not None:
            keywords = dict.fromkeys(layout.cache_keywords or (), options)
            key, value = cache.update(key, value, module.layer_idx, **keywords)

        attended = attention.attention(module, query, key, value, mask, options)
        owner, attended = adapters.base_of(module.o_proj), attended.flatten(2)
        plan = owner._plan(attended, proj.weights[0])
        affine, x = owner._affine(plan.gemms[0], proj), x if norm is None else residual
        in_epilogue = norm is not None and layout.attention.after is None
        inputs = linear.Inputs(attended, None, affine, x_is_kept=True, residual=x if in_epilogue else None)
        y = linear.linear(plan, inputs, double_backward=True)
        return y if in_epilogue else x + self._branch_output(y, layout.attention)

    def _mlp_branch(self, x: Tensor) -> Tensor:
        """Returns `x` plus the result of the MLP."""
        if self._has_experts:
            return x + self._branch_output(self.mlp(getattr(self, self._layout.mlp.before)(x)), self._layout.mlp)
        normalized, norm = self._branch_input(x, self._layout.mlp)
        plan, inputs = self.mlp._block_inputs(normalized)
        in_epilogue = norm is not None and self._layout.mlp.after is None
        y = mlp.mlp(plan, inputs._replace(norm=norm, residual=in_epilogue), double_backward=True)
        return y if in_epilogue else x + self._branch_output(y, self._layout.mlp)

    def _projections(self, x: Tensor) -> tuple[Projection, Projection]:
        """Returns the QKV projection and the output projection, once they are known to fit `x`."""
        heads, hidden = self._layout.heads, x.shape[-1]
        qkv = self._checked(self._layers(), x, hidden, heads.width)
        return qkv, self._checked([self.self_attn.o_proj], x, heads.heads * heads.dim, hidden)

    def _branch_input(self, x: Tensor, branch: Branch) -> tuple[Tensor, Norm | None]:
        """Returns the input of a branch's first block, and the norm that the block is to apply.

        If `torch.autocast` computes in another dtype than that of `x`, the norm and the residual stay in that of `x`.
        """
        norm, dtype = getattr(self, branch.before)._spec(x), autocast_dtype(x) or x.dtype
        return (x, norm) if dtype == x.dtype else (normalize(x, norm, double_backward=True).to(dtype), None)

    def _branch_output(self, y: Tensor, branch: Branch) -> Tensor:
        return y if branch.after is None else getattr(self, branch.after)(y)

    def _qk_steps(self, x: Tensor, tables: Any) -> QKSteps:
        rotary = RotaryTables(*(table.contiguous() for table in tables)) if self._layout.rotates else None
        if not self._layout.has_qk_norm:
            return QKSteps(None, rotary)
        query, key = self.self_attn.q_norm, self.self_attn.k_norm
        weights = query.weight.contiguous(), key.weight.contiguous()
        checks.fits(self, x, x.shape[-1], *weights, any_dtype=True)
        for weight in weights:
            checks.shaped("the weight of a QK norm", weight, self._layout.heads.dim)
        return QKSteps(QKNorm(*weights, query._eps(), query._zero_centered_gamma), rotary)

    def _takes(self, x: Any, tables: Any, cache: Any, options: dict[str, Any]) -> bool:
        """Returns whether these arguments are like those with which the layer was recognized."""
        layout = self._layout
        if not isinstance(x, Tensor) or x.ndim != 3 or (cache is not None and layout.cache_keywords is None):
            return False
        if any(options.get(name) is not None for name in layout.untried):
            return False
        if not layout.rotates:
            return True
        if not (isinstance(tables, tuple | list) and len(tables) == 2 and all(type(t) is Tensor for t in tables)):
            return False
        cos, sin = tables
        if cos.ndim != 3 or cos.shape != sin.shape or cos.shape[:2] not in (x.shape[:2], (1, x.shape[1])):
            return False
        is_partial = layout.rotates_partly and 0 < cos.shape[2] < layout.heads.dim and cos.shape[2] % 2 == 0
        is_plain = all(t.device == x.device and t.itemsize in (2, 4) and not t.requires_grad for t in tables)
        return is_plain and (cos.shape[2] == layout.heads.dim or is_partial)

    def _layers(self) -> list[Any]:
        """Returns the linear layers whose GEMM runs with its own scaling state, or the adapters that wrap them."""
        children = self.self_attn._modules
        return [children[name] for name in self._layout.qkv if name in children]

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of this layer, whatever its arguments."""
        children = []
        for path, (mixin, original) in self._kinds.items():
            child: Any = self
            for name in path:
                child = None if child is None else child._modules.get(name)
            kind = original if mixin is None else converted_class(mixin, original)
            children.append(Child(".".join(path), child, kind, IDLE_HOOKS))
        if not all(isinstance(child.module, child.kind) for child in children):
            return LayerParts(children)
        module, layout = self.self_attn, self._layout
        projections = linear_parts(module, layout.qkv, ["o_proj"])
        is_pruned = projections.weights and sum(map(len, projections.weights[: len(layout.qkv)])) != layout.heads.width
        drops = any(child.module.p for child in children if child.kind is nn.Dropout)
        is_patched = any(holder.get(name) is not function for holder, name, function in self._code)
        features = {
            Feature.OTHER_ATTENTION: module.config._attn_implementation != "sdpa" or not Allowed.now().flash,
            Feature.CHANGED: is_pruned or drops or is_patched,
            Feature.EXPERTS: self._has_experts,
        }
        parts = LayerParts(children, in_use(features)).plus(projections)
        return parts if self._has_experts else parts.plus(self.mlp._parts())


def hook_unfused_layers(layers: Collection[Any]) -> None:
    """Makes the decoder layers that are not fused honour `cu_seq_lens_q`, if others of their stack are fused."""
    fused = {id(each.self_attn.config) for each in layers if isinstance(each, ConvertedDecoderLayer)}
    for each in layers:
        is_left = not isinstance(each, ConvertedDecoderLayer) and id(each.self_attn.config) in fused
        if is_left and _before_unfused_layer not in torch_internals.hooks_of(each):
            each.register_forward_pre_hook(_before_unfused_layer, with_kwargs=True)


def _before_unfused_layer(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if isinstance(module, ConvertedDecoderLayer) or not args:  # A later call of `convert` may have fused it.
        return None
    return args, _with_document_mask(module, args[0], kwargs)


def _with_document_mask(module: Any, x: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a layer's own `forward`, with a mask that separates the documents of `cu_seq_lens_q`."""
    if arguments.get("cu_seq_lens_q") is None or "attention_mask" not in arguments:
        return arguments
    (batch, tokens, _), mask = x.shape, arguments["attention_mask"]
    return arguments | {"attention_mask": attention.document_mask(module.self_attn, x, batch, tokens, mask, arguments)}
