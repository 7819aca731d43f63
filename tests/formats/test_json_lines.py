import json
import random

import pytest
from format_suite import FormatSuite
from formats.texts import assert_refused, rows_of, use_blocks_of

import feedline as fl


class TestSuite(FormatSuite):
    suffix = ".jsonl"

    def write(self, path, count, size=8):
        samples = [{"id": n, "text": "é" + "x" * size} for n in range(count)]
        path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
        return samples


LINES = [
    '{"text": "a\u2028b\x85c", "id": "007"}',
    '{"big": 18446744073709551617, "low": -9223372036854775809}',
    '{"x": NaN, "y": -Infinity, "z": 1e999}',
    '{"half": "\\ud83d", "twice": 1, "twice": 2.0}',
    ' [1, "a"]\t',
    "null",
    '{"id": "now text"}',
]


@pytest.mark.parametrize("block", [5, 64, 1 << 20])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n\r\n \t\r\n"])
def test_case_40_each_row_is_json_loads_of_its_line(tmp_path, monkeypatch, block, ending):
    use_blocks_of(block, monkeypatch)
    assert repr(rows_of(tmp_path / "A [1].JSONL", "\ufeff" + ending.join(LINES))) == repr(list(map(json.loads, LINES)))


def test_numbers_are_exact_in_the_fast_parser(tmp_path):
    rng = random.Random(0)
    wholes = [rng.randrange(-(10**digits), 10**digits) for digits in range(17, 23) for _ in range(200)]
    lines = [f'{{"i": {n}, "f": 0.{abs(n)}e{rng.randrange(-330, 300)}}}' for n in wholes]
    assert repr(rows_of(tmp_path / "a.ndjson", "\n".join(lines))) == repr(list(map(json.loads, lines)))


def test_files_joined_with_their_byte_order_marks(tmp_path):
    assert rows_of(tmp_path / "a.jsonl", '\ufeff{"a": 1}\n\ufeff{"a": 2}\n') == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    "bad, message",
    [
        (b'{"a": 1,}', "not JSON"),
        (b'{"a": 1}{"a": 2}', "not JSON"),
        (b'{"a": {}\n}\n{"a": 1}{"a": 2}', "fl.JsonArray"),
        (b"// note", "not JSON"),
        (b'{"a": "\xe9"}', "0xe9.*UTF-8"),
    ],
)
def test_a_damaged_line_is_named_after_the_rows_before_it(tmp_path, bad, message):
    assert_refused(path := tmp_path / "a.jsonl", b'{"a": 0}\n\n' + bad + b'\n{"a": 3}\n', f"line 3.*{message}")
    assert next(iter(fl.stream(path))) == fl.read(path)[0] == {"a": 0}
    assert fl.read(path)[-1] == {"a": 3}


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize("depth", [201, 100_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    assert_refused(tmp_path / "a.jsonl", f"{{}}\n{nested(depth)}\n", "line 2.*nested.*max_depth")


def test_nesting_up_to_the_limit_reaches_the_caller_from_a_process(tmp_path):
    path = tmp_path / "a.jsonl"
    assert rows_of(path, nested(300), fl.JsonLines(max_depth=300)) == [json.loads(nested(300))]
    path.write_text(nested(200))
    with fl.Loader(fl.read(path), workers=1, method="process") as loader:
        assert list(loader) == [json.loads(nested(200))]
