"""The pack format, and what it refuses."""

import io
import json
import re
import shutil
import zipfile

import pytest

from harness import DATA, ROOT
from ottava._runtime.packs import archive
from ottava._runtime.packs.instances import CORE_SOURCES, PackError, source_digest

PACKAGE = ROOT / "src" / "ottava"
FIXTURE = DATA / "kernels_v1.pack"


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as opened:
        for name, data in members.items():
            opened.writestr(name, data)
    return buffer.getvalue()


def edited(pack, entry=None, **fields):
    members = members_of(archive.encode(pack))
    manifest = json.loads(members["manifest.json"])
    for each in manifest["instances"].values():
        each.update(entry or {})
    return zipped(members | {"manifest.json": json.dumps(manifest | fields)})


def test_a_pack_of_format_1_still_opens(kernels):
    """Never rebuild this file. It is what the first release wrote."""
    pack = archive.decode(FIXTURE.read_bytes())
    (compiled,) = pack.instances.values()
    assert (pack.model, pack.debug, pack.toolchain.triton) == ("a recorded run", False, "3.6.0")
    assert compiled._replace(cubin=compiled.cubin[:4]) == ("update_scales_kernel", 90, b"\x7fELF", 128, 16, [])
    assert "1 instances for sm_90" in kernels("install", FIXTURE)


def test_identical_code_is_stored_once_and_order_does_not_matter(pack):
    (code,) = pack.instances.values()
    instances = {"a": code, "b": code._replace(shared=0), "c": code._replace(cubin=b"other")}
    data = archive.encode(pack._replace(instances=instances))
    assert archive.decode(data) == pack._replace(instances=instances)
    assert len(members_of(data)) == 3
    assert archive.encode(pack._replace(instances=dict(reversed(instances.items())))) == data


def test_no_damage_goes_unnoticed(pack):
    data = archive.encode(pack)
    for at in range(len(data)):
        with pytest.raises(PackError):
            archive.decode(data[:at])
        for bits in (1, 0xFF):
            try:
                opened = archive.decode(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :])
            except PackError:
                continue
            assert opened == pack  # The byte held a date or the like.


def test_code_must_match_its_name(pack):
    members = {n: d if n == "manifest.json" else b"other" for n, d in members_of(archive.encode(pack)).items()}
    with pytest.raises(PackError, match="does not match its digest"):
        archive.decode(zipped(members))


@pytest.mark.parametrize("path", ["../outside.cubin", "/tmp/outside.cubin", "code/../../outside", "C:\\x", "setup.py"])
def test_a_path_outside_is_refused(pack, path):
    for data in (edited(pack, {"code": path}), zipped(members_of(archive.encode(pack)) | {path: b""})):
        with pytest.raises(PackError, match="names the path"):
            archive.decode(data)


@pytest.mark.parametrize(
    ("entry", "fields"),
    [
        ({"threads": "128"}, {}),
        ({"shared": -1}, {}),
        ({"boxes": [[64, 3]]}, {}),
        ({"code": f"code/{'0' * 64}.cubin"}, {}),
        ({}, {"instances": []}),
        ({}, {"instances": {"key": None}}),
        ({}, {"triton": 3.6}),
    ],
)
def test_a_wrong_manifest_is_refused(pack, entry, fields):
    with pytest.raises(PackError, match="damaged"):
        archive.decode(edited(pack, entry, **fields))


@pytest.mark.parametrize("manifest", ["[]", "[" * 100_000, "\xff"], ids=["list", "deep", "text"])
def test_a_manifest_that_is_no_object_is_refused(manifest):
    with pytest.raises(PackError, match="damaged"):
        archive.decode(zipped({"manifest.json": manifest}))


def test_a_later_format_is_named_and_a_new_field_is_ignored(pack):
    with pytest.raises(PackError, match=r"it has format 2, .* reads format 1"):
        archive.decode(edited(pack, format=2))
    assert archive.decode(edited(pack, {"registers": 32}, comment="new")) == pack


def test_an_oversized_pack_is_refused_before_it_is_read(pack, monkeypatch, tmp_path):
    with pytest.raises(PackError, match="oversized"):
        archive.decode(zipped({"manifest.json": bytes(17 * 2**20)}))
    with pytest.raises(PackError, match="neither stored nor deflated"):
        archive.decode(zipped(members_of(archive.encode(pack)), zipfile.ZIP_BZIP2))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(archive.MOST_BYTES + 1)
    with pytest.raises(PackError, match="oversized"):
        archive.read_bytes(tmp_path / "sparse")
    data = archive.encode(pack)
    monkeypatch.setattr(archive, "MOST_BYTES", sum(map(len, members_of(data).values())) - 1)
    with pytest.raises(PackError, match="oversized"):
        archive.decode(data)


def test_the_key_covers_everything_that_decides_the_code(instance, pack, monkeypatch):
    changes = {"kernel": "b", "capability": 89, "options": {"num_warps": 8}, "kinds": ["*fp32", "i32", 128]}
    keys = [instance.key, *(instance._replace(**{name: value}).key for name, value in changes.items())]
    for name in pack.toolchain._fields:
        monkeypatch.setattr(
            "ottava._runtime.packs.instances.toolchain", lambda n=name: pack.toolchain._replace(**{n: "other"})
        )
        keys.append(instance.key)
    assert len(set(keys)) == 8


def test_the_digest_follows_the_source_and_not_its_place(tmp_path):
    def digest(folder, records="a", kernel="b"):
        for part in ("_core", "_runtime", "_kernels"):
            shutil.copytree(PACKAGE / part, tmp_path / folder / part)
        (tmp_path / folder / "_core/specs.py").write_text(records)
        (tmp_path / folder / "_kernels/norm.py").write_text(kernel)
        return source_digest(tmp_path / folder)

    assert digest("one") == digest("two")
    assert len({digest("three"), digest("four", records="c"), digest("five", kernel="c")}) == 3


def test_kernels_import_no_source_that_the_digest_misses():
    text = "".join(path.read_text() for path in (PACKAGE / "_kernels").rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) ottava\.?(\S*)", text.replace("_core import ", "_core.")))
    others = {name for name in imported if not name.startswith("_kernels")}
    assert others == {"_runtime.launch", *(f"_core.{name}" for name in CORE_SOURCES)}
