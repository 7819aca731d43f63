import pytest
from helpers import numbered_tar

import feedline as fl


def test_notes_beside_shards_are_left_out_and_are_data_by_themselves(tmp_path):
    (tmp_path / "README.txt").write_text("a note\n")
    assert list(fl.read(tmp_path)) == ["a note"]
    (tmp_path / "stats.json").write_text("{}")
    numbered_tar(tmp_path / "0.tar", range(2))
    assert [sample["cls"] for sample in fl.read(tmp_path)] == [b"0", b"1"]


def test_two_kinds_of_shard_in_a_folder_need_a_format(tmp_path):
    numbered_tar(tmp_path / "0.tar", range(2))
    (tmp_path / "1.jsonl").write_text("1\n")
    with pytest.raises(ValueError, match=r"1\.jsonl beside 0\.tar"):
        fl.read(tmp_path)
    assert list(fl.read(tmp_path, fl.JsonLines())) == [1]
    with pytest.raises(TypeError, match=r"such as fl\.Tar\(\)"):
        fl.read(tmp_path, fl.Tar)


def test_a_shards_number_may_follow_the_extension(tmp_path):
    (tmp_path / "train.jsonl-00000-of-00001").write_text("1\n")
    assert list(fl.stream(tmp_path)) == [1]
