"""The package as a whole."""

import ast
import enum
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ottava
from harness import DOCS

PACKAGE = Path(ottava.__file__).parent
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


@pytest.mark.slow
def test_a_child_process_imports_the_package_that_is_under_test(tmp_path):
    command = [sys.executable, "-c", "import ottava; print(ottava.__file__)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == ottava.__file__


@pytest.mark.slow
def test_it_imports_and_trains_without_triton_with_one_warning():
    result = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("FallbackWarning:") == 1


@pytest.mark.parametrize("module", [ottava, ottava.recipe, ottava.compat], ids=["ottava", "recipe", "compat"])
def test_every_public_name_exists_and_is_documented(module):
    """A name counts if it heads a section of the API page, or starts a row of a table in some page."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    entries = " ".join(re.findall(r"^(?:#+ .*|\|[^|]*)", text, re.MULTILINE))
    listed = {name.rpartition(".")[2] for name in re.findall(r"`([\w.]+)[`(]", entries)}
    assert [name for name in module.__all__ if not hasattr(module, name) or name not in listed] == []


@pytest.mark.parametrize("name", [name for name in ottava.__all__ if hasattr(getattr(ottava, name), "forward")])
def test_the_manual_names_every_argument_of_a_module(name):
    kind, page = (
        getattr(ottava, name),
        "".join((DOCS / x).read_text(encoding="utf-8") for x in ("modules.md", "experts.md")),
    )
    arguments = [*inspect.signature(kind).parameters, *list(inspect.signature(kind.forward).parameters)[1:]]
    assert [argument for argument in arguments if f"`{argument}`" not in page] == []


@pytest.mark.parametrize("module", [ottava, ottava.recipe, ottava.ops, ottava.optimizers])
def test_the_manual_names_every_argument_of_a_class(module):
    words = set(re.findall(r"\w+", "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))))
    classes = [kind for name in module.__all__ if inspect.isclass(kind := getattr(module, name))]
    not_built_by_users = (enum.Enum, Exception, ottava.ManualOffloadSynchronizer)
    built = [kind for kind in classes if not issubclass(kind, not_built_by_users)]
    arguments = {name for kind in built for name in inspect.signature(kind).parameters if name[0] != "_"}
    assert arguments - words <= {"args", "kwargs"}


def imports_of(path):
    """The entries of `src/ottava` that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ottava":
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_go_down_the_table_of_layers():
    table = (DOCS / "architecture.md").read_text(encoding="utf-8").partition("## Layers")[2].partition("\n## ")[0]
    layers = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    entries = {path.stem: path for path in PACKAGE.iterdir() if not path.name.startswith(("__", "py."))}
    assert sorted(layers) == sorted(entries)
    assert len([path for path in PACKAGE.iterdir() if path.name != "__pycache__"]) <= 20
    upward = {
        (str(file.relative_to(PACKAGE)), imported)
        for rank, layer in enumerate(layers)
        for file in (entries[layer].rglob("*.py") if entries[layer].is_dir() else [entries[layer]])
        for imported in imports_of(file)
        if imported in layers[:rank]
    }
    assert upward == set()


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
@pytest.mark.parametrize(
    ("page", "blocks"),
    [("api.md", 1), ("experts.md", 1), ("microscaling.md", 1), ("optimizers.md", 1), ("getting-started.md", None)],
)
def test_the_examples_in_the_manual_train(page, blocks):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    exec("".join(examples[:blocks]), names := {})
    assert all(parameter.grad.isfinite().all() for parameter in names["layer"].parameters())
