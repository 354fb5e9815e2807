"""Real builds, of a few small kernels that a run has recorded."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ottava
from ottava._runtime.packs import archive, cache, files, installed, record
from ottava._runtime.packs.instances import Compiled, PackError

pytestmark = pytest.mark.slow

launch = pytest.importorskip("ottava._runtime.launch")
posing = pytest.importorskip("harness.posing")


def run_linear():
    layer = ottava.Linear(32, 32, params_dtype=torch.bfloat16, device="cpu")
    layer(torch.zeros(5, 32, dtype=torch.bfloat16)).sum().backward()


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """The two kernels of a bias's gradient, from two ranks."""
    for _ in range(2):
        with monkeypatch.context() as run:
            run.setenv("OTTAVA_RECORD_KERNELS", "run.jsonl")
            run.setenv("OTTAVA_CACHE_DIR", "scratch")
            run.setattr(launch.Kernel, "build", lambda self, instance: Compiled(self.name, 80, b"", 128, 0, []))
            posing.pose_with_driver(run, 80, 4)
            run_linear()
    return tmp_path / "run.jsonl"


def test_record_build_rebuild_install_and_run(kernels, recorded, monkeypatch):
    printed = kernels("build", "--recorded", recorded, "--arch", "80 90", "--jobs", "1", "--out", "new/first.pack")
    assert "sm_90 is skipped: the record has no kernels for it" in printed
    assert re.search(r"sm_80 +Instances.*\n  epilogue_kernel +1 +0 +[\d.]+ +\d+ KB\n", printed)
    assert re.search(r"Slowest compilations\n +[\d.]+ s  sm_80", printed)
    assert "Compiled 2 of 2" in printed

    assert "Compiled 0 of 2" in kernels("build", "--recorded", recorded)
    first = Path("new/first.pack").read_bytes()
    assert Path("ottava-kernels.pack").read_bytes() == first

    assert "Compiled 2 of 2" in kernels(
        "build", "--recorded", recorded, "--debug", "--jobs", "1", "--out", "debug.pack"
    )
    stripped, debug = (archive.decode(data).instances.values() for data in (first, Path("debug.pack").read_bytes()))
    assert [b".debug_line" in code.cubin for code in (*stripped, *debug)] == [False, False, True, True]

    kernels("clear")
    kernels("install", "new/first.pack")
    installed._usable.cache_clear()
    monkeypatch.setattr(launch.triton, "compile", lambda *_: pytest.fail("a kernel was compiled"))
    driver = posing.pose_with_driver(monkeypatch, 80, 4)
    run_linear()
    assert sorted(driver.loaded) == sorted(code.cubin for code in stripped)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_build_leaves_no_pack_and_no_worker(recorded):
    line = json.loads(recorded.read_text().splitlines()[-1])
    wider = (line | {"kinds": [*line["kinds"][:-2], 2**rows, 2**columns]} for rows in range(6) for columns in range(6))
    recorded.write_text("".join(json.dumps(fields) + "\n" for fields in wider))
    command = [sys.executable, "-m", "ottava", "kernels", "build", "--recorded", recorded, "--jobs", "1"]
    environment = os.environ | {"TRITON_ALWAYS_COMPILE": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as build:
        while not files.packs_in(cache.folder()):
            assert build.poll() is None, build.stdout.read()
            time.sleep(0.01)
        build.kill()
        build.communicate(timeout=60)  # The pipe closes only when every worker has ended.
    assert build.returncode == -signal.SIGKILL
    assert not Path("ottava-kernels.pack").exists()
    assert any(cache.find(instance, debug=False) for instance in record.read(recorded))


def test_a_record_cannot_name_a_module(kernels, recorded, tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    recorded.write_text(recorded.read_text().replace("epilogue_kernel", "marker").splitlines()[0])
    assert "Ottava has no such kernel" in kernels("build", "--recorded", recorded, status=1)
    assert not Path("imported").exists()
    assert not Path("ottava-kernels.pack").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kinds": ["tensordesc<bf16[64, 64],print()>"]}, "line 2 is not a kernel"),
        ({"kinds": ["tensordesc<bf16[64, 64],NVMMASharedLayout(rank=print())>"]}, "line 2 is not a kernel"),
        ({"kinds": [{"a=print()": 1}]}, "line 2 is not a kernel"),
        ({"kinds": [1.5]}, "line 2 is not a kernel"),
        ({"options": {"ptx_options": "-v"}}, "line 2 is not a kernel"),
        ({"capability": "80"}, "line 2 is not a kernel"),
        ({"triton": "3.0.0"}, "it is for Triton 3.0.0"),
        ({"format": 2}, "it has format 2"),
    ],
)
def test_a_bad_record_is_refused(recorded, change, message):
    line = recorded.read_text().splitlines()[0]
    recorded.write_text(f"{line}\n{json.dumps(json.loads(line) | change)}\n")
    with pytest.raises(PackError, match=message):
        record.read(recorded)
