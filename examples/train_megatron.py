"""Trains a small GPT of Megatron-Core in FP8, on random tokens. Nothing in it names Ottava.

torchrun --nproc-per-node 2 -m ottava run examples/train_megatron.py --tp 2
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

vars(torch.jit).setdefault("script", None)  # Megatron-Core 0.16.1 names it, and the newest PyTorch has dropped it.

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, BATCH = 256, 64, 2


def forward(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    tokens = next(batches)
    losses = model(tokens[:, :-1], None, attention_mask=None, labels=tokens[:, 1:].contiguous())
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def train(tp: int, steps: int) -> list[float]:
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        fp8="hybrid",
        fp8_recipe="tensorwise",
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )
    spec = get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope").cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, use_distributed_optimizer=True, **precision), [model])

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    tokens, losses = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator).cuda(), []
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        gpt.set_is_first_microbatch()
        sizes = {"num_microbatches": 1, "seq_length": LENGTH, "micro_batch_size": BATCH}
        results = get_forward_backward_func()(
            forward_step_func=forward, data_iterator=iter([tokens]), model=model, **sizes
        )
        optimizer.step()
        losses.append(results[0]["loss"].item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1, help="the ranks of tensor parallelism")
    parser.add_argument("--steps", type=int, default=20)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    print(train(**vars(parser.parse_args())))
    dist.destroy_process_group()
