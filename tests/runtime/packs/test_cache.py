"""The cache, alone and shared."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from ottava import FallbackWarning
from ottava._runtime.packs import cache, files

forks = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def code(pack, instance):
    return pack.instances[instance.key]


def exit_codes(count, target):
    processes = [multiprocessing.get_context("fork").Process(target=target, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_an_entry_is_found_by_all_that_went_into_it(instance, code, monkeypatch):
    assert cache.obtain(instance, False, lambda: code) == code
    assert cache.obtain(instance, False, pytest.fail) == code
    assert cache.find(instance, True) is None
    assert cache.find(instance._replace(capability=89), False) is None
    for name in ("DISABLE_PTXAS_OPT", "TRITON_ALWAYS_COMPILE"):
        with monkeypatch.context() as changed:
            changed.setenv(name, "1")
            assert cache.find(instance, False) is None


def test_a_damaged_entry_is_made_again(instance, code):
    cache.obtain(instance, False, lambda: code._replace(threads=32))
    (entry,) = files.packs_in(cache.folder())
    entry.write_bytes(entry.read_bytes()[:200])
    assert cache.obtain(instance, False, lambda: code) == cache.find(instance, False) == code


@forks
def test_eight_ranks_compile_once(instance, code, tmp_path):
    together = multiprocessing.get_context("fork").Barrier(8)

    def make():
        (tmp_path / f"made by {os.getpid()}").touch()
        multiprocessing.Event().wait(0.2)  # Long enough for the others to find no entry.
        return code

    def rank():
        together.wait()
        assert cache.obtain(instance, False, make) == code

    assert exit_codes(8, rank) == [0] * 8
    assert len(list(tmp_path.glob("made by *"))) == 1


@forks
def test_a_process_that_is_killed_as_it_writes_blocks_nobody(instance, code, kernels):
    def killed():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.obtain(instance, False, lambda: code._replace(threads=32))

    assert exit_codes(1, killed) == [-signal.SIGKILL]
    assert cache.find(instance, False) is None
    assert exit_codes(1, lambda: cache.obtain(instance, False, lambda: code)) == [0]
    assert cache.find(instance, False) == code
    kernels("clear")
    assert list(cache.folder().iterdir()) == []


def test_a_cache_that_cannot_be_written_costs_a_warning(instance, code, home):
    home.write_text("")
    with pytest.warns(FallbackWarning, match="Set OTTAVA_CACHE_DIR"):
        assert cache.obtain(instance, False, lambda: code) == code
