"""What converted modules become. Each keeps its identity and its attributes, and gains one of these as a base class."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ottava._blocks import linear, mlp
from ottava._blocks.function import BlockCall
from ottava._blocks.gemm import Affine
from ottava._blocks.low_rank import LowRank
from ottava._blocks.norm import normalize
from ottava._blocks.padding import suits_fp8
from ottava._compile import operators
from ottava._compile.trace import Compilable, one_operator
from ottava._convert import adapters
from ottava._convert.dtensor import parallel_linear
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._core.specs import Activation, Norm
from ottava._core.tensors import autocast_dtype, is_dtensor
from ottava._nn import checks, fusion
from ottava._nn.fusion import Child, Feature, LayerParts, in_use
from ottava._nn.scaled import Scaled
from ottava._ops import admission
from ottava._scaling.plan import GemmPlan, Plan, SharedInput
from ottava._scaling.region import Settings, autocast, current_region
from ottava._scaling.state import ModuleScaling
from ottava._weights.weight import can_join
from ottava.recipe import DelayedScaling

# The Python modules whose hooks do nothing in a fused call. Those of transformers collect attention weights, which
# SDPA does not give.
IDLE_HOOKS = ("transformers.utils.output_capturing", "ottava._convert.neighbours")
_F = TypeVar("_F", bound=Callable[..., Any])


class Converted(Compilable):
    """The base of all converted modules. A converted class keeps its name, because other libraries go by it."""

    _mixin: type["Converted"]
    _original: type[nn.Module]

    def _get_name(self) -> str:
        return f"Ottava{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._mixin, self._original), {k: v for k, v in self.__getstate__().items() if k != "_fusion"}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(prefix + "_extra_state", None)  # From a model that was trained with Transformer Engine's layers.
        super()._load_from_state_dict(state_dict, prefix, *args)


@functools.cache
def converted_class(mixin: Any, original: Any) -> Any:
    """Returns the class that a module of the `original` class gets when it is converted."""
    attributes = {"_mixin": mixin, "_original": original}
    ours, theirs = (list(inspect.signature(kind.forward).parameters)[1] for kind in (mixin, original))
    if ours != theirs:

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            """The input keeps its keyword."""
            if theirs in kwargs:
                args = *args, kwargs.pop(theirs)
            return mixin.forward(self, *args, **kwargs)

        attributes["forward"] = forward
    if issubclass(mixin, WithGemms) and hasattr(original, "reset_parameters"):

        def reset_parameters(self: Any, *args: Any, **kwargs: Any) -> None:
            original.reset_parameters(self, *args, **kwargs)
            self._forget_scales()

        attributes["reset_parameters"] = reset_parameters
    return type(original.__name__, (mixin, original), attributes)


def _blank(mixin: type, original: type) -> Converted:
    return object.__new__(converted_class(mixin, original))


def original_class(module: nn.Module) -> Any:
    """Returns the class that a module had before it was converted."""
    return module._original if isinstance(module, Converted) else type(module)


def become(module: Any, mixin: type, **attributes: Any) -> None:
    """Gives a module `mixin` as a base class, and these attributes."""
    module.__class__ = converted_class(mixin, original_class(module))
    module.__dict__.update(attributes)
    module._handle = operators.handle_for(module)


def scaling(gemms: int, settings: Settings, groups: int = 0) -> dict[str, Any]:
    """Returns the attributes of a module that runs with these `settings` when it is outside every region."""
    if isinstance(settings.recipe, DelayedScaling):  # The end of a region is what updates its scales.
        memory: Any = "lean" if settings.lean else "default"
        local = copy.copy(settings.recipe)
        local.reduce_amax = False  # Not every rank need run every module.
        region = autocast(recipe=local, memory=memory, emulate=settings.emulate)
        return {"_scaling": ModuleScaling(gemms, groups=groups), "_own_region": region}
    return {"_scaling": ModuleScaling(gemms, settings, groups), "_own_region": None}


def beyond_kernels(x: object) -> str:
    """Returns what keeps Ottava's kernels from running on this input, or an empty string if nothing does."""
    if torch_internals.is_transformed_or_traced() or isinstance(x, fx.Proxy):
        return "torch.func, forward-mode AD, tracing and export cannot see inside Ottava's kernels"
    if not isinstance(x, Tensor):
        return ""
    if x.dtype == torch.float64:
        return "its input is float64"
    if x.is_nested or x.layout != torch.strided:
        return "its input is nested or sparse"
    if not torch.compiler.is_compiling() and not admission.can_admit(x):
        return f"its input is a {type(x).__name__}"
    return ""


