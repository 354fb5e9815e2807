"""What the tests that compile kernels with no GPU share."""

import json
import os
import subprocess
import sys

from harness import ROOT

# The most shared memory that one block may have, in KiB, from NVIDIA's table of compute capabilities.
# sm_86 has the instructions and the tiles of sm_80, which is therefore held to sm_86's limit and stands for both.
SHARED_KIB = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
GLUON_ONLY = {"gemm_sm90_kernel", "gemm_streamed_kernel", "gate_backward_kernel", "grouped_sm90_kernel"}


def kernels_in(*folders):
    sources = (path.read_text() for folder in folders for path in (ROOT / "src/ottava" / folder).glob("*.py"))
    return {part.split("(")[0] for source in sources for part in source.split("@Kernel\ndef ")[1:]}


def compiled_to_fit(module, capability, *arguments):
    """The instances that `python -m module` describes, once each is known to fit the chip and the launcher."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", module, str(capability), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    instances = [json.loads(line) for line in result.stdout.splitlines()]
    for instance in instances:
        assert instance["shared"] <= SHARED_KIB[capability] * 1024, instance
        assert instance["parameters"] == instance["passed"], instance
        assert instance["scratch"] == 0, instance
        assert instance["threads"] == instance["launched"], instance
        assert not instance["packs integers"], instance  # ptxas can lose the constant of such an add.
        if instance["name"] != "gemm_streamed_kernel":  # It reads its weight first, and has a test of its own.
            assert instance["early"] == instance["waits first"], instance
    return instances
