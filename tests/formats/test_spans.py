"""The limit on a record, and resuming, in every text format."""

import gzip

import pytest
from formats.texts import assert_refused, rows_of, use_blocks_of

import feedline as fl
from feedline.storage import Window

# What stands before and after a second record, which is a quoted text.
AROUND = {
    fl.JsonLines: (b'"a"\r\n', b'\r\n"b"'),
    fl.JsonArray: (b'["a",', b',"b"]'),
    fl.Text: (b"a\r\n", b"\r\nb"),
    fl.Csv: (b"name\r\na\r\n", b"\r\nb"),
}


def content(kind, size):
    return (b'"' + b"x" * (size - 2) + b'"').join(AROUND[kind])


@pytest.mark.parametrize("block", [4, 7, 1 << 20])
@pytest.mark.parametrize("kind", AROUND)
def test_the_limit_is_exact(tmp_path, monkeypatch, kind, block):
    use_blocks_of(block, monkeypatch)
    path, format = tmp_path / "a", kind(max_record_bytes=100)
    assert len(rows_of(path, content(kind, 100), format)) == 3
    assert_refused(path, content(kind, 101), "longer than 100 bytes.*max_record_bytes", format)
    assert len(fl.read(path, kind())) == 3
    with pytest.raises(fl.StorageError, match="longer than 100 bytes"):  # although its index is cached now
        list(fl.read(path, format))


@pytest.mark.parametrize("kind", AROUND)
def test_a_long_record_in_compressed_data_is_refused_before_it_is_held(tmp_path, monkeypatch, kind):
    sizes, move = [], Window.move
    monkeypatch.setattr(Window, "move", lambda self, start, size: sizes.append(size) or move(self, start, size))
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(content(kind, 70 << 20), 1))
    with pytest.raises(fl.StorageError, match="max_record_bytes"):
        list(fl.stream(path, kind(max_record_bytes=64 << 20)))
    assert max(sizes) <= 8 << 20


@pytest.mark.parametrize("kind", AROUND)
def test_resuming_around_a_measured_record(tmp_path, monkeypatch, kind):
    use_blocks_of(4, monkeypatch)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + content(kind, 50)))
    assert len(list(fl.stream(path, kind()))) == 3
    fl.testing.assert_resumable(fl.stream(path, kind()), ways=[])


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize("kind", AROUND)
def test_compressed_data_that_is_cut_gives_no_partial_record(tmp_path, monkeypatch, kind, block):
    use_blocks_of(block, monkeypatch)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(content(kind, 3000), 0)[:-1000])
    rows = []
    with pytest.raises(fl.StorageError, match=r"a\.gz cannot be read beyond"):
        rows += fl.stream(path, kind())
    assert rows in ([], ["a"], [{"name": "a"}])
