"""Gluon in Triton's interpreter: shared memory is NumPy, each group of warps is a thread, and layouts are ignored.

A product reads its operands only when it is waited for, so a stage that is refilled too soon gives a wrong result.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as real
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from harness.interpreter import launched
from ottava._kernels.common import epilogue, pipeline, tile
from ottava._kernels.gemm import sm90, streamed
from ottava._kernels.grouped import sm90 as grouped

_PATIENCE = 60  # Seconds before a wait counts as a deadlock.
_changed = threading.Condition()
_failed = threading.Event()


def _number(value):
    value = getattr(value, "value", value)  # In the interpreter, a constant times a tensor is a `constexpr` too.
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, list(data.shape)

    def index(self, index):
        assert _number(index) >= 0
        return Shared(self.data[_number(index)], self.dtype)

    def reshape(self, shape):
        return Shared(self.data.reshape([_number(size) for size in shape]), self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(order), self.dtype)

    def load(self, layout=None):
        return tl.tensor(TensorHandle(self.data.copy(), self.dtype), tl.block_type(self.dtype, self.shape))

    def store(self, tile):
        assert (tile.dtype, tile.handle.data.shape) == (self.dtype, self.data.shape)
        self.data[...] = tile.handle.data


def _allocate(dtype, shape, layout, value=None):
    if value is not None:
        return Shared(value.handle.data.copy(), dtype)
    shape = [_number(size) for size in shape]
    if dtype == tl.int64:
        return Shared(np.empty(shape, dtype=object), dtype)
    numpy_type = interpreter._get_np_dtype(dtype)
    return Shared(np.full([*shape, numpy_type.itemsize], 0xFF, np.uint8).view(numpy_type)[..., 0], dtype)


class Barrier:
    """A phase ends when all have arrived and every byte that was expected has come."""

    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0

    def update(self, arrivals, size):
        with _changed:
            self.missing, self.bytes = self.missing - arrivals, self.bytes + size
            assert self.missing >= 0
            if self.missing == self.bytes == 0:
                self.missing, self.phase = self.count, self.phase ^ 1
                _changed.notify_all()


def _wait(slot, phase, pred=True):
    barrier, phase = slot.data[0], _number(phase)
    with _changed:
        if _number(pred):
            assert _changed.wait_for(lambda: barrier.phase != phase or _failed.is_set(), _PATIENCE), "deadlock"


def _copy(descriptor, corner, barrier, target, pred=True):
    if _number(pred):
        target.store(descriptor.load([_number(index) for index in corner]))
        barrier.data[0].update(0, -target.data.nbytes)


class _Stores(threading.local):
    """A warpgroup's TMA stores. They read their slots only when they are waited for, as products do."""

    def __init__(self):
        self.pending = []

    def start(self, descriptor, corner, slot):
        self.pending.append((descriptor, [_number(index) for index in corner], slot))

    def wait(self, pendings):
        assert _number(pendings) == 0
        while self.pending:
            descriptor, corner, slot = self.pending.pop(0)
            descriptor.store(corner, slot.load())


def _product(a, b, total, use_acc, is_async):
    return lambda: tl.dot(a.load(), b.load(), total if _number(use_acc) else None)


def _wait_for_product(pending, deps):
    return deps[0] if isinstance(deps[0], tl.tensor) else deps[0]()


def _warp_specialize(partitions, worker_num_warps, worker_num_regs):
    def run(function, arguments):
        try:
            with np.errstate(all="ignore"):
                return function(*arguments)
        except BaseException:
            with _changed:
                _failed.set()
                _changed.notify_all()
            raise

    _failed.clear()
    with ThreadPoolExecutor(len(partitions)) as pool:
        futures = [pool.submit(run, *partition) for partition in partitions]
        results = [future.result() for future in futures]
    return results[0]


class _Language:
    allocate_shared_memory, warp_specialize = staticmethod(_allocate), staticmethod(_warp_specialize)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, layout):
        return tl.zeros(shape, dtype)

    def convert_layout(self, tile, layout):
        return tile

    def num_warps(self):
        return tl.constexpr(launched.options.num_warps)

    def to_tensor(self, value):
        return tl.cast(value, tl.float32)

    def __getattr__(self, name):
        return getattr(tl if hasattr(tl, name) else real, name)


_interpreted = functools.cache(InterpretedFunction)
GluonJITFunction.__call__ = lambda self, *args: _interpreted(self.fn)(*args)
tl.tensor_descriptor.layout = None
tl.tensor_descriptor.block_shape = property(lambda self: list(self.block_type.shape))
tile.gl = epilogue.gl = pipeline.gl = sm90.gl = grouped.gl = streamed.gl = _Language()
streamed.fence_async_shared = grouped.fence_async_shared = lambda: None
_stores = _Stores()
grouped.async_store, grouped.tma = _stores.start, SimpleNamespace(store_wait=_stores.wait)
streamed.mma_v2 = lambda *operands: tl.dot(*operands)
sm90.hopper = grouped.hopper = SimpleNamespace(warpgroup_mma=_product, warpgroup_mma_wait=_wait_for_product)
sm90.async_load = grouped.async_load = streamed.async_load = _copy
pipeline.mbarrier = sm90.mbarrier = grouped.mbarrier = streamed.mbarrier = SimpleNamespace(
    MBarrierLayout=lambda: None,
    init=lambda slot, count: slot.data.fill(Barrier(_number(count))),
    expect=lambda slot, size, pred=True: _number(pred) and slot.data[0].update(1, _number(size)),
    arrive=lambda slot, pred=True: _number(pred) and slot.data[0].update(1, 0),
    wait=_wait,
)
