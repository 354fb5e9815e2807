"""A pack that was built with the GPU hidden serves that GPU."""

import os
import subprocess
import sys

import pytest
import torch

from ottava._runtime import hardware
from ottava._runtime.packs import archive

pytestmark = pytest.mark.gpu

TRAIN = """
import sys, warnings
import torch, triton
import ottava
from ottava._tools.cli import app
from ottava.models import GPT, GPTConfig

triton.compile = lambda *_: sys.exit("a kernel was compiled")
warnings.filterwarnings("error", ".*pack", ottava.FallbackWarning)
assert not app(["train", "--steps", "6", "--validation-batches", "1"], standalone_mode=False)
for dtype in (torch.float32, torch.bfloat16):
    model = GPT(GPTConfig(hidden=768, layers=1, heads=12, sequence=1000), dtype=dtype)
    for length in range(1, 1000, 5):
        tokens = torch.randint(256, (8, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32), ottava.autocast():
            loss = model(tokens).float().square().mean()
        loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
"""


@pytest.mark.slow
def test_a_pack_serves_training_and_200_lengths_with_no_compiler(tmp_path, device):
    if not hardware.support(device).kernels:
        pytest.skip("this GPU runs no kernels")
    arch = "{}.{}".format(*torch.cuda.get_device_capability(device))
    build = [
        sys.executable,
        "-m",
        "ottava",
        "kernels",
        "build",
        "--arch",
        arch,
        "--weights",
        "fp32",
        "--weights",
        "bf16",
    ]
    subprocess.run(build, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    pack = tmp_path / "ottava-kernels.pack"
    assert sum(len(code.cubin) for code in archive.decode(pack.read_bytes()).instances.values()) < 3e6

    empty = tmp_path / "empty"
    bare = {"PATH": "", "CC": "", "OTTAVA_CACHE_DIR": str(empty), "OTTAVA_KERNELS": str(pack)}
    done = subprocess.run([sys.executable, "-c", TRAIN], env=os.environ | bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not empty.exists()
