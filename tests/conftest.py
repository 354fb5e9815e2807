import importlib.util
import os
import sys
from pathlib import Path

import pytest

from ottava._core import fallback

# One thread everywhere, so that a sum is the same in each of a test's threads. PyTorch reads this as it is imported.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ.pop("OTTAVA_KERNELS", None)  # A developer's own packs would stand in for the kernels under test.
os.environ["OTTAVA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "ottava")
os.environ["OTTAVA_TRIALS"] = "0"  # A kernel that fails must fail its test, and not be passed over.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # Child processes test this checkout, not an installed copy.
torch = importlib.import_module("torch")
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, as it is imported.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _same_start():

    torch.manual_seed(0)
    fallback._warned.clear()


@pytest.fixture
def device():
    """The GPU, which runs the kernels, or else the CPU, which runs their references."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def kernel_device(device, monkeypatch):
    """A device that runs the kernels: the GPU, or else the CPU posing as a small Hopper chip in the interpreter."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if not HAS_GPU:
        from harness import interpreter, posing

        importlib.import_module("harness.gluon")
        posing.pose_as(monkeypatch, capability=90, num_sms=2, load=interpreter.load)
    return device


@pytest.fixture
def replays(monkeypatch):
    """The CUDA graphs that have been replayed. With no GPU, a recorder of operators stands in for them."""
    if not HAS_GPU:
        importlib.import_module("harness.graphs").pose(monkeypatch)
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@pytest.fixture
def ragged(kernel_device):
    """`harness.ragged`, which needs Triton to have been set up."""
    return importlib.import_module("harness.ragged")


@pytest.fixture
def launches(ragged, monkeypatch):
    """The names of the kernels that the CPU has launched, as it poses as a GPU on which they do nothing."""
    from harness.modules import never_replay  # It imports PyTorch, which must come after the settings above.

    ragged.pose_idly(monkeypatch)
    never_replay(monkeypatch)
    return ragged.note_launches(monkeypatch)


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
