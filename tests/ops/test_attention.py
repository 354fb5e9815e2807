"""Every backend of attention returns its log-sum-exp by name."""

import importlib
import math

import pytest
import torch

from ottava._ops.pattern import Pattern


@pytest.mark.parametrize("backend", ["reference.attention", "cuda.attention", "dense"])
def test_the_log_sum_exp(backend, kernel_device):
    query, key, value = torch.randn(3, 2, 2, 40, 32, device=kernel_device, dtype=torch.float16)
    result = importlib.import_module(f"ottava._ops.{backend}").forward(query, key, value, Pattern(scale=0.2), None)
    expected = (0.2 * query.float() @ key.float().mT).logsumexp(3)
    torch.testing.assert_close(result.lse.reshape(2, 2, 40) * math.log(result.lse_base), expected, rtol=0, atol=2e-3)
