import pytest

import feedline as fl

READERS = pytest.mark.parametrize("read", [fl.read, fl.stream])
CONTENTS = {"LICENSE": b"l", "a.v1.TXT": b"a", "b [1]/c.json": b"[1]", "empty.txt": b"", "z.gz": b"as stored"}


@pytest.fixture
def folder(tmp_path):
    for name, content in {**CONTENTS, ".DS_Store": b"?"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


@READERS
def test_each_file_is_a_sample(folder, read):
    fields = ["data", "txt", "json", "txt", "gz"]
    assert list(read(folder, fl.Files())) == [
        {"__key__": str(folder / name), field: CONTENTS[name]} for name, field in zip(CONTENTS, fields, strict=True)
    ]
    assert [sample["txt"] for sample in read(folder, fl.Files("TXT")).map(fl.decode)] == ["a", ""]
    assert [s["x"] for s in read(folder, fl.Files(field="x", recursive=False))] == [b"l", b"a", b"", b"as stored"]


def test_a_restore_at_every_step_goes_on_exactly(folder):
    fl.testing.assert_resumable(fl.read(folder, fl.Files())[[4, 0, 3, 0]].shuffle(seed=0), epochs=1)
    fl.testing.assert_resumable(fl.stream(folder, fl.Files(), seed=0, parallel=2), ways=[{"method": "thread"}])


@READERS
def test_a_large_or_changed_file_is_an_error(folder, read):
    with pytest.raises(fl.StorageError, match=r"c\.json has 3 bytes.*max_record_bytes"):
        list(read(folder, fl.Files(max_record_bytes=2)))
    dataset = read(folder, fl.Files())
    (folder / "LICENSE").write_bytes(b"")
    with pytest.raises(fl.StorageError, match="LICENSE changed"):
        list(dataset)
