"""What converted modules become. Each keeps its identity and its attributes, and gains one of these as a base class."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx, nn

from ottava._blocks import linear, mlp
from ottava._blocks.function import BlockCall
from ottava._blocks.gemm import Affine
from ottava._blocks.norm import normalize
from ottava._blocks.padding import suits_fp8
from ottava._compile import operators
from ottava._compile.trace import Compilable, one_operator
from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._core.specs import Activation, Norm
from ottava._nn import checks, fusion
from ottava._nn.fusion import Child, Feature, LayerParts, in_use
from ottava._nn.scaled import Scaled
from ottava._ops import admission
from ottava._scaling.plan import Plan, SharedInput
from ottava._scaling.region import Settings, autocast, current_region
from ottava._scaling.state import ModuleScaling
from ottava._weights.weight import is_stored
from ottava.recipe import DelayedScaling

MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")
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
def _subclass(mixin: Any, original: Any) -> Any:
    attributes = {"_mixin": mixin, "_original": original}
    ours, theirs = (list(inspect.signature(kind.forward).parameters)[1] for kind in (mixin, original))
    if ours != theirs:

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            """The input keeps its keyword."""
            if theirs in kwargs:
                args = *args, kwargs.pop(theirs)
            return mixin.forward(self, *args, **kwargs)

        attributes["forward"] = forward
    if issubclass(mixin, _WithGemms) and hasattr(original, "reset_parameters"):

        def reset_parameters(self: Any, *args: Any, **kwargs: Any) -> None:
            original.reset_parameters(self, *args, **kwargs)
            self._forget_scales()

        attributes["reset_parameters"] = reset_parameters
    return type(original.__name__, (mixin, original), attributes)


def _blank(mixin: type, original: type) -> Converted:
    return object.__new__(_subclass(mixin, original))


def original_class(module: nn.Module) -> Any:
    """Returns the class that a module had before it was converted."""
    return module._original if isinstance(module, Converted) else type(module)


def become(module: Any, mixin: type, **attributes: Any) -> None:
    """Gives a module `mixin` as a base class, and these attributes."""
    module.__class__ = _subclass(mixin, original_class(module))
    module.__dict__.update(attributes)
    module._handle = operators.handle_for(module)


def scaling(gemms: int, settings: Settings) -> dict[str, Any]:
    """Returns the attributes of a module that runs with these `settings` when it is outside every region."""
    if isinstance(settings.recipe, DelayedScaling):  # The end of a region is what updates its scales.
        memory: Any = "lean" if settings.lean else "default"
        local = copy.copy(settings.recipe)
        local.reduce_amax = False  # Not every rank need run every module.
        region = autocast(recipe=local, memory=memory, emulate=settings.emulate)
        return {"_scaling": ModuleScaling(gemms), "_own_region": region}
    return {"_scaling": ModuleScaling(gemms, settings), "_own_region": None}


def _beyond_kernels(x: object) -> str:
    """Returns what keeps Ottava's kernels from running on this input, or an empty string if nothing does."""
    if torch_internals.is_traced() or isinstance(x, fx.Proxy):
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


@torch_internals.not_traced
def _report_fallback(fp8_by_default: bool, reason: str) -> None:
    """Warns that a call leaves FP8, if it was to run in FP8. An export, which outlives the warning, is refused."""
    region = current_region()
    if not (fp8_by_default if region is None else region.settings.recipe is not None):
        return
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            "A converted model cannot be exported in FP8, because the graph would need Ottava to run. To export it in "
            "high precision, call torch.export.export inside ottava.autocast(enabled=False)"
        )
    warn_once(f"A converted layer runs its own forward, and not in FP8, because {reason}.")


def _or_own_forward(forward: _F) -> _F:
    """Makes a module with GEMMs run the `forward` of its original class on an input that is `_beyond_kernels`."""
    first = forward.__wrapped__.__code__.co_varnames[1]  # type: ignore[attr-defined]

    def wrapper(self: "_WithGemms", *args: Any, **kwargs: Any) -> Any:
        if not (reason := _beyond_kernels(args[0] if args else kwargs.get(first))):
            return forward(self, *args, **kwargs)
        self._leave_fp8(reason)
        return self._original.forward(self, *args, *kwargs.values())

    wrapper.__code__ = wrapper.__code__.replace(co_name=forward.__qualname__)  # Recompiles are limited for each code.
    return cast(_F, functools.wraps(forward)(wrapper))


class _WithGemms(Converted, Scaled):
    _own_region: autocast | None
    _fused_scaling: ModuleScaling | None = None  # That of the MLP which runs this layer's GEMM.
    _stores_fp8 = False  # Export puts plain fake tensors in place of the weights, so they cannot tell.
    _casts_input = True

    def _region(self) -> AbstractContextManager[None]:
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
        if self._stores_fp8 and torch_internals.graph_is_recorded():
            raise NotImplementedError(
                "A model with weights that are stored in FP8 cannot be traced or exported, because the graph would "
                "need Ottava to run. Load its state dict into a model that was not converted, and use that one"
            )
        _report_fallback(self._own_region is not None or self._scaling.default.recipe is not None, reason)

    def _forget_scales(self) -> None:
        self._scaling.forget()
        if self._fused_scaling is not None:
            self._fused_scaling.forget()


