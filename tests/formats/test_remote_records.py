import zipfile

import pytest
import servers

import feedline as fl
from feedline.formats import tfrecord

pytestmark = pytest.mark.parametrize("read", [fl.read, fl.stream])


@pytest.fixture
def web(monkeypatch):
    servers.keep_to_loopback(monkeypatch)
    with servers.Web() as server:
        yield server


def test_tfrecord(web, read):
    assert list(read(web.put("a.tfrecord", tfrecord.encode({"a": "b"}) * 3))) == [{"a": b"b"}] * 3


def test_zip(web, read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0.txt", "a")
    assert list(read(web.put("a.zip", path.read_bytes()))) == [{"__key__": "0", "txt": b"a"}]


def test_whole_files_and_their_classes(web, read):
    urls = [web.put("sea lion/1.jpg", b"1"), web.put("cat/1.jpg", b"")]
    assert [sample["jpg"] for sample in read(urls, fl.Files())] == [b"1", b""]
    assert [(s["label"], s["class_name"]) for s in read(urls, fl.ImageFolder())] == [(1, "sea lion"), (0, "cat")]


def test_array_record_needs_a_disk_cache(web, read, tmp_path):
    out = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(tmp_path / "a"))
    out.write(b"record")
    out.close()
    url = web.put("a.array_record", (tmp_path / "a").read_bytes())
    with pytest.raises(ValueError, match="DiskCache"):
        list(read(url))
    assert list(read(url, cache=fl.DiskCache(tmp_path / "cache"))) == [b"record"]
