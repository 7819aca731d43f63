import json
import random

import pytest
from format_suite import FormatSuite
from formats.texts import assert_refused, rows_of, use_blocks_of

import feedline as fl


class TestSuite(FormatSuite):
    suffix = ".json"

    def write(self, path, count, size=8):
        samples = [{"id": n, "text": '",]' + "x" * size} for n in range(count)]
        path.write_text(json.dumps(samples, indent=1))
        return samples


def any_value(rng, depth=3):
    kind = rng.randrange(5 if depth else 3)
    if kind == 0:
        return rng.choice([None, True, 2**70, 0.5, float("nan")])
    if kind < 3:
        return "".join(rng.choices([*'"\\,[]{}\n é', "\\" * 5], k=rng.randrange(7)))
    members = [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return members if kind == 3 else {str(any_value(rng, 0)): member for member in members}


@pytest.mark.parametrize("block", [3, 16, 1 << 20])
@pytest.mark.parametrize("style", [{"separators": ",:"}, {"ensure_ascii": False}, {"indent": 2}])
def test_elements_are_those_of_json_load(tmp_path, monkeypatch, block, style):
    use_blocks_of(block, monkeypatch)
    rng = random.Random(block)
    values = [any_value(rng) for _ in range(80)]
    text = "\ufeff \n" + json.dumps(values, **style) + "\n\n"
    assert repr(rows_of(tmp_path / "A.JSON", text.replace("\n", "\r\n"))) == repr(values)


@pytest.mark.parametrize("block", [3, 1 << 20])
def test_indented_objects_one_after_another(tmp_path, monkeypatch, block):
    use_blocks_of(block, monkeypatch)
    rng = random.Random(block)
    values = [{"a": any_value(rng)} for _ in range(40)]
    assert repr(rows_of(tmp_path / "a.json", "\n".join(json.dumps(v, indent=1) for v in values))) == repr(values)


@pytest.mark.parametrize(
    "text, rows",
    [
        ("", []),
        (" [ ]\n", []),
        ("[1, 2,]", [1, 2]),
        ("[[1], [2]]\n", [[1], [2]]),
        ('{"a": 1}\n{"a": 2}\n', [{"a": 1}, {"a": 2}]),
        ("[1, 2]\n[3]\n", [[1, 2], [3]]),
        ('{"data": [1]}', [{"data": [1]}]),
        ('{\n "data": [\n1]\n}', [{"data": [1]}]),
    ],
)
def test_what_people_call_json(tmp_path, text, rows):
    assert rows_of(tmp_path / "a.json", text) == rows


@pytest.mark.parametrize(
    "text, message",
    [
        ("[1, 2 3, 4]", "byte 3.*not JSON"),
        ("[1, 2", "ends before its array"),
        ("[1, 2,", "ends before its array"),
        ("[1, 2}", "must end the file"),
        ("[1] [2]", "must end the file"),
        ('{\n"a": 1\n}\n{\n"a":', "line 4.*not JSON"),
        ("[" * 203 + "]" * 203, "nested"),
        ("[" * 100_000, "nested"),
    ],
    ids=lambda value: value[:12],
)
def test_damage_is_named(tmp_path, text, message):
    assert_refused(tmp_path / "a.json", text, message)


def test_an_array_under_another_name(tmp_path):
    assert rows_of(tmp_path / "a.jsonl", "[\n1,\n2\n]", fl.JsonArray()) == [1, 2]
