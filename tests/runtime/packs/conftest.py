import pytest
from typer.testing import CliRunner

from ottava._runtime.packs import archive, installed
from ottava._runtime.packs.instances import Compiled, Instance, toolchain
from ottava._tools.build import architectures, jobs
from ottava._tools.cli import app


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """An empty cache, no packs, and none of the user's settings."""
    ours = "OTTAVA_KERNELS", "OTTAVA_RECORD_KERNELS", *architectures.VARIABLES, *jobs.VARIABLES
    for name in (*ours, "FORCE_COLOR", "TTY_COMPATIBLE", "TRITON_ALWAYS_COMPILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OTTAVA_CACHE_DIR", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    installed._usable.cache_clear()
    yield tmp_path / "home"
    installed._usable.cache_clear()


@pytest.fixture
def kernels():
    """Run `ottava kernels`, and return what it printed."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, ["kernels", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def instance():
    pytest.importorskip("triton")
    return Instance("a_kernel", 90, {"num_warps": 4}, ["*fp32:16", "i32", 128])


@pytest.fixture
def pack(instance):
    code = Compiled("a_kernel", 90, b"machine code " * 50, 128, 1024, [((64, 128), 3)])
    return archive.Pack(toolchain(), "a small model", False, {instance.key: code})
