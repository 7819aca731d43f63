import io
import json
import tarfile

import pytest

import feedline as fl
from feedline.ptar import Ptar

SCHEMA = [".txt", ".py", ".cpp"]


def shard(path, names, content=str.encode):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name in names:
            member, data = tarfile.TarInfo(name), content(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return str(path)


def names(numbers):
    return [name for n in numbers for name in (f"a_{n}.txt", f"b_{n}.py", f"c_{n}.cpp")]


def group(number):
    return [(name, name) for name in names([number])]


def test_groups_come_from_each_shard_in_turn_until_a_reset(tmp_path):
    shards = [
        shard(tmp_path / "0.tar", ["README.md", "._a_0.txt", *names([0, 1, 2])]),
        shard(tmp_path / "1.tar.gz", names([3])),
    ]
    ptar = Ptar(shards, SCHEMA)
    assert ptar.get_next() == group(0)
    assert ptar.get_next_n(2) == [group(3), group(1)]
    assert (ptar.get_next_n(5), ptar.get_next_n(5)) == ([group(2)], [])
    with pytest.raises(StopIteration):
        ptar.get_next()
    ptar.reset()
    assert list(ptar) == list(map(group, [0, 3, 1, 2]))


def test_pairs_follow_the_schema_and_may_be_bytes(tmp_path):
    path = shard(tmp_path / "0.tar", [*names([0]), "x.y.PY", "x.y.txt"])
    assert list(Ptar([path], ["py", ".txt"], encoding=None)) == [
        [(b"b_0.py", "b_0.py"), (b"a_0.txt", "a_0.txt")],
        [(b"x.y.PY", "x.y.PY"), (b"x.y.txt", "x.y.txt")],
    ]


def test_groups_may_span_windows_and_it_resumes_anywhere(tmp_path):
    paths = [shard(tmp_path / f"{n}.tar.gz", names(range(5)), lambda name: name.encode() * 100_000) for n in range(2)]
    ptar, states = Ptar(paths, SCHEMA), []
    expected = [[(name * 100_000, name) for name in names([n])] for n in range(5) for _ in paths]
    for step in range(11):
        states.append(json.loads(json.dumps(ptar.state_dict())))
        assert ptar.get_next_n(1) == expected[step : step + 1]
    for step in (0, 3, 9, 10):
        (resumed := Ptar(paths, SCHEMA)).load_state_dict(states[step])
        assert list(resumed) == expected[step:]


@pytest.mark.parametrize("missing", ["a_1.txt", "b_1.py", "c_1.cpp", "c_2.cpp"])
def test_a_missing_member_never_shifts_the_groups(tmp_path, missing):
    ptar = Ptar([shard(tmp_path / "broken.tar", [name for name in names(range(3)) if name != missing])], SCHEMA)
    with pytest.raises(fl.StorageError, match=rf"broken\.tar .* members '._{missing[2]}\."):
        ptar.get_next_n(9)
    assert ptar.get_next_n(int(missing[2])) == list(map(group, range(int(missing[2]))))


def test_a_member_that_is_not_text_or_too_large_is_named(tmp_path):
    path = shard(tmp_path / "0.tar", names([0]), lambda name: b"\xff" * 9 if "py" in name else b"")
    with pytest.raises(fl.StorageError, match=r"0\.tar, the member 'b_0\.py' is not text.*encoding=None"):
        Ptar([path], SCHEMA).get_next()
    with pytest.raises(fl.StorageError, match=r"'b_0\.py' is over max_record_bytes"):
        Ptar([path], SCHEMA, max_record_bytes=8).get_next()


def test_a_shard_with_nothing_of_the_schema_is_named(tmp_path, caplog):
    assert list(Ptar([shard(tmp_path / "odd.tar", ["a.md"]), shard(tmp_path / "b.tar", names([0]))], SCHEMA)) == [
        group(0)
    ]
    assert {"odd.tar" in message for message in caplog.messages} == {True}
