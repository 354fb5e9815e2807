"""The wheel is small and pure, and works away from the checkout. No test here reaches a package index."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.slow

pytest.importorskip("hatchling")

OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
IMPORT = """
import sys, time
import torch

start = time.process_time()
import ottava
print(time.process_time() - start, ottava.__file__, sep="\\n")
assert not torch.cuda.is_initialized()
assert "triton" not in sys.modules
"""


def run(*command, cwd=None, first_on_path=None):
    paths = [path for path in (first_on_path, *sys.path) if path and Path(path) != ROOT / "src"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


@pytest.fixture
def git_url(tmp_path):
    """A repository of its own, so that changes which are not yet committed are tested too."""
    if shutil.which("git") is None:
        pytest.skip("needs git")
    shutil.copytree(ROOT / "src", (repository := tmp_path / "repository") / "src")
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, repository)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *command, cwd=repository)
    return f"git+{repository.as_uri()}"


def test_the_wheel_is_pure_python_and_under_700_kb(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert wheel.stat().st_size < 700_000
    with zipfile.ZipFile(wheel) as opened:
        names = {name for name in opened.namelist() if not name.startswith("ottava-")}
    source = (path for path in (ROOT / "src/ottava").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert names == {path.relative_to(ROOT / "src").as_posix() for path in source}
    assert {Path(name).suffix for name in names} <= {".py", ".typed", ""}


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_it_installs_imports_quickly_and_trains(request, tmp_path, source):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, request.getfixturevalue(source))
    seconds, file = run(sys.executable, "-c", IMPORT, first_on_path=site).splitlines()
    assert Path(file).is_relative_to(site)
    assert float(seconds) < 0.3
    options = "--device", "cpu", "--steps", "2", "--validation-batches", "1"
    assert "after 2 steps" in run(site / "bin/ottava", "train", *options, first_on_path=site)