class ConvertedLinear(_WithGemms):
    """An `nn.Linear` or a Hugging Face `Conv1D` that runs as the linear block."""

    weight: Tensor
    bias: Tensor | None
    _transposed: bool  # Whether the weight is `[in, out]`.
    _shared: SharedInput | None

    @_or_own_forward
    @one_operator
    def forward(self, input: Tensor) -> Tensor:
        shared = self._shared
        with self._region():
            plan, inputs = self._block_inputs(input)
            if shared is None or not shared.is_open or not plan.is_quantized:
                return linear.linear(plan, inputs, twice=True)
            shared.begin(input)
            y = linear.linear(plan._replace(gemms=(plan.gemms[0]._replace(shared=shared),)), inputs, twice=True)
            shared.end()
            if shared.reused:
                self._scaling.leave_unused("input")
            return y

    def _one_block(self, arguments: dict[str, Any]) -> BlockCall | None:
        if self._transposed or not suits_fp8(*self.weight.shape):
            return None
        return linear.call(*self._block_inputs(arguments["input"]))

    def _block_inputs(self, x: Tensor) -> tuple[Plan, linear.Inputs]:
        """Returns the plan of a call and the inputs of its block, once those are known to fit each other."""
        weight, bias = self.weight.t() if self._transposed else self.weight, self.bias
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


class ConvertedMLP(_WithGemms):
    """A module that computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and runs as the MLP block."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any
    _activation: Activation
    _act_kind: type

    @_or_own_forward
    @one_operator
    def forward(self, x: Tensor) -> Tensor:
        if (decision := fusion.note(self, fusion.choose(self._parts()))).path == fusion.Path.MODULES:
            warn_once(
                f"A converted MLP calls its layers one by one, which is slower than fused, because {decision.reason}."
            )
            return self._original.forward(self, x)
        with self._region():
            return mlp.mlp(*self._block_inputs(x), twice=True)

    def _one_block(self, arguments: dict[str, Any]) -> BlockCall | None:
        if fusion.note(self, fusion.choose(self._parts())).path == fusion.Path.MODULES:
            return None
        return mlp.call(*self._block_inputs(arguments["x"])) if suits_fp8(*self.down_proj.weight.shape) else None

    def _block_inputs(self, x: Tensor) -> tuple[Plan, mlp.Inputs]:
        """Returns the plan of a call and the inputs of its block, once those are known to fit each other."""
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        ffn, hidden = gate.weight.shape
        bias1, bias2 = () if gate.bias is None else (gate.bias, up.bias), () if down.bias is None else (down.bias,)
        checks.shaped("up_proj.weight", up.weight, ffn, hidden)
        checks.stacked("gate_proj.bias and up_proj.bias together", bias1, 2 * ffn)
        checks.shaped("down_proj.weight", down.weight, hidden, ffn)
        checks.stacked("down_proj.bias", bias2, hidden)
        x = checks.block_input(self, x, hidden, gate.weight, up.weight, *bias1, down.weight, *bias2)
        plan = self._plan(x, gate.weight)
        fc1 = Affine(self._weight(plan.gemms[0], [gate.weight, up.weight]), bias1)
        return plan, mlp.Inputs(
            x, None, fc1, self._activation, Affine(self._weight(plan.gemms[1], [down.weight]), bias2)
        )

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of this MLP."""
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        children = [Child(name, layer, ConvertedLinear) for name, layer in zip(MLP_LAYERS, layers, strict=True)]
        children.append(Child("act_fn", self.act_fn, self._act_kind))
        if not all(isinstance(layer, ConvertedLinear) for layer in layers):
            return LayerParts(children)
        features = {
            Feature.UNLIKE_PARTS: (gate.weight.dtype, gate.bias is None) != (up.weight.dtype, up.bias is None),
            Feature.STORED_PARTS: is_stored(gate.weight) or is_stored(up.weight) or is_stored(down.weight),
        }
        return LayerParts(children, in_use(features))


class ConvertedNorm(Converted):
    """A LayerNorm or an RMSNorm that runs as the norm block."""

    weight: Tensor
    _eps_name: str
    _centered: bool
    _zero_centered_gamma: bool

    def forward(self, x: Tensor) -> Tensor:
        # The compiler fuses a norm with its neighbours. And each kind has its own rule for mixed dtypes.
        if torch.compiler.is_compiling() or _beyond_kernels(x) or x.dtype != self.weight.dtype:
            return self._original.forward(self, x)
        weight, bias, eps = self.weight, getattr(self, "bias", None), getattr(self, self._eps_name)
        checks.shaped("bias", bias, len(weight))
        checks.fits(self, x, len(weight), weight, bias)
        eps = torch.finfo(torch.float32).eps if eps is None else float(eps)
        return normalize(x, Norm(weight, bias, eps, self._centered, self._zero_centered_gamma), twice=True)
