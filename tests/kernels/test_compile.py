"""Every kernel compiles for every chip that it serves, and fits there. This needs no GPU."""

import pytest

from harness.compiling import GLUON_ONLY, SHARED_KIB, compiled_to_fit, kernels_in

pytestmark = pytest.mark.slow

launch = pytest.importorskip("ottava._runtime.launch")

GEMMS = {"gemm_persistent_kernel", "gemm_sm90_kernel"}
GROUPED_GEMMS = {"grouped_gemm_kernel", "grouped_wgrad_kernel", "grouped_sm90_kernel"}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_and_fit(capability):
    instances = compiled_to_fit("harness.instances", capability)
    expected = kernels_in("_kernels", "_kernels/common", "_kernels/gemm", "_kernels/grouped") - (
        set() if capability == 90 else GEMMS | GLUON_ONLY
    )
    if not launch.GLUON:
        expected -= GLUON_ONLY
    if capability < 89:
        expected -= {"update_scales_kernel", "widen_kernel"}
    assert {instance["name"] for instance in instances} == expected
    for instance in instances:
        assert instance["wgmma"] == (capability == 90 and instance["name"] in GEMMS | GROUPED_GEMMS), instance
        assert instance["name"] not in ("gemm_streamed_kernel", "grouped_sm90_kernel") or not instance["spilled"], (
            instance
        )
