"""Attention's kernels compile for every chip, and fit there. This needs no GPU."""

import pytest

from harness.compiling import compiled_to_fit, kernels_in

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

MAIN = {"attention_kernel", "query_gradient_kernel", "key_gradient_kernel"}
# Chips other than Hopper share their tiles, so each takes one of the cases that need the most shared memory.
WORKLOADS = {
    80: ["everything-128"],
    89: ["window-256", "fp8-128"],
    90: ["packed-128", "padded-64", "everything-128", "decode-128", "fp8-128"],
    100: ["window-64"],
    120: ["window-256-float32", "decode-256"],
}


@pytest.mark.parametrize("capability", WORKLOADS)
def test_kernels_compile_and_fit(capability):
    instances = compiled_to_fit("harness.attention_instances", capability, *WORKLOADS[capability])
    assert {instance["name"] for instance in instances} >= (
        kernels_in("_kernels/attention") if capability == 90 else MAIN
    )
    for instance in instances:
        assert instance["tensor_memory"] <= 512, instance
        if capability == 90 and instance["name"] in MAIN:
            assert instance["wgmma"], instance
        if capability == 90 and instance["name"] in MAIN and "everything" not in instance["workload"]:
            # Two accumulators of 128 channels leave the keys' kernel a few addresses short of registers.
            assert instance["spilled"] <= (256 if instance["name"] == "key_gradient_kernel" else 0), instance
