"""Records Megatron's checkpoints on Transformer Engine: `python -m harness.te_megatron`, on a GPU with TE 2.20.2."""

import json
import shutil
import tempfile
from pathlib import Path

from harness import DATA, megatron
from harness.ranks import on_ranks

FILE = DATA / "te_megatron.zip"
_SHARED = {"bf16": True, "fp8": "hybrid", "fp8_recipe": "delayed", "distributed_optimizer": True, "num_layers": 1}
_EXPERTS = {"num_moe_experts": 2, "moe_ffn_hidden_size": 16, "moe_grouped_gemm": True}
MODELS = {"dense": _SHARED, "experts": _SHARED | _EXPERTS | {"moe_token_dispatcher_type": "alltoall"}}
BEFORE, AFTER = range(20), range(20, 24)


def record(rank, folder):
    """Saves each model with its optimizer, and the loss and the gradient's norm in the steps that follow."""
    megatron.start(on_gpu=True, with_ottava=False)
    for name, options in MODELS.items():
        megatron.train(run := megatron.build(**options), BEFORE)
        megatron.save(run, folder / name, with_optimizer=True)
        (folder / f"{name}.json").write_text(json.dumps(megatron.train(run, AFTER).tolist()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        on_ranks(1, record, Path(scratch), backend="nccl")
        shutil.make_archive(FILE.with_suffix(""), "zip", scratch)
