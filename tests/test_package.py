"""The package as a whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ottava

DOCS = Path(__file__).parents[1] / "docs"
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
import ottava as te

slow_to_import = {"torch._dynamo", "typer", "matplotlib"}
layer = te.TransformerLayer(32, 64, 2)
x = torch.randn(5, 2, 32, device=next(layer.parameters()).device)
for _ in range(2):
    with te.autocast():
        y = layer(x)
    y.sum().backward()
assert all(p.grad.isfinite().all() for p in layer.parameters())
assert not te.is_fp8_available()
assert not slow_to_import & set(sys.modules), slow_to_import & set(sys.modules)
"""


def test_it_imports_and_trains_without_triton_with_one_warning():
    environment = os.environ | {"PYTHONPATH": str(Path(ottava.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("FallbackWarning:") == 1


@pytest.mark.parametrize("module", [ottava, ottava.recipe, ottava.compat], ids=["ottava", "recipe", "compat"])
def test_every_public_name_exists_and_is_documented(module):
    words = {word for page in DOCS.glob("*.md") for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))}
    assert [name for name in module.__all__ if not hasattr(module, name) or name not in words] == []


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
@pytest.mark.parametrize(("page", "blocks"), [("api.md", 1), ("getting-started.md", None)])
def test_the_examples_in_the_manual_train(page, blocks):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    exec("".join(examples[:blocks]), names := {})
    assert all(parameter.grad.isfinite().all() for parameter in names["layer"].parameters())
