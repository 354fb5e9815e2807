"""Trains a small Hugging Face Qwen3 on Python's library, and prints its validation loss: `converted_loss.py HOW SEED`.

`HOW` is `bf16` for the model as it comes, or `fp8` for `ottava.convert(model, fused_loss=True)`.
With `experts` as a third argument, each MLP is a mixture in which a token visits 2 of 8 experts.
Without a GPU, the model is far smaller and FP8 is emulated.
"""

import itertools
import sys
import sysconfig
from pathlib import Path

import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig, get_cosine_schedule_with_warmup

import ottava

STEPS, BATCH, LENGTH = 1000, 32, 256
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 6, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 4, "vocab_size": 256, "use_cache": False}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024, "output_router_logits": True}
DEVICE, LEARNING_RATE = "cuda", 6e-4
if not torch.cuda.is_available():
    DEVICE, LEARNING_RATE, BATCH, LENGTH = "cpu", 5e-3, 16, 64
    SIZES |= {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 16}
    SIZES |= {"num_hidden_layers": 2}
    EXPERTS |= {"moe_intermediate_size": 96}


def passages():
    """Returns the bytes of the library's files, without its tests, as rows to train on and rows to validate on."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [x for x in sorted(root.rglob("*.py")) if not {"site-packages", "test"} & {*x.relative_to(root).parts}]
    rows = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE).long()
    return rows[64 * BATCH :], rows[: 64 * BATCH]


class InBF16(torch.nn.Module):
    """Casts the weights of experts, which `torch.autocast` would leave in FP32."""

    def forward(self, weight):
        return weight.bfloat16()


def main(how, seed, experts):
    training, validation = passages()
    torch.manual_seed(seed)
    config = Qwen3MoeConfig(**SIZES, **EXPERTS) if experts else Qwen3Config(**SIZES)
    model = AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    order = torch.randperm(len(training)).to(DEVICE)
    if how == "fp8":
        ottava.convert(model, fused_loss=True, min_features=64)
    elif experts:
        for layer, name in itertools.product(model.model.layers, ("gate_up_proj", "down_proj")):
            register_parametrization(layer.mlp.experts, name, InBF16(), unsafe=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 100, STEPS)
    loss_of = torch.autocast(DEVICE, torch.bfloat16)(lambda rows: model(rows, labels=rows).loss)
    for index in order.split(BATCH)[:STEPS]:
        loss_of(training[index]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.config.output_router_logits = False  # The balancing loss is no part of the result.
    with torch.no_grad():
        loss = torch.stack([loss_of(rows) for rows in validation.split(BATCH)]).mean()
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"{how}, seed {seed}: {loss:.4f} after {schedule.last_epoch} steps on {where}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:] == ["experts"])
