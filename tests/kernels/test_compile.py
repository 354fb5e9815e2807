"""Every kernel compiles for every chip that it serves, and fits there. This needs no GPU."""

import pytest

from harness.compiling import SHARED_KIB, compiled_to_fit, kernels_in

launch = pytest.importorskip("ottava._kernels.launch")

GEMMS = {"gemm_kernel", "overlapped_gemm_kernel"}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_and_fit(capability):
    instances = compiled_to_fit("harness.instances", capability)
    expected = kernels_in("_kernels") - (set() if capability == 90 else GEMMS | {"gate_backward_kernel"})
    if not launch.GLUON:
        expected -= {"overlapped_gemm_kernel", "gate_backward_kernel"}
    if capability < 89:
        expected -= {"update_scales_kernel", "widen_kernel"}
    assert {instance["name"] for instance in instances} == expected
    for instance in instances:
        assert instance["wgmma"] == (instance["name"] in GEMMS), instance
