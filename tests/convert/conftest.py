import pytest
import torch

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def causal_lm():
    """Builds a small Hugging Face model with random weights, and with no gain left at its first value."""
    transformers = pytest.importorskip("transformers")

    def build(kind="llama", device="cpu", dtype=torch.float32, **options):
        if kind != "gpt2":
            options = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0} | options
        config = transformers.AutoConfig.for_model(kind, vocab_size=96, **SIZES | options)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_((0.1 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter))
        return model.to(device, dtype)

    return build