def is_decoding(x: Any) -> bool:
    """Returns whether `x` has one token of each sequence, and no backward pass or compiler is in play."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or x.ndim < 3 or x.is_nested:
        return False
    return x.shape[1] == 1 and not torch_internals.may_have_backward()


def _is_fp8_on(by_default: bool) -> bool:
    region = current_region()
    return by_default if region is None else region.settings.recipe is not None


@torch_internals.constant_under_dynamo
def _report_fallback(fp8_by_default: bool, reason: str) -> None:
    """Warns that a call leaves FP8, if it was to run in FP8. An export, which outlives the warning, is refused."""
    if not _is_fp8_on(fp8_by_default):
        return
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            "A converted model cannot be exported in FP8, because the graph would need Ottava to run. To export it in "
            "high precision, call torch.export.export inside ottava.autocast(enabled=False)"
        )
    warn_once(f"A converted layer runs its own forward, and not in FP8, because {reason}.")


def _or_own_forward(forward: _F) -> _F:
    """Makes a module with GEMMs run the `forward` of its original class in decoding, and `beyond_kernels`."""
    first = forward.__wrapped__.__code__.co_varnames[1]  # type: ignore[attr-defined]

    def wrapper(self: "WithGemms", *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        if not self._decodes_without_plan(x):
            if not (reason := beyond_kernels(x)):
                return forward(self, *args, **kwargs)
            self._leave_fp8(reason)
        return self._original.forward(self, *args, *kwargs.values())

    wrapper.__code__ = wrapper.__code__.replace(co_name=forward.__qualname__)  # Recompiles are limited for each code.
    return cast(_F, functools.wraps(forward)(wrapper))


class Projection(NamedTuple):
    """The parameters of linear layers that run as one GEMM."""

    weights: list[Tensor]
    biases: tuple[Tensor, ...]
    adapter: LowRank | None


class WithGemms(Converted, Scaled):
    """The base of the converted modules that run GEMMs."""

    _own_region: autocast | None
    _fused_scaling: ModuleScaling | None = None  # That of the MLP or the decoder layer which runs this layer's GEMM.
    _stores_fp8 = False  # Export puts plain fake tensors in place of the weights, so they cannot tell.
    _has_adapter_in_weights = False  # Whether PEFT's `ParamWrapper` is around it. This is tracked only for experts.
    _casts_input = True

    @property
    def fp8(self) -> bool:
        """Whether the latest forward rounded its inputs to FP8, be that its own or that of the layer which runs it."""
        latest = self._scaling.latest or (self._fused_scaling or self._scaling).latest
        return latest is not None and latest.recipe is not None

    @property
    def _fp8_by_default(self) -> bool:
        return self._own_region is not None or self._scaling.default.recipe is not None

    def _length(self, x: Tensor) -> int | None:
        return x.shape[1] if x.ndim == 3 else None

    def _decodes_without_plan(self, x: Any) -> bool:
        """Returns whether this is a step of decoding with weights in high precision, which PyTorch runs fastest."""
        if self._stores_fp8 or not is_decoding(x) or x.ndim != 3:
            return False
        return self._scaling.decodes_without_plan(x.device, x.shape[0])

    def _checked(self, layers: Sequence[Any], x: Tensor, width: int, height: int) -> Projection:
        """Returns the parameters of linear layers, and of their adapters, as one map from `width` to `height` features.

        It raises unless they fit those sizes, and the device and the dtype of `x`.
        """
        bases, mixed = [adapters.base_of(layer) for layer in layers], autocast_dtype(x)
        weights, biases = [base.weight for base in bases], [bias for base in bases if (bias := base.bias) is not None]
        checks.fits(self, x, x.shape[-1], *weights, *biases, any_dtype=mixed is not None)
        for parts, shape in ((weights, (height, width)), (biases, (height,))):
            if parts and (any(part.shape[1:] != shape[1:] for part in parts) or sum(map(len, parts)) != height):
                checks.stacked(" with ".join(checks.name_of(self, part) for part in parts), parts, *shape)
        if (adapter := adapters.low_rank(layers, mixed or x.dtype)) is not None:
            checks.fits(self, x, x.shape[-1], *adapter.downs, adapter.up, any_dtype=True)
            checks.shaped("lora_B", adapter.up, height, sum(map(len, adapter.downs)))
            for down in adapter.downs:
                checks.shaped("lora_A", down, len(down), width)
        return Projection(weights, tuple(biases), adapter)

    def _affine(self, plan: GemmPlan, projection: Projection) -> Affine:
        return Affine(self._weight(plan, projection.weights), projection.biases, projection.adapter)

    def _region(self) -> AbstractContextManager[None]:
        if self._has_adapter_in_weights or adapters.is_parametrized_by_lora(self):
            if _is_fp8_on(self._fp8_by_default):
                warn_once(
                    "A converted layer runs in high precision, because PEFT adds an adapter to its weights, and FP8 "
                    "would round most of that away. To keep experts in FP8, leave the projections of MLPs out of "
                    "target_modules."
                )
            return autocast(enabled=False)
        if self._own_region is None or current_region() is not None or self._scaling.recomputes_a_region():
            return super()._region()
        if operators.is_running() and torch_internals.running_node_number() is not None:
            raise RuntimeError(
                "A compiled model that was converted with DelayedScaling cannot find its scales when it is recomputed. "
                "Call it inside ottava.autocast(recipe=...), or convert it with the default recipe"
            )
        return self._own_region

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if any(key.startswith(prefix) for key in state_dict):
            self._forget_scales()

    def _leave_fp8(self, reason: str) -> None:
        """Warns that this call runs in high precision, if it would otherwise have run in FP8."""
        if self._stores_fp8 and torch_internals.graph_is_traced():
            raise NotImplementedError(
                "A model with weights that are stored in FP8 cannot be traced or exported, because the graph would "
                "need Ottava to run. Load ottava.export_state_dict(model) into a model that was not converted, and "
                "use that one"
            )
        _report_fallback(self._fp8_by_default, reason)

    def _forget_scales(self) -> None:
        self._scaling.forget()
        if self._fused_scaling is not None:
            self._fused_scaling.forget()


class ConvertedLinear(WithGemms):
    """An `nn.Linear` or a Hugging Face `Conv1D` that runs as the linear block."""

    weight: Tensor
    bias: Tensor | None
    _transposed: bool  # Whether the weight is `[in, out]`.
    _shared: SharedInput | None

    def forward(self, input: Tensor) -> Tensor:
        if is_dtensor(input) and is_dtensor(self.weight) and not self._transposed:
            return self._product(input, self.weight, self.bias)
        return self._whole(input)

    @torch_internals.not_compiled
    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns `F.linear` of these tensors, which may be DTensors."""
        if is_dtensor(x) and is_dtensor(weight):
            return parallel_linear(self._product, x, weight, bias)
        if reason := beyond_kernels(x):
            self._leave_fp8(reason)
            return F.linear(x, weight, bias)
        with self._region():
            return linear.linear(*self._inputs_with(x, weight, bias), double_backward=True)

    @_or_own_forward
    @one_operator
    def _whole(self, input: Tensor) -> Tensor:
        shared = self._shared
        with self._region():
            plan, inputs = self._block_inputs(input)
            if shared is None or not shared.is_open or not plan.is_quantized:
                return linear.linear(plan, inputs, double_backward=True)
            shared.begin(input)
            y = linear.linear(
                plan._replace(gemms=(plan.gemms[0]._replace(shared=shared),)), inputs, double_backward=True
            )
            shared.end()
            if shared.reused:
                self._scaling.leave_unused("input")
            return y

    def _one_node_call(self, arguments: dict[str, Any]) -> BlockCall | None:
        if self._transposed or not suits_fp8(*self.weight.shape):
            return None
        return linear.call(*self._block_inputs(arguments["input"]))

    def _block_inputs(self, x: Tensor) -> tuple[Plan, linear.Inputs]:
        """Returns the plan of a call and the inputs of its block, once those are known to fit each other."""
        return self._inputs_with(x, self.weight.t() if self._transposed else self.weight, self.bias)

    def _inputs_with(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Plan, linear.Inputs]:
        checks.shaped("bias", bias, len(weight))
        x = checks.block_input(self, x, weight.shape[1], weight, bias)
        plan = self._plan(x, weight)
        return plan, linear.Inputs(
            x, None, Affine(self._weight(plan.gemms[0], [weight]), () if bias is None else (bias,))
        )

    def _reads_only_parameters(self) -> bool:
        return "weight" in self._parameters and "bias" in self._parameters

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        return [(*x.shape[:-1], self.weight.shape[1 if self._transposed else 0])]


