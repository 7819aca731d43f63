import os

import pytest
from formats.archives import write

from feedline.formats import Tar, resolve


@pytest.fixture
def listed(tmp_path, monkeypatch):
    for name in ["s-10.tar", "s-09.tar", "s-08.tar", "B.TAR", "README.md", "._s-08.tar", "sub.tar/c.tgz"]:
        write(tmp_path / "run [1]" / name, b"")
    monkeypatch.chdir(tmp_path)
    return lambda paths, format=None: [file.name for file in resolve(paths, format)[0]]


def test_folder_glob_range_and_list(listed, tmp_path):
    shards = ["s-08.tar", "s-09.tar", "s-10.tar"]
    assert listed(tmp_path / "run [1]") == ["B.TAR", *shards]
    assert listed("run [1]/s-*.tar") == listed("run [1]/s-{08..10}.tar") == shards
    assert listed("run [1]/**/*.tgz") == ["c.tgz"]
    assert listed("run [1]/**", Tar()).count("c.tgz") == 1
    assert listed(["run [1]/s-10.tar", tmp_path / "run [1]/s-0{9,8}.tar"]) == shards[::-1]
    assert os.path.isabs(resolve("run [1]", None)[0][0].path)


@pytest.mark.parametrize("name", ["a[0].tar", "a{0..1}.tar", "a {b.tar"])
def test_a_file_that_exists_is_taken_literally(listed, tmp_path, name):
    for each in [name, "a0.tar", "a1.tar"]:
        write(tmp_path / each, b"")
    assert listed(name) == [name]


@pytest.mark.parametrize(
    ("paths", "named"),
    [
        ("run [1]/s-{08..11}.tar", "s-11.tar"),
        ("none/*.tar", "none/"),
        ("a{.tar", "a{"),
        (".", "no data files"),
    ],
)
def test_case_36_a_missing_shard(listed, paths, named):
    with pytest.raises(FileNotFoundError, match=named):
        listed(paths)


def test_an_empty_list_is_an_error(listed):
    with pytest.raises(ValueError, match="empty"):
        listed([])


def test_an_unknown_extension_needs_a_format(listed):
    with pytest.raises(ValueError, match=r"README\.md"):
        listed("run [1]/*")
    assert listed("run [1]/README.md", Tar()) == ["README.md"]


def test_a_folder_with_a_shard_in_two_forms_is_an_error(listed, tmp_path):
    write(tmp_path / "run [1]" / "s-08.tar.gz", b"")
    with pytest.raises(ValueError, match="twice"):
        listed("run [1]")
