"""Trains a small Llama in FP8 on random tokens, under FSDP2 and tensor parallelism. It runs on GPUs or on a CPU.

torchrun --nproc-per-node 4 examples/train_fsdp2.py --tp 2
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ottava

PLAN = {
    **{name: ColwiseParallel() for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")},
    **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
}


def train(tp: int, steps: int, device: str) -> list[float]:
    mesh = dist.init_device_mesh(device, (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))

    ottava.convert(model, fp8_all_gather=True, min_features=128)  # A real model needs no min_features.
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if tp > 1:
            parallelize_module(layer, mesh["tp"], PLAN)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    optimizer = ottava.optimizers.FusedAdam(model.parameters(), lr=1e-3)

    generator = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    tokens, losses = torch.randint(256, (2, 64), generator=generator).to(device), []
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1, help="the ranks of tensor parallelism")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    print(train(options.tp, options.steps, "cuda" if torch.cuda.is_available() else "cpu"))
    dist.destroy_process_group()
