"""Lets neighbouring layers, such as the query, key and value projections, quantize their common input once.

A write through `.data` or by a custom kernel leaves no trace on a tensor. So the layers share a cast only within one
call of their parent, and only if the parent's code does nothing between their calls but reshape and normalize.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ottava._convert.modules import original_class
from ottava._core import torch_internals
from ottava._scaling.plan import SharedInput

# The attributes and globals that the code between the calls may name: to reshape, to normalize, to read a size, and to
# look into an encoder-decoder's KV cache.
_HARMLESS = {
    *("view", "reshape", "transpose", "permute", "unflatten", "contiguous", "chunk", "torch", "q_norm", "k_norm"),
    *("shape", "size", "scaling", "head_dim", "num_heads", "num_key_value_heads", "key_value_proj_dim"),
    *("isinstance", "EncoderDecoderCache", "self_attention_cache", "cross_attention_cache", "is_updated", "get"),
    *("layers", "layer_idx", "keys", "values"),
}


def share_input(parent: nn.Module, members: Collection[str]) -> SharedInput:
    """Returns the cache for these children of `parent`, which the parent opens for each of its calls."""
    scopes, key = vars(parent).setdefault("_shared_inputs", {}), frozenset(members)
    if key not in scopes:  # A model may be converted again.
        scope = scopes[key] = _Scope(SharedInput(len(members)))
        parent.register_forward_pre_hook(scope.enter)
        parent.register_forward_hook(scope.leave, always_call=True)
    return scopes[key].shared


def can_share(parent: nn.Module, members: Collection[str]) -> bool:
    """Returns whether the parent's `forward` calls these children with only harmless code in between."""
    return _calls_in_a_row(inspect.unwrap(original_class(parent).forward), frozenset(members))


@functools.cache
def _calls_in_a_row(forward: Callable[..., Any], members: frozenset[str]) -> bool:
    names = [step.argval for step in dis.get_instructions(forward) if step.opcode in dis.hasname]
    places = [place for place, name in enumerate(names) if name in members]
    return len(places) > 1 and set(names[places[0] : places[-1]]) <= members | _HARMLESS


class _Scope:
    """The hooks that keep a `SharedInput` open for the length of a call of the parent."""

    def __init__(self, shared: SharedInput) -> None:
        self.shared = shared

    def enter(self, parent: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or "forward" in vars(parent):
            return
        if not torch_internals.has_hooks(*torch_internals.descendants(parent)):
            self.shared.open()

    def leave(self, parent: nn.Module, args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling():
            self.shared.close()
