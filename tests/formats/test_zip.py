import struct
import tracemalloc
import zipfile

import pytest
from format_suite import FormatSuite

import feedline as fl

READERS = pytest.mark.parametrize("read", [fl.read, fl.stream])
METHODS = pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
FLAGS, METHOD, SIZE, OFFSET = (8, "<H"), (10, "<H"), (24, "<I"), (42, "<I")


def written(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return path


def altered(path, field, value):
    """Changes a field of the last member in the directory."""
    data = bytearray(path.read_bytes())
    struct.pack_into(field[1], data, data.rindex(b"PK\1\2") + field[0], value)
    path.write_bytes(data)
    return path


class TestSuite(FormatSuite):
    suffix = ".zip"
    can_be_compressed = False

    def write(self, path, count, size=8):
        samples = [{"__key__": f"v1.0/{number}", "seg.bin": b"%*d" % (size, number)} for number in range(count)]
        written(path, [(sample["__key__"] + ".seg.bin", sample["seg.bin"]) for sample in samples])
        return samples


@READERS
@METHODS
def test_members_are_grouped_wherever_they_are(tmp_path, read, method):
    noise = ["README", "d/", "__MACOSX/d/._0.a", "d/.DS_Store"]
    members = [("./d/0.a", b"x" * 9000), ("é.a", b""), *((name, b"") for name in noise), ("d\\0.B", b"y")]
    path = written(tmp_path / "A.ZIP", members, method)
    assert list(read(path)) == [{"__key__": "d/0", "a": b"x" * 9000, "B": b"y"}, {"__key__": "é", "a": b""}]
    assert list(read(path, fl.Zip(fields=["B"]))) == [{"__key__": "d/0", "B": b"y"}, {"__key__": "é"}]


def test_zip64_after_a_prefix_with_unmarked_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b.txt", b"more")
        archive.writestr("é.txt", b"text")
        archive.comment = b"a comment"
    path.write_bytes(b"#!/bin/sh\n" + altered(path, FLAGS, 0).read_bytes())
    assert list(fl.read(path)) == [{"__key__": "b", "txt": b"more"}, {"__key__": "é", "txt": b"text"}]


@READERS
def test_damage_names_the_member(tmp_path, read):
    path = written(tmp_path / "a.zip", [("0.txt", b"first"), ("1.txt", b"second")], zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"second", b"secont"))
    samples = iter(read(path))
    assert next(samples)["txt"] == b"first"
    with pytest.raises(fl.StorageError, match=r"a\.zip, the member '1\.txt' is damaged"):
        next(samples)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [(FLAGS, 1, "encrypted"), (METHOD, 9, "method 9"), (OFFSET, 0, "overlaps"), ((40, "<H"), 0o120777, "a link")],
)
def test_unreadable_members_say_why(tmp_path, field, value, cause):
    path = altered(written(tmp_path / "a.zip", [("0.a", b"x"), ("1.a", b"x")]), field, value)
    with pytest.raises(fl.StorageError, match=rf"a\.zip, the member '[01]\.a' .*{cause}"):
        fl.read(path)


def test_a_cut_archive_is_not_taken_for_the_one_inside_it(tmp_path):
    inner = written(tmp_path / "inner.zip", [("0.a", b"x")]).read_bytes()
    path = written(tmp_path / "a.zip", [("0.zip", inner)], zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(fl.StorageError, match="cut short"):
        fl.read(path)


def test_a_damaged_name_is_an_error(tmp_path):
    with pytest.raises(fl.StorageError, match="another name"):
        list(fl.read(altered(written(tmp_path / "a.zip", [("0.a", b"x")]), (46, "c"), b"1")))


def test_a_field_twice_is_an_error(tmp_path):
    with pytest.raises(fl.StorageError, match=r"'0\.a' comes twice"):
        fl.read(written(tmp_path / "a.zip", [("0.a", b"x"), ("./0.a", b"y")]))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_bomb_is_never_inflated_whatever_size_it_declares(tmp_path, method):
    path = written(tmp_path / "a.zip", [("0.a", bytes(20 << 20))], method)
    tracemalloc.start()
    try:
        with pytest.raises(fl.StorageError, match="max_record_bytes"):
            list(fl.stream(path, fl.Zip(max_record_bytes=1 << 20)))
        for size in (0, 100):
            with pytest.raises(fl.StorageError, match="damaged"):
                list(fl.stream(altered(path, SIZE, size)))
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_a_compressed_archive_says_what_to_do(tmp_path):
    with pytest.raises(ValueError, match="Decompress it"):
        list(fl.stream(written(tmp_path / "a.zip.gz", [])))
