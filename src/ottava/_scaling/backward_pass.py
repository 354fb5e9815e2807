"""The backward passes that are running, and the update of gradient scales that ends each."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from ottava._core import torch_internals
from ottava._scaling.scales import PendingUpdate, Scales, run_updates


class BackwardPass:
    """The callback that ends a backward pass. Autograd alone owns it, so a pass that fails leaves nothing behind."""

    def __init__(self, identity: int) -> None:
        self.identity = identity
        self.pending: dict[Scales, PendingUpdate] = {}

    def __call__(self) -> None:
        del _running[self.identity]
        run_updates(self.pending)


_running: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    enclosing: BackwardPass | None = None


_thread = _Thread()


@contextmanager
def enclosing_pass() -> Iterator[None]:
    """Makes the backward passes that start inside count as part of the one that is running now."""
    outer, _thread.enclosing = _thread.enclosing, running_pass()
    try:
        yield
    finally:
        _thread.enclosing = outer


def running_pass(outer: int | None = None) -> BackwardPass:
    """Returns the pass that this thread is in, or the `outer` one if that has not ended.

    A reentrant checkpoint runs a pass of its own for each segment, inside the one that its recompute ran in.
    """
    if outer is not None and (found := _running.get(outer)) is not None:
        return found
    if _thread.enclosing is not None:
        return _thread.enclosing
    identity = torch_internals.backward_pass_id()
    found = _running.get(identity)
    if found is None:
        found = _running[identity] = BackwardPass(identity)
        torch_internals.after_backward_pass(found)
    return found


def is_nested_in(outer: int | None) -> bool:
    """Returns whether the running pass is another than `outer`, which has not ended."""
    return outer is not None and outer in _running and outer != torch_internals.backward_pass_id()