def linear_parts(owner: nn.Module, *groups: Sequence[str]) -> LayerParts:
    """Returns what limits the fusion of these linear layers of `owner`. The layers of each group share a GEMM."""
    children, features, matrices = [], [], []
    for names in groups:
        layers = [owner._modules.get(name) for name in names]
        for name, layer in zip(names, layers, strict=True):
            children += adapters.children(name, layer, ConvertedLinear)
        if not all(map(adapters.is_plain, layers)):
            features.append(Feature.OTHER_ADAPTER)
        bases = [adapters.base_of(layer) for layer in layers]
        if not all(isinstance(base, ConvertedLinear) for base in bases):
            continue
        matrices += (weights := [base.weight for base in bases])
        if len(bases) > 1:
            kinds = {(weight.dtype, base.bias is None) for weight, base in zip(weights, bases, strict=True)}
            features += in_use({Feature.UNLIKE_PARTS: len(kinds) > 1, Feature.STORED_PARTS: not can_join(weights)})
    return LayerParts(children, features, matrices)


class ConvertedMLP(WithGemms):
    """A module that computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and runs as the MLP block."""

    down_proj: Any
    _first: tuple[str, ...] = ("gate_proj", "up_proj")  # The names of the layers whose results are gated.
    _act_name = "act_fn"
    _activation: Activation
    _act_kind: type

    @_or_own_forward
    @one_operator
    def forward(self, x: Tensor) -> Tensor:
        if (decision := self._decide()).path == fusion.Path.MODULES:
            warn_once(
                f"A converted MLP calls its layers one by one, which is slower than fused, because {decision.reason}."
            )
            return self._original.forward(self, x)
        with self._region():
            return mlp.mlp(*self._block_inputs(x), double_backward=True)

    def _one_node_call(self, arguments: dict[str, Any]) -> BlockCall | None:
        if self._decide().path == fusion.Path.MODULES:
            return None
        if any(map(adapters.is_lora, self._layers())) or not suits_fp8(*self.down_proj.weight.shape):
            return None
        return mlp.call(*self._block_inputs(arguments["x"]))

    def _decide(self) -> fusion.Decision:
        """Returns how it runs when it is called itself, and notes that. With no weights given, that is one block."""
        return fusion.note(self, fusion.choose(self._parts()._replace(weights=())))

    def _block_inputs(self, x: Tensor) -> tuple[Plan, mlp.Inputs]:
        """Returns the plan of a call and the inputs of its block, once those are known to fit each other."""
        *first, down = self._layers()
        weight = adapters.base_of(first[0]).weight
        hidden, ffn = weight.shape[-1], len(weight) * len(first) // 2
        x = checks.block_input(self, x, hidden)
        projections = self._checked(first, x, hidden, 2 * ffn), self._checked([down], x, ffn, hidden)
        plan = self._plan(x, weight)
        fc1, fc2 = map(self._affine, plan.gemms, projections)
        return plan, mlp.Inputs(x, None, fc1, self._activation, fc2)

    def _layers(self) -> list[Any]:
        """Returns the linear layers whose GEMMs it runs, or the adapters that wrap them."""
        return [self._modules[name] for name in (*self._first, "down_proj")]

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of this MLP."""
        activation = Child(self._act_name, getattr(self, self._act_name), self._act_kind)
        return linear_parts(self, self._first, ["down_proj"]).plus(LayerParts([activation]))


class ConvertedNorm(Converted):
    """A LayerNorm or an RMSNorm that runs as the norm block."""

    weight: Tensor
    _eps_name: str
    _centered: bool
    _zero_centered_gamma: bool

    def forward(self, x: Tensor) -> Tensor:
        # The compiler fuses a norm with its neighbours. And each kind has its own rule for mixed dtypes.
        if torch.compiler.is_compiling() or beyond_kernels(x) or x.dtype != self.weight.dtype:
            return self._original.forward(self, x)
        if not is_decoding(x):
            return normalize(x, self._spec(x), double_backward=True)
        if self._centered or self._zero_centered_gamma or "bias" in self._parameters:
            return self._original.forward(self, x)
        weight = self.weight
        return F.rms_norm(x, weight.shape, weight, self._eps())  # One operator costs the host less than a block.

    def _spec(self, x: Tensor) -> Norm:
        """Returns the norm as a block takes it, once it is known to fit the width and the device of `x`."""
        weight, bias = self.weight, self._parameters.get("bias")
        checks.shaped("bias", bias, len(weight))
        checks.fits(self, x, len(weight), weight, bias, any_dtype=True)
        return Norm(weight, bias, self._eps(), self._centered, self._zero_centered_gamma)

    def _eps(self) -> float:
        eps = getattr(self, self._eps_name)
        return torch.finfo(torch.float32).eps if eps is None else float(eps)
