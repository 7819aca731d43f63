import os
import shutil
import subprocess
import tarfile
import tracemalloc
from unittest import mock

import pytest
from formats.archives import (
    FORMS,
    both_ways,
    indexed,
    members_of,
    numbered,
    patched,
    streamed,
    tar_bytes,
    until_fault,
    write,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from feedline.errors import StorageError
from feedline.formats import Tar, resolve
from feedline.formats.tar import headers
from feedline.storage.records import scan
from feedline.storage.window import Window

LONG_KEY = "é" * 45 + "k" * 25 + "/" + "d" * 30 + "/" + "ü" + "n" * 88  # Fits ustar's prefix and name.
LONGER_KEY = "é" * 40 + "x" * 160


def run_tar(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    subprocess.run([tool, *map(str, arguments)], check=True, env={**os.environ, "LC_ALL": "C.UTF-8"})


def by_tarfile(path):
    """The convention, written plainly."""
    samples = {}
    with tarfile.open(path, ignore_zeros=True) as tar:
        for member in tar:
            folder, slash, base = member.name.removeprefix("./").rpartition("/")
            stem, _, field = base.partition(".")
            if member.isfile() and stem and field:
                key = folder + slash + stem
                samples.setdefault(key, {"__key__": key})[field] = tar.extractfile(member).read()
    return list(samples.values())


def test_case_32_key_ends_at_the_first_dot_of_the_base_name(tmp_path):
    path = write(tmp_path / "x.tar", tar_bytes([("v1.0/a.jpg", b"1"), ("v1.0/a.seg.png", b"2")]))
    assert both_ways(path) == [{"__key__": "v1.0/a", "jpg": b"1", "seg.png": b"2"}]


def test_case_33_a_key_in_two_shards_is_two_samples(tmp_path):
    write(tmp_path / "0.tar", tar_bytes([("0.jpg", b"1")]))
    write(tmp_path / "1.tar", tar_bytes([("0.jpg", b"2")]))
    assert both_ways(tmp_path) == [{"__key__": "0", "jpg": b"1"}, {"__key__": "0", "jpg": b"2"}]


@pytest.mark.parametrize("field", ["jpg", "__key__"])
def test_case_33_a_field_twice_is_an_error(tmp_path, any_window, field):
    members = [*members_of(numbered(3)), ("x.jpg", b"1"), (f"x.{field}", b"2"), ("y.jpg", b"3")]
    path = write(tmp_path / "shard.tar", tar_bytes(members))
    samples, message = until_fault(path)
    assert samples == numbered(3) and "twice for key 'x'" in message
    with pytest.raises(StorageError, match=r"shard\.tar .* twice for key 'x'"):
        indexed(path)


def test_case_34_interleaved_members(tmp_path, any_window):
    path = write(tmp_path / "x.tar", tar_bytes([(name, name.encode()) for name in ["0.a", "1.a", "0.b", "1.b"]]))
    assert indexed(path) == [
        {"__key__": "0", "a": b"0.a", "b": b"0.b"},
        {"__key__": "1", "a": b"1.a", "b": b"1.b"},
    ]
    samples, message = until_fault(path)
    assert samples == [] and "key '0'" in message and "fl.read" in message


@pytest.mark.parametrize(("returning", "caught"), [("3", True), ("95", True), ("85", False)])
def test_case_34_the_first_and_latest_keys_are_remembered(tmp_path, any_window, monkeypatch, returning, caught):
    monkeypatch.setattr("feedline.formats.tar.streamed.REMEMBERED_KEYS", 8)
    monkeypatch.setattr("feedline.formats.tar.streamed._LOOKAHEAD_BYTES", 10 * 2048)
    path = write(tmp_path / "x.tar", tar_bytes([*members_of(numbered(100)), (f"{returning}.c", b"")]))
    if caught:
        assert until_fault(path)[0] == numbered(90)
    else:
        assert len(streamed(path)) == 101


def test_case_34_a_missing_field_shifts_nothing(tmp_path, any_window):
    names = ["0.a", "0.b", "1.b", "2.c", "3.a", "3.c", "3.b"]
    path = write(tmp_path / "x.tar", tar_bytes([(name, name.encode()) for name in names]))
    assert both_ways(path, Tar(fields=["b", "a"])) == [
        {"__key__": "0", "a": b"0.a", "b": b"0.b"},
        {"__key__": "1", "b": b"1.b"},
        {"__key__": "2"},
        {"__key__": "3", "a": b"3.a", "b": b"3.b"},
    ]
    assert both_ways(path, Tar(fields=[])) == [{"__key__": key} for key in "0123"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tool", ["tar", "bsdtar", "tarfile"])
def test_case_35_real_writers(tmp_path, any_window, tool, form):
    keys = ["0", "v1.0/a", LONG_KEY, *([] if form == "ustar" else [LONGER_KEY])]
    samples = [{"__key__": key, "jpg": key.encode() * 9, "cls": b""} for key in keys]
    members = [("README", b"r"), ("._0.jpg", b"m"), *members_of(samples), ("v1.0/.DS_Store", b"d")]
    for name, data in members:
        write(tmp_path / "in" / name, data)
    (tmp_path / "in" / "empty.d").mkdir()
    names = [".", "./empty.d", *(f"./{name}" for name, _ in members)]
    path = tmp_path / "x.tar"
    if tool == "tarfile":
        with tarfile.open(path, "w", format=FORMS[form]) as tar:
            for name in names:
                tar.add(tmp_path / "in" / name, name, recursive=False)
    else:
        option = "gnutar" if (tool, form) == ("bsdtar", "gnu") else form
        run_tar(tool, f"--format={option}", "--no-recursion", "-cf", path, "-C", tmp_path / "in", *names)
    assert both_ways(path) == samples == by_tarfile(path)


def test_case_35_an_archive_with_no_members_is_empty(tmp_path):
    assert both_ways(write(tmp_path / "a.tar", tar_bytes([]))) == []
    write(tmp_path / "b.tar", tar_bytes(members_of(numbered(2))))
    assert both_ways(tmp_path) == numbered(2)


def test_headers_without_magic(tmp_path, any_window):
    for name, data in members_of(numbered(4, size=700)):
        write(tmp_path / "in" / name, data)
    run_tar("tar", "--format=v7", "--sort=name", "-cf", tmp_path / "x.tar", "-C", tmp_path / "in", ".")
    assert both_ways(tmp_path / "x.tar") == numbered(4, size=700)


@pytest.mark.parametrize(
    ("place", "field", "options"),
    [
        (124, b"\x80" + (600).to_bytes(11), {}),
        (124, b"%012o" % 600, {}),
        (124, b"%010o \0" % 600, {}),
        (124, b"%11o " % 600, {}),
        (0, b"0.a\0left/over.x", {}),
        (0, b"", {"checksum": b"%07o\0"}),
        (265, b"\xe9\xe9", {"signed": True}),
        (345, b"14000000000", {}),
    ],
)
def test_unusual_but_valid_headers(tmp_path, place, field, options):
    data = patched(tar_bytes(members_of(numbered(2, size=600)), "gnu"), 0, place, field, **options)
    assert both_ways(write(tmp_path / "x.tar", data)) == numbered(2, size=600)


def test_pax_size_and_global_header(tmp_path, any_window):
    inner = tar_bytes([("inner.txt", b"no")])
    data = tar_bytes([("0.tar", inner)], pax_headers={"size": str(len(inner))})
    data = tarfile.TarInfo.create_pax_global_header({"comment": "v1.0"}) + patched(data, 1024, 124, b"0" * 11)
    assert both_ways(write(tmp_path / "x.tar", data)) == [{"__key__": "0", "tar": inner}]


def test_concatenated_archives(tmp_path, any_window):
    first, second = numbered(2), numbered(3, prefix="x")
    data = tar_bytes(members_of(first), "gnu") + tar_bytes([]) + tar_bytes(members_of(second))
    assert both_ways(write(tmp_path / "x.tar", data)) == first + second


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_is_an_error_unless_its_field_is_left_out(tmp_path, any_window, link):
    for name in ["0.cls", "0.txt", "1.txt"]:
        write(tmp_path / name, b"7")
    link(tmp_path / "0.cls", tmp_path / "1.cls")
    path = tmp_path / "x.tar"
    run_tar("tar", "-cf", path, "-C", tmp_path, "0.cls", "0.txt", "1.cls", "1.txt")
    samples, message = until_fault(path)
    assert len(samples) == 1 and "key '1'" in message and "--hard-dereference" in message
    with pytest.raises(StorageError, match="link"):
        indexed(path)
    assert len(both_ways(path, Tar(fields=["txt"]))) == 2


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_member_is_an_error(tmp_path, form):
    os.truncate(write(tmp_path / "0.bin", b"x"), 1 << 20)
    run_tar("tar", "--sparse", f"--format={form}", "-cf", tmp_path / "x.tar", "-C", tmp_path, "0.bin")
    assert "sparse" in until_fault(tmp_path / "x.tar")[1]


@pytest.mark.parametrize(
    ("length", "whole"), [(0, 0), (100, 0), (4096, 1), (4196, 1), (4612, 2), (4700, 2), (5120, 2), (8192, 3)]
)
def test_case_36_a_cut_tar(tmp_path, any_window, length, whole):
    path = write(tmp_path / "cut.tar", tar_bytes(members_of(numbered(4)))[:length])
    samples, message = until_fault(path)
    assert samples == numbered(whole) and "cut short" in message
    with pytest.raises(StorageError, match=r"cut\.tar is cut short"):
        indexed(path)


@pytest.mark.parametrize("place", [0, 130, 150, 156, 258, 511])
def test_case_36_a_bad_header_checksum(tmp_path, any_window, place):
    data = bytearray(tar_bytes(members_of(numbered(4))))
    data[5120 + place] ^= 1
    path = write(tmp_path / "bad.tar", data)
    samples, message = until_fault(path)
    assert samples == numbered(2) and "at byte 5120" in message and "checksum" in message
    with pytest.raises(StorageError, match=r"bad\.tar"):
        indexed(path)


def test_a_member_over_the_limit(tmp_path, any_window):
    path = write(tmp_path / "x.tar", tar_bytes([*members_of(numbered(2)), ("big.a", bytes(101))]))
    samples, message = until_fault(path, Tar(max_record_bytes=100))
    assert samples == numbered(2) and "key 'big'" in message and "max_record_bytes" in message
    with pytest.raises(StorageError, match="key 'big'"):
        indexed(path, Tar(max_record_bytes=100))
    assert len(both_ways(path, Tar(max_record_bytes=101))) == 3
    write(path, patched(path.read_bytes(), 4096, 124, b"\x80" + (1 << 50).to_bytes(11)))
    assert "over the limit" in until_fault(path)[1]


def test_large_members_are_neither_held_nor_read_in_vain(tmp_path):
    members = [(f"{i}.{field}", bytes(size)) for i in range(6) for field, size in [("a", 4 << 20), ("b", 1)]]
    path = write(tmp_path / "x.tar", tar_bytes(members))
    (file,), tar = resolve(path, None)
    with mock.patch.object(Window, "move", autospec=True, side_effect=Window.move) as move:
        tar.index(file)
    assert sum(call.args[2] for call in move.call_args_list) < file.size / 4
    tracemalloc.start()
    samples = streamed(path, Tar(fields="b"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == 6 and peak < 2 << 20
    assert all(sample["a"] == bytes(4 << 20) for sample in both_ways(path))


def test_repr_does_not_depend_on_how_fields_are_written():
    assert repr(Tar({"jpg", ".cls"}, max_record_bytes=5)) == "Tar(fields=('cls', 'jpg'))"


NESTED = tar_bytes([("in.txt", b"ustar"), ("in.cls", b"1")])
keys = st.from_regex(r"([a-c][a-c. é]{0,40}/){0,2}[a-cé=\n]{1,70}", fullmatch=True)
values = st.binary(max_size=20) | st.sampled_from([NESTED, NESTED[:512], bytes(1024), b"z" * 513])
fields = st.dictionaries(st.sampled_from(["a", "b.c", "JPG", "é" * 9]), values, min_size=1)


@settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(keys, fields, max_size=6),
    st.sampled_from(["gnu", "pax"]),
    st.sampled_from([0, 1.5]),
    st.sampled_from(["", "./"]),
    st.integers(1, 40),
)
def test_same_samples_as_tarfile_from_every_offset(tmp_path_factory, contents, form, mtime, prefix, blocks):
    members = [(f"{prefix}{key}.{field}", data) for key in contents for field, data in contents[key].items()]
    path = write(tmp_path_factory.mktemp("tar") / "x.tar", tar_bytes(members, form, mtime=mtime))
    expected = by_tarfile(path)
    (file,), tar = resolve(path, None)
    ends = [end for block in scan(file, tar) for end in block.ends]
    with mock.patch.object(headers, "WINDOW_BYTES", 512 * blocks):
        assert both_ways(path) == expected
        for done, offset in enumerate([0, *ends]):
            rest = [
                row
                for b in scan(file, tar, offset)
                for row in zip(b.samples, [s["__key__"] for s in b.samples], b.ends, strict=True)
            ]
            assert rest == list(zip(expected, contents, ends, strict=True))[done:]


@pytest.mark.parametrize(("block", "cause"), [(1, "damaged PAX header"), (3, "zeros in place of a header")])
def test_case_36_a_zeroed_block(tmp_path, any_window, block, cause):
    data = bytearray(tar_bytes([("é.a", b""), ("1.a", b""), ("2.a", b"")]))
    data[512 * block : 512 * (block + 1)] = bytes(512)
    assert cause in until_fault(write(tmp_path / "x.tar", data))[1]
