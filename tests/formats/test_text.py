import random

import pytest
from format_suite import FormatSuite
from formats.texts import assert_refused, rows_of, use_blocks_of

import feedline as fl


class TestSuite(FormatSuite):
    suffix = ".txt"
    shows_truncation = False

    def write(self, path, count, size=8):
        lines = [f"{n} é" + "x" * size for n in range(count)]
        path.write_bytes("".join(line + "\n" for line in lines).encode())
        return lines


@pytest.mark.parametrize("block", [3, 64, 1 << 20])
@pytest.mark.parametrize("endings", [["\n"], ["\r\n"], ["\n", "\r", "\r\n"]])
@pytest.mark.parametrize("longest", [1, 2000])
def test_lines_are_those_of_open(tmp_path, monkeypatch, block, endings, longest):
    use_blocks_of(block if longest == 1 else 64 * block, monkeypatch)
    rng, path = random.Random(0), tmp_path / "A.TXT"
    choices = ["", " \t", " é ", "a\u2028b\x0c\x85c", "\0", "007", "x" * longest]
    text = "\ufeff" + "".join(rng.choice(choices) + rng.choice(endings) for _ in range(100)) + "end"
    kept = rows_of(path, text, fl.Text(keep_blank=True))
    with open(path, encoding="utf-8-sig") as file:
        lines = [line.removesuffix("\n") for line in file]
    assert kept == lines
    assert rows_of(path, text) == [line for line in lines if line.strip()]


def test_another_encoding_must_be_named(tmp_path):
    content = "a\nZoë\n".encode("cp1252")
    assert_refused(tmp_path / "a.txt", content, "line 2.*0xeb.*encoding=")
    assert rows_of(tmp_path / "a.txt", content, fl.Text(encoding="cp1252")) == ["a", "Zoë"]


def test_utf_16_is_refused(tmp_path):
    assert_refused(tmp_path / "a.txt", "a\n".encode("utf-16"), "line 1.*UTF-8")
    with pytest.raises(ValueError, match="UTF-8"):
        fl.Text(encoding="utf-16")


@pytest.mark.parametrize("reader", [fl.read, fl.stream])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_a_git_lfs_pointer_is_not_data(tmp_path, reader, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n")
    with pytest.raises(fl.StorageError, match=f"{name} is a Git LFS pointer"):
        list(reader(tmp_path / name))
