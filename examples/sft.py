"""Fine-tune with TRL, packing and LoRA over FP8 weights, and export for serving: `python examples/sft.py FOLDER`."""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import ottava


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the folder for the adapter, and for the model to serve")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=1024, help="the tokens in a packed row")
    options = parser.parse_args(arguments)
    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    print(ottava.convert(model, fp8_weights=True, fused_loss=True))
    paragraphs = sorted({text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 200})
    data = Dataset.from_dict({"text": paragraphs}).train_test_split(test_size=8, seed=0)
    settings = SFTConfig(
        f"{options.out}/adapter",
        packing=True,
        max_length=options.length,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=5e-4,
        bf16=gpu,
        dataloader_pin_memory=gpu,
        save_strategy="no",
    )
    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=data["train"], eval_dataset=data["test"], peft_config=lora)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")
    trainer.save_model()

    # Merge into the original weights, because FP8's steps are larger than the adapter's changes. Then round once.
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    merged = PeftModel.from_pretrained(original, f"{options.out}/adapter").merge_and_unload()
    ottava.convert(merged, fp8_weights=True)
    merged.save_pretrained(f"{options.out}/serving")
    trainer.processing_class.save_pretrained(f"{options.out}/serving")
    return before, after


if __name__ == "__main__":
    main()
