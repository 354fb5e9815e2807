"""The stacked experts of a Hugging Face model: what they compute, and what they become."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ottava._compile.trace import one_operator
from ottava._convert import adapters, recognize
from ottava._convert.modules import WithGemms, beyond_kernels, original_class
from ottava._core import torch_internals
from ottava._core.specs import Activation
from ottava._nn.mlp import ACTIVATIONS
from ottava._nn.moe.experts import ExpertsLayout, run_experts
from ottava._ops.reference import activations

# Any other is a kernel that the user has chosen, and may communicate.
_PLAIN_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
_HIDDEN, _FFN = 8, 12  # The sizes of the stand-in weights.


class ConvertedExperts(WithGemms):
    """Experts that run as one fused block. Their router is their parent's, and stays as it is."""

    _layout: ExpertsLayout
    _parent_decodes = False  # Whether the parent was given one token a sequence. It flattens them before this call.

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = hidden_states
        if kwargs:
            args = inspect.signature(self._original.forward).bind(self, x, *args, **kwargs).args[2:]
        given = x, *args
        if self._parent_decodes:  # Restore the sequence dimension, by which decoding is recognized.
            self._parent_decodes, given = False, tuple(tensor[:, None] for tensor in given)
        if reason := beyond_kernels(x):
            self._leave_fp8(reason)
        elif not self._decodes_without_plan(given[0]):
            return self._fused(*given).to(x.dtype).view(x.shape)
        return self._original.forward(self, x, *args)

    @one_operator
    def _fused(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        with self._region():
            return run_experts(self, self._layout, x, chosen, weights, double_backward=True)

    def _reads_only_parameters(self) -> bool:
        return all(name in self._parameters for name in (*self._layout.weights, *self._layout.biases))


def watch_parent(parent: nn.Module) -> None:
    """Hooks the parent of converted experts, which alone can see an adapter around them or a step of decoding."""
    if _before_parent_call not in torch_internals.hooks_of(parent):
        parent.register_forward_pre_hook(_before_parent_call)
    _mark_adapted_experts(parent)


def _before_parent_call(parent: nn.Module, args: Any) -> None:
    """Tells the parent's experts whether they have an adapter, and whether this call is a step of decoding."""
    _mark_adapted_experts(parent)
    if not torch.is_grad_enabled() and args and isinstance(x := args[0], Tensor) and x.ndim == 3 and x.shape[1] == 1:
        for module in torch_internals.descendants(parent):  # An adapter may have wrapped them.
            if isinstance(module, ConvertedExperts):
                module._parent_decodes = True


def _mark_adapted_experts(parent: nn.Module) -> None:
    """Marks the experts that PEFT has wrapped.

    They leave FP8 even while their adapter is disabled, so that a new adapter changes no result. Only a change is
    written, because a compiled checkpoint refuses side effects.
    """
    for child in parent._modules.values():
        module, is_wrapped = adapters.unwrapped(child), adapters.is_param_wrapper(child)
        if isinstance(module, ConvertedExperts) and module._has_adapter_in_weights != is_wrapped:
            module._has_adapter_in_weights = is_wrapped


def layout_of(module: Any) -> ExpertsLayout | str:
    """Returns what a module of experts computes, or else why it cannot be converted."""
    name = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if name not in _PLAIN_IMPLEMENTATIONS:
        return f"its experts_implementation is {name!r}"
    weights = recognize.expert_weight_names(module)
    biases = tuple(f"{name}_bias" for name in weights if module._parameters.get(f"{name}_bias") is not None)
    has_only_those = len(list(module.parameters())) == len(weights) + len(biases) and not list(module.buffers())
    takes_routing = len(inspect.signature(original_class(module).forward).parameters) == 4
    if has_only_those and takes_routing and len(biases) != 1 and not recognize.has_dropout(module):
        guess = ExpertsLayout(Activation("swish", "gate" in weights[0]), weights, biases)
        for transposed in (False, True):
            if layout := _probe(module, guess._replace(transposed=transposed)):
                return layout
    return "it does not compute experts that Ottava has"


def _probe(module: Any, guess: ExpertsLayout) -> ExpertsLayout | None:
    """Returns `guess` with the activation for which it gives what the module's code does on stand-ins, if any."""
    first, second = (module._parameters[name] for name in guess.weights)
    count, draw = len(first), recognize.drawer()
    if [x.shape for x in (first, second)] != guess.shapes(count, *guess.features(first)):
        return None
    shapes = guess.shapes(count, _HIDDEN, _FFN)
    parameters = {name: draw(*shape) for name, shape in zip(guess.weights, shapes, strict=True)}
    up, down = (x if guess.transposed else x.mT for x in list(parameters.values()))
    biases = [draw(count, x.shape[2]) if guess.biases else torch.zeros(count, 1, device="cpu") for x in (up, down)]
    parameters |= zip(guess.biases, biases, strict=False)
    sizes = torch.tensor([0.03, 0.3, 1.0, 30.0, 3000.0], device="cpu")  # Large rows show clamps.
    x = draw(5, _HIDDEN) * sizes[:, None]
    chosen, weights = (torch.arange(10, device="cpu") - 3).view(5, 2) % count, draw(5, 2)
    config = copy.copy(getattr(module, "config", None))
    if config is not None:
        config._experts_implementation_internal = "eager"
    forward = recognize.stand_in(module, _parameters=module._parameters | parameters, config=config)
    result = recognize.tried(lambda: forward(x.clone(), chosen, weights))
    if not isinstance(result, Tensor) or result.shape != x.shape:
        return None
    beyond = recognize.tried(lambda: forward(x.clone(), torch.full_like(chosen, count), weights))
    if beyond is not None and beyond.any():  # It has more experts than weights, such as some that are the identity.
        return None

    preact = (torch.einsum("th,tkhn->tkn", x, up[chosen]) + biases[0][chosen]).flatten(0, 1)
    for f, interleaved in itertools.product(_activations(module, guess.activation.gated), (False, True)):
        hidden = activations.apply(f, activations.as_halves(preact) if interleaved else preact)
        each = torch.einsum("tkf,tkfh->tkh", hidden.unflatten(0, chosen.shape), down[chosen]) + biases[1][chosen]
        if recognize.agree(result, (each * weights[..., None]).sum(1)):
            return guess._replace(activation=f, interleaved=interleaved)
    return None


def _activations(module: nn.Module, gated: bool) -> Iterator[Activation]:
    """Yields the activations that a module may have: the usual ones, and a clamped SwiGLU with its own constants."""
    yield from (f for f in ACTIVATIONS.values() if f.gated == gated and f.limit is None)
    limits = [getattr(module, name, None) for name in ("limit", "swiglu_limit")]
    alphas = [getattr(module, name, None) for name in ("alpha", "swiglu_alpha")]
    for limit, alpha, offset in itertools.product(limits, (*alphas, 1.0), (0.0, 1.0)):
        if gated and isinstance(limit, int | float) and isinstance(alpha, int | float):
            yield Activation("swish", True, float(alpha), float(limit), offset)
