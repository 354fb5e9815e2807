"""`install`, `list` and `clear`, and which packs a run takes."""

import hashlib
import os

import pytest

from ottava import FallbackWarning
from ottava._runtime.packs import archive, cache, installed

pytestmark = pytest.mark.filterwarnings("error::ottava.FallbackWarning")


@pytest.fixture
def file(pack, tmp_path):
    (path := tmp_path / "[b]my.pack").write_bytes(archive.encode(pack))
    return path


def test_install_list_and_clear(kernels, file, pack, instance, home):
    assert "No pack is installed" in kernels("list")
    kernels("install", file)
    kernels("install", file, "--sha256", hashlib.sha256(file.read_bytes()).hexdigest().upper())
    file.unlink()
    assert installed.find(instance) == pack.instances[instance.key]
    cache.obtain(instance, False, lambda: pack.instances[instance.key])
    listed = kernels("list")
    assert listed.count("a small model") == 1
    assert "Cache: 1 instances" in listed

    (mine := home / "packs/notes.pack").write_text("not Ottava's")
    assert kernels("clear", "--cache") == "Cached instances removed: 1\n"
    assert kernels("clear") == "Installed packs removed: 1\nCached instances removed: 0\n"
    assert [path for path in home.rglob("*") if path.is_file()] == [mine]


def test_a_named_pack_is_only_read(kernels, file, pack, instance, home, monkeypatch):
    monkeypatch.setenv("OTTAVA_KERNELS", f"{file}{os.pathsep}")
    assert installed.find(instance) == pack.instances[instance.key]
    assert str(file) in kernels("list")
    kernels("clear")
    assert file.read_bytes() == archive.encode(pack)
    assert not home.exists()


def test_packs_add_up(file, pack, instance, monkeypatch):
    other = instance._replace(kernel="b_kernel")
    code = pack.instances[instance.key]._replace(cubin=b"other")
    installed.install(archive.encode(pack._replace(instances={other.key: code, instance.key: code})))
    monkeypatch.setenv("OTTAVA_KERNELS", str(file))
    assert (installed.find(instance), installed.find(other)) == (pack.instances[instance.key], code)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent\x1b.pack"], r"absent\x1b.pack is not installed: it cannot be read"),
        (["."], "it is not a file"),
        (["cut.pack"], "it is damaged"),
        (["[b]my.pack", "--sha256", "0" * 64], "[b]my.pack is not installed: its SHA-256 is"),
        (["[b]my.pack", "--sha256", "abc"], "64 hexadecimal digits"),
    ],
)
def test_what_is_not_installed(kernels, file, home, arguments, message):
    file.with_name("cut.pack").write_bytes(file.read_bytes()[:-30])
    assert message in kernels("install", *arguments, status=1)
    assert not home.exists()


def test_a_home_that_cannot_be_written_is_an_error(kernels, file, home):
    home.write_text("")
    assert kernels("install", file, status=1).startswith("error: ")


@pytest.mark.parametrize(
    ("toolchain", "capability", "damage", "why"),
    [
        ({}, 89, 0, "it is for sm_90, and this GPU is sm_89"),
        ({"ottava": "0.0\x1b"}, 90, 0, r"it is for Ottava 0.0\x1b"),
        ({"triton": "3.0.0"}, 90, 0, "it is for Triton 3.0.0"),
        ({"source": "other"}, 90, 0, "another revision"),
        ({}, 90, 40, "it is damaged"),
    ],
)
def test_an_unusable_pack_gives_one_warning(file, pack, instance, monkeypatch, toolchain, capability, damage, why):
    file.write_bytes(archive.encode(pack._replace(toolchain=pack.toolchain._replace(**toolchain)))[damage:])
    monkeypatch.setenv("OTTAVA_KERNELS", str(file))
    with pytest.warns(FallbackWarning) as caught:
        found = [installed.find(instance._replace(capability=capability, kernel=name)) for name in ("a_kernel", "b")]
    assert found == [None, None]
    assert len(caught) == 1
    assert why in str(caught[0].message)


def test_installing_for_another_version_says_so(kernels, file, pack):
    file.write_bytes(archive.encode(pack._replace(toolchain=pack.toolchain._replace(triton="3.0.0"))))
    assert "Passed over here, because it is for Triton 3.0.0" in kernels("install", file)


def test_with_no_pack_there_is_no_warning(instance):
    assert installed.find(instance) is None
