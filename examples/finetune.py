"""Fine-tune a Hugging Face model in FP8, in full or with LoRA: `python examples/finetune.py [--lora]`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ottava


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    parser.add_argument("--lora", action="store_true", help="train adapters over a frozen base with FP8 weights")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=8, help="passages of 128 tokens in a step")
    parser.add_argument("--out", help="a folder for the result")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(ottava.convert(model, fp8_weights=options.lora))
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        )

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    passages = tokens.unfold(0, 128, 128)
    rows = [{"input_ids": row, "labels": row} for row in passages[torch.randperm(len(passages))]]
    held_out = 2 * options.batch
    settings = TrainingArguments(
        options.out or ".",
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-3 if options.lora else 1e-4,
        bf16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=10,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, train_dataset=rows[held_out:], eval_dataset=rows[:held_out])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")
    if options.out:
        trainer.save_model()
    return before, after


if __name__ == "__main__":
    main()
