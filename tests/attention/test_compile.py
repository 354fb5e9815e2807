"""Attention's kernels compile for every chip, and fit there. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # The most that one block may have.
MAIN = {"attention_kernel", "query_gradient_kernel", "key_gradient_kernel"}
# Chips other than Hopper share their tiles, so each takes one of the cases that need the most shared memory.
WORKLOADS = {
    80: ["window-64"],
    86: ["everything-128"],
    89: ["window-256"],
    90: ["packed-128", "padded-64", "everything-128", "decode-128"],
    100: ["window-128"],
    120: ["window-256-float32", "decode-256"],
}


def kernels_in_source():
    sources = (path.read_text() for path in (TESTS.parent / "src/ottava/_kernels/attention").glob("*.py"))
    return {part.split("(")[0] for source in sources for part in source.split("@Kernel\ndef ")[1:]}


@pytest.mark.parametrize("capability", WORKLOADS)
def test_kernels_compile_and_fit(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS.parent / "src"), *sys.path])
    command = [sys.executable, "-m", "attention.instances", str(capability), *WORKLOADS[capability]]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    instances = [json.loads(line) for line in result.stdout.splitlines()]

    assert {instance["name"] for instance in instances} >= (kernels_in_source() if capability == 90 else MAIN)
    for instance in instances:
        assert instance["shared"] <= SHARED_KIB[capability] * 1024, instance
        assert instance["tensor_memory"] <= 512, instance
        assert instance["parameters"] == instance["passed"], instance
        assert instance["scratch"] == 0, instance
        if capability == 90 and instance["name"] in MAIN:
            assert instance["wgmma"], instance
        if capability == 90 and instance["name"] in MAIN and "everything" not in instance["workload"]:
            # Two accumulators of 128 channels leave the keys' kernel a few addresses short of registers.
            assert instance["spilled"] <= (256 if instance["name"] == "key_gradient_kernel" else 0), instance
