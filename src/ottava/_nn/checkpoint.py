"""Activation checkpointing with Transformer Engine's signature."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import checkpoint as stock

from ottava._core.fallback import warn_once
from ottava._scaling.region import Settings, current_region


class _Recomputing(threading.local):
    def __init__(self) -> None:
        self.settings = Settings()


_recomputing = _Recomputing()


def settings_in_force() -> Settings:
    """Returns the settings of the innermost region, or of the one in which a recomputing `checkpoint` was called."""
    region = current_region()
    return _recomputing.settings if region is None else region.settings


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    tp_group: Any = None,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    context_fn: Callable[[], tuple[Any, Any]] = stock.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns `function(*args, **kwargs)`, keeping its inputs alone and running it again in backward.

    Either value of `use_reentrant` runs PyTorch's non-reentrant checkpoint. The reentrant one loses gradients when no
    positional input needs one, and hides from a region inside `function` whether the model is training.
    """
    if not torch.is_grad_enabled():
        with context_fn()[0]:
            return function(*args, **kwargs)
    if distribute_saved_activations:
        warn_once("distribute_saved_activations has no effect: each rank keeps the whole input of a checkpoint")
    recompute = stock.checkpoint
    if get_rng_state_tracker is not None and torch.compiler.is_compiling():  # A graph cannot replay a tracker.
        recompute = torch.compiler.disable(recompute)
    if get_rng_state_tracker is not None or not torch.compiler.is_compiling():
        function = _Replayed(function, get_rng_state_tracker)
    count, keywords = len(args), tuple(kwargs)

    def run(_: torch.Tensor, *values: Any) -> Any:
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    # PyTorch replays the generators and the autocast of those devices only that a positional argument is on.
    on_this_gpu = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
    options: dict[str, Any] = {"determinism_check": determinism_check, "debug": debug}
    if context_fn is not stock.noop_context_fn:
        options["context_fn"] = context_fn
    return recompute(run, on_this_gpu, *args, *kwargs.values(), use_reentrant=False, early_stop=False, **options)


class _Replayed:
    """A function whose later calls see the region's settings and the RNG tracker as its first did."""

    def __init__(self, function: Callable[..., Any], get_tracker: Callable[[], Any] | None) -> None:
        self._function, self._settings, self._has_run = function, settings_in_force(), False
        self._tracker = None if get_tracker is None else get_tracker()
        self._states = {} if self._tracker is None else _copied(self._tracker.get_states())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_run:
            self._has_run = True
            return self._function(*args, **kwargs)
        with self._as_at_first():
            return self._function(*args, **kwargs)

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        settings, _recomputing.settings = _recomputing.settings, self._settings
        if self._tracker is not None:
            states = self._tracker.get_states()
            self._tracker.set_states(_copied(self._states))
        try:
            yield
        finally:
            _recomputing.settings = settings
            if self._tracker is not None:
                self._tracker.set_states(states)


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a tracker's states, which are live generators if it is safe in CUDA graphs."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state for name, state in states.items()
    }
