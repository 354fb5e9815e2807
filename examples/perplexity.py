"""Convert a Hugging Face model, and compare its perplexity with the original's: `python examples/perplexity.py`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import ottava


@torch.no_grad()
def perplexity(model: PreTrainedModel, rows: torch.Tensor) -> float:
    total = sum(model(batch, labels=batch).loss * len(batch) for batch in rows.split(8))
    return (total / len(rows)).exp().item()


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    parser.add_argument("--rows", type=int, default=16, help="how many passages of 256 tokens to score")
    options = parser.parse_args(arguments)

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    passages = tokens.unfold(0, 256, 256)
    rows = passages[:: max(1, len(passages) // options.rows)][: options.rows].to(device)

    results = {"original": perplexity(model, rows)}
    print(ottava.convert(model), end="\n\n")
    results["converted"] = perplexity(model, rows)
    ottava.convert(model, fp8_weights=True)
    results["with FP8 weights"] = perplexity(model, rows)
    for name, value in results.items():
        print(f"{name:18}{value:8.3f}{value / results['original'] - 1:+8.2%}")
    return results


if __name__ == "__main__":
    main()
