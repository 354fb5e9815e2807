"""Every kernel compiles for every chip that it serves, and fits there. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

launch = pytest.importorskip("ottava._kernels.launch")

# The most shared memory that one block may have, in KiB, from NVIDIA's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
GEMMS = {"gemm_kernel", "overlapped_gemm_kernel"}
TESTS = Path(__file__).parents[1]


def kernels_in_source():
    sources = (path.read_text() for path in (TESTS.parent / "src/ottava/_kernels").glob("*.py"))
    return {part.split("(")[0] for source in sources for part in source.split("@Kernel\ndef ")[1:]}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_and_fit(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS.parent / "src"), *sys.path])
    command = [sys.executable, "-m", "harness.instances", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    instances = [json.loads(line) for line in result.stdout.splitlines()]

    expected = kernels_in_source() - (set() if capability == 90 else GEMMS | {"half_gate_backward_kernel"})
    if not launch.GLUON:
        expected -= {"overlapped_gemm_kernel"}
    if capability < 89:
        expected -= {"update_scales_kernel", "widen_kernel"}
    assert {instance["name"] for instance in instances} == expected
    for instance in instances:
        assert instance["shared"] <= SHARED_KIB[capability] * 1024, instance
        assert instance["parameters"] == instance["passed"], instance
        assert instance["scratch"] == 0, instance
        assert instance["wgmma"] == (instance["name"] in GEMMS), instance
