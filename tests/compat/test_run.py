"""`ottava run` and `ottava.compat.install`, in processes of their own."""

import json
import os
import subprocess
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ottava
from ottava._tools.cli import app

pytestmark = pytest.mark.slow

# It differs from a run by Python itself only in its last line of output.
DESCRIBE = """
import importlib.metadata, json, subprocess, sys

print(json.dumps([__name__, __file__, sys.argv, sys.path[0], "torch" in sys.modules, sys.warnoptions]))
ask = "import importlib.metadata as m; print(m.version('transformer-engine'))"
print(importlib.metadata.version("transformer-engine"), subprocess.getoutput(f'"{sys.executable}" -c "{ask}"'))
if "--raise" in sys.argv:
    raise KeyError("from the script")
sys.exit(7)
"""
SPAWN = """
import importlib.metadata, multiprocessing

def report(*_):
    import transformer_engine.pytorch as te
    print(te.Linear.__module__, importlib.metadata.version("transformer_engine"), flush=True)

if __name__ == "__main__":
    import ottava
    print(importlib.metadata.version("transformer_engine"), flush=True)
    ottava.compat.install()
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in `tmp_path`, with another Transformer Engine installed."""
    site = tmp_path / "site"
    (site / "transformer_engine" / "pytorch").mkdir(parents=True)
    (site / "transformer_engine" / "__init__.py").write_text("raise SystemExit('the other one was imported')")
    (site / "transformer_engine-1.0.dist-info").mkdir()
    (site / "transformer_engine-1.0.dist-info" / "METADATA").write_text("Name: transformer_engine\nVersion: 1.0\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.parametrize(
    ("target", "status"),
    [(["tools/script.py", "--help", "--", "-m", "a b", "--raise"], 1), (["-m", "tools.script", "--version", ""], 7)],
    ids=["script", "module"],
)
def test_it_runs_as_python_does_but_for_the_alias_which_children_inherit(target, status, python, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "script.py").write_text(DESCRIBE)
    option = "-W", "ignore::UserWarning"
    ours, plain = python(*option, "-m", "ottava", "run", *target), python(*option, *target)
    assert (ours.returncode, ours.stderr) == (status, plain.stderr)
    (described, versions), (expected, others) = ours.stdout.splitlines(), plain.stdout.splitlines()
    assert json.loads(described) == json.loads(expected)
    assert (versions, others) == ("2.20.2+ottava 2.20.2+ottava", "1.0 1.0")


def test_a_missing_script_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "execve")  # It would replace the test run.
    result = CliRunner().invoke(app, ["run", "nowhere.py", "--help"])
    assert (result.exit_code, result.output) == (2, "There is no script at nowhere.py\n")


def test_a_python_that_ignores_the_path_is_refused(python):
    start = f"import sys; sys.path[:0] = {sys.path!r}; from ottava._tools.cli import main; main()"
    result = python("-E", "-c", start, "run", "-m", "this")
    assert (result.returncode, result.stdout) == (2, "") and "-E and -I" in result.stderr


def test_install_hides_the_other_one_only_when_called_and_reaches_spawned_children(python, tmp_path):
    (tmp_path / "script.py").write_text(SPAWN)
    result = python("script.py")
    assert result.stdout.splitlines() == ["1.0", *[f"{ottava.Linear.__module__} 2.20.2+ottava"] * 2], result.stderr


def test_install_refuses_once_the_other_one_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", types.ModuleType("transformer_engine"))
    monkeypatch.setattr(sys, "path", list(before := sys.path))
    with pytest.raises(RuntimeError, match=r"already imported.*ottava run"):
        ottava.compat.install()
    assert sys.path == before


@pytest.mark.skipif(not all(map(find_spec, ["accelerate", "lightning"])), reason="needs Accelerate and Lightning")
def test_accelerate_lightning_and_imports_under_the_alias(python):
    tests = Path(__file__).with_name("under_the_alias.py")
    result = python("-m", "ottava", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", tests)
    assert result.returncode == 0, result.stdout + result.stderr
