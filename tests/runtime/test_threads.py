"""Autograd has a thread for each GPU, and each may be the first to need a kernel."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

triton = pytest.importorskip("triton")
launch = pytest.importorskip("ottava._runtime.launch")


def test_threads_take_turns_in_the_compiler(monkeypatch):
    """Triton calls `ast.parse`, which in Python 3.11 raises SystemError if another thread is in it."""
    from ottava._kernels.sums import sum_partials_kernel

    both_inside = threading.Barrier(2, timeout=0.5)

    def meets_the_other(*_):
        try:
            both_inside.wait()
        except threading.BrokenBarrierError:
            return False
        return True

    monkeypatch.setattr(triton, "compile", meets_the_other)
    monkeypatch.setattr(launch, "ASTSource", lambda *_: None)
    arguments = (), launch.Const(16), launch.Const(16)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(sum_partials_kernel.compile, 90, launch.Options(), arguments) for _ in range(2)]
    assert [call.result() for call in calls] == [False, False]
