"""Trains a small GPT of Megatron-Core on Python's library, and prints its losses.

`python` runs it on Transformer Engine, and `ottava run` on Ottava. Both start from the same weights.
"""

import argparse
import os

import torch
import torch.distributed as dist
from converted_loss import BATCH, LENGTH, passages
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

STEPS = 100
PRECISION = {"bf16": True, "params_dtype": torch.bfloat16}
LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
LLAMA |= {"add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
EXPERTS = {"moe_ffn_hidden_size": 512, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
EXPERTS |= {
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 0.01,
}


def build(recipe, experts):
    fp8 = {"fp8": "e4m3" if recipe == "blockwise" else "hybrid", "fp8_recipe": recipe, "fp8_amax_history_len": 16}
    options = PRECISION | LLAMA | fp8 | (EXPERTS if experts else {})
    config = TransformerConfig(num_layers=2, hidden_size=512, num_attention_heads=4, num_moe_experts=experts, **options)
    spec = get_gpt_layer_with_transformer_engine_spec(experts, moe_grouped_gemm=bool(experts))
    gpt = GPTModel(config, spec, 256, LENGTH, position_embedding_type="rope").cuda()
    torch.manual_seed(0)
    for _, parameter in sorted(gpt.named_parameters()):
        if parameter.ndim == 2:
            parameter.data.normal_(0, 0.02)
    for module in gpt.decoder.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)


def nudge(model):
    """Moves one weight in a hundred to the next BF16 value."""
    torch.manual_seed(5)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.ndim == 2:
            parameter.data.view(torch.int16).add_(torch.rand(parameter.shape, device="cuda") < 0.01)


def forward_and_backward(model, optimizer, rows):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    model.module.set_is_first_microbatch()
    loss = model(rows, None, None, labels=rows.roll(-1, 1))[:, :-1].mean()
    loss.backward()
    return loss.item()


def main(args):
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model, batches, losses = build(args.recipe, args.experts), passages()[0].split(BATCH)[:STEPS], []
    if args.bf16:
        model.module.config.fp8 = None
    if args.nudge:
        nudge(model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0, **PRECISION), [model], use_gloo_process_groups=False)
    for _ in range(args.warm_passes):
        forward_and_backward(model, optimizer, batches[0])
    for step, rows in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(step / 20, 1)
        losses.append(round(forward_and_backward(model, optimizer, rows), 4))
        optimizer.step()
    print(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["delayed", "tensorwise", "blockwise"])
    parser.add_argument("--experts", type=int)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--warm-passes", type=int, default=8, help="passes that give delayed scales a history first")
    parser.add_argument("--nudge", action="store_true", help="start from weights that differ by rounding")
    parser.add_argument("--bf16", action="store_true", help="run the same model with FP8 off")
    main(parser.parse_args())
