"""Compiles instances in other processes, through the cache."""

import importlib
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, NamedTuple

from ottava import _kernels
from ottava._runtime.packs import cache
from ottava._runtime.packs.instances import Compiled, Instance, PackError

if TYPE_CHECKING:
    from ottava._runtime.launch import Kernel


class Built(NamedTuple):
    instance: Instance
    compiled: Compiled
    seconds: float | None  # None if the cache had it.


def build(instances: Sequence[Instance], jobs: int, debug: bool) -> Iterator[Built]:
    """Yields each as it is ready. No process is started for what the cache has."""
    missing = []
    for instance in instances:
        if compiled := cache.find(instance, debug):
            yield Built(instance, compiled, None)
        else:
            missing.append(instance)
    if not missing:
        return
    # Not forked, because this process has threads and may have started CUDA.
    pool = ProcessPoolExecutor(min(jobs, len(missing)), multiprocessing.get_context("spawn"), _start, (debug,))
    try:
        for future in as_completed([pool.submit(_build_one, instance, debug) for instance in missing]):
            yield future.result()
    except BrokenProcessPool as error:
        raise PackError("a compiler process died. If memory ran out, try fewer --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(debug: bool) -> None:
    """Runs before a worker imports Triton, which reads these variables."""
    os.environ.update(TRITON_DISABLE_LINE_INFO="0" if debug else "1", TRITON_INTERPRET="0")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the build is killed, its workers would otherwise wait for their next task for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _build_one(instance: Instance, debug: bool) -> Built:
    seconds = None

    def make() -> Compiled:
        nonlocal seconds
        kernel, start = _kernel(instance.kernel), time.perf_counter()
        compiled = kernel.build(instance)
        seconds = time.perf_counter() - start
        return compiled

    try:
        compiled = cache.obtain(instance, debug, make)
    except Exception as error:  # Triton's own errors cannot always be sent to another process.
        what = f"{instance.kernel} does not compile for sm_{instance.capability}"
        raise PackError(f"{what}: {type(error).__name__}: {error}") from None
    return Built(instance, compiled, seconds)


def _kernel(name: str) -> "Kernel":
    """The name may come from a file, so it is only looked up, and never decides what is imported from elsewhere."""
    from ottava._runtime.launch import KERNELS

    # Importing the operations first spares the modules that this Triton may not be able to import.
    importlib.import_module("ottava._ops.cuda")
    modules = pkgutil.walk_packages(_kernels.__path__, f"{_kernels.__name__}.")
    while name not in KERNELS and (module := next(modules, None)):
        importlib.import_module(module.name)
    if name not in KERNELS:
        raise LookupError("Ottava has no such kernel")
    return KERNELS[name]
