"""Training steps of a whole Hugging Face Qwen3, as it comes and converted, in three ways of feeding it."""

import copy
import itertools

import torch
from timing import BF16, milliseconds, peak_mib
from transformers import AutoModelForCausalLM, Qwen3Config

import ottava

# The widths of Qwen3-4B, and a third of its layers.
SIZES = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG = Qwen3Config(num_hidden_layers=12, tie_word_embeddings=True, use_cache=False, **SIZES)
# For each step, the lengths of its microbatches, which have two rows.
FEEDS = {
    "one length": lambda: itertools.repeat([4096]),
    "four microbatches": lambda: itertools.repeat([2048] * 4),
    "a new length at every step": lambda: ([4096 - 3 * number] for number in itertools.count()),
}


def measure(converted, feed, warm_up):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(CONFIG), dtype=BF16).train()
    if converted:
        ottava.convert(model, fused_loss=True)
    optimizer, lengths = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), FEEDS[feed]()

    def step():
        for length in next(lengths):
            tokens = torch.randint(CONFIG.vocab_size, (2, length), device="cuda")
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    milliseconds(step, warm_up)
    return f"{milliseconds(step, 5):7.1f} ms {peak_mib(step, 0) / 1024:5.1f} GiB"


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for feed in FEEDS:
        # cuDNN builds a plan for each new length, which the original is spared by flash attention, and Ottava after 16.
        varies = feed == "a new length at every step"
        torch.backends.cuda.enable_cudnn_sdp(not varies)
        original = measure(False, feed, 3)
        torch.backends.cuda.enable_cudnn_sdp(True)
        print(f"{feed:28} original {original}, converted {measure(True, feed, 18 if varies else 3)}", flush=True)
