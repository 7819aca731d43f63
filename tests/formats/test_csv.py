import csv
import io
import random

import pytest
from format_suite import FormatSuite
from formats.texts import assert_refused, rows_of, use_blocks_of

import feedline as fl


class TestSuite(FormatSuite):
    suffix = ".csv"
    shows_truncation = False

    def write(self, path, count, size=8):
        samples = [{"id": f"{n:05}", "text": 'é,"\n' + "x" * size} for n in range(count)]
        with open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["id", "text"], *(sample.values() for sample in samples)])
        return samples


ROWS = [{"id": "007", "name": "Zoë, M"}, {"id": "8", "name": "b"}]
SAVED_AS = {
    "clean": 'id,name\n007,"Zoë, M"\n8,b\n',
    "on Windows": '\ufeff"id","name"\r\n007,"Zoë, M"\r\n8,b',
    "on an old Mac": 'id,name\r007,"Zoë, M"\r8,b\r',
    "semicolons": "id;name\n007;Zoë, M\n8;b\n",
    "tabs": "id\tname\n007\tZoë, M\n8\tb\n",
    "bars": "id|name\n007|Zoë, M\n8|b\n",
    "a hint for Excel": "sep=;\nid;name\n007;Zoë, M\n8;b\n",
    "empty rows": '\n,\nid,name\n\n007,"Zoë, M"\n,\n \n8,b\n\n',
    "empty columns": 'id,,name,,\n007,,"Zoë, M",,\n8,,b,,\n',
    "spaces after commas": 'id, name\n007, "Zoë, M"\n8, b\n',
    "spaces around names": ' id,name \n007,"Zoë, M"\n8,b\n',
}


@pytest.mark.parametrize("name", ["A.CSV", "a.tsv"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(tmp_path, name, way):
    assert rows_of(tmp_path / name, SAVED_AS[way]) == ROWS


@pytest.mark.parametrize("block", [3, 64, 1 << 20])
@pytest.mark.parametrize("delimiter", [",", "\t", ", "])
@pytest.mark.parametrize("odd_cells", [[], ['5" disk', 'a""', "\0", "\1"]])
def test_cells_are_those_of_the_csv_module(tmp_path, monkeypatch, block, delimiter, odd_cells):
    use_blocks_of(block, monkeypatch)
    rng = random.Random(block)

    def cell():
        quoted = '"' + "".join(rng.choices(['""', ",", "\t", "\n", "\r\n", "é", " "], k=rng.randrange(5))) + '"'
        return rng.choice([quoted, quoted, "", "a b", *odd_cells])

    lines = [["a", "b", "c"], *([cell(), str(n), cell()] for n in range(100))]
    text = "".join(delimiter.join(line) + rng.choice(["\n", "\r\n"]) for line in lines)
    peer = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter[0], skipinitialspace=len(delimiter) > 1)
    assert rows_of(tmp_path / "a.csv", text) == list(peer)


def test_a_column_that_changes_type_late_stays_text(tmp_path):
    cells = [*map(str, range(5000)), "007", "NaN", str(2**64), "1.50", "many"]
    assert rows_of(tmp_path / "a.csv", "\n".join(["x", *cells])) == [{"x": cell} for cell in cells]


def test_types(tmp_path):
    text = f"i,f,b,s\n{2**64},NaN,TRUE,007\n3.0,1e3,0,NA\n,n/a,,\n 4 ,2,false,1\n"
    rows = rows_of(tmp_path / "a.csv", text, fl.Csv({"i": int, "f": float, "b": bool}))
    assert repr([tuple(row.values()) for row in rows]) == repr(
        [(2**64, float("nan"), True, "007"), (3, 1000.0, False, "NA"), (None, None, None, ""), (4, 2.0, False, "1")]
    )


def test_typed_columns_batch_into_arrays(tmp_path):
    (path := tmp_path / "a.csv").write_text("n;x;s\n1;1,5;a\n2;2;b\n")
    (batch,) = fl.read(path, fl.Csv({"n": int, "x": float}, decimal=",")).batch(2)
    assert (batch["n"].tolist(), batch["x"].tolist(), batch["s"]) == ([1, 2], [1.5, 2.0], ["a", "b"])


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("a,b\n1,2\n3\n4,5,6\n", {}, "line 3.*1 cells"),
        ('a,b\n"1\n",2\n3,"4\n5,6\n', {}, "line 4.*quotes"),
        ('a\tb\n"So" I said\t1\n', {}, "line 2.*quoted=False"),
        ("a,a\n1,2\n", {}, "two columns are named 'a'"),
        ("a,b;c\n1,2;3\n", {}, "delimiter could be"),
        ("Report\na,b\n1,2\n", {}, "skip_rows"),
        ("Report\na;b\n1;2\n", {}, "skip_rows"),
        ("Report,\na,b\n1,2\n", {}, "skip_rows"),
        ("Group,,Other\na,b,c\n", {}, "column 2.*skip_rows"),
        ("a\n1\n", {"types": {"A": int}}, r"columns are \['a'\]"),
        ("a\n1\n1.5\n", {"types": {"a": int}}, "line 3.*'1.5' in column 'a'"),
        ("a\n1_0\n", {"types": {"a": int}}, "'1_0'"),
        ("a;b\n1,5;2\n", {"types": {"a": float}}, "decimal="),
        ("a;b\n1.234;2\n", {"types": {"a": float}, "decimal": ","}, "'1.234'"),
        (b"a,b\n1,\xeb\n", {}, "line 2.*encoding="),
    ],
)
def test_damage_and_ambiguity_are_named(tmp_path, text, options, message):
    assert_refused(tmp_path / "a.csv", text, message, fl.Csv(**options))


@pytest.mark.parametrize(
    "text, options, row",
    [
        ("Report\n\nof May\na;b\n1;2\n", {"skip_rows": 2}, {"a": "1", "b": "2"}),
        ("1;2,5\n", {"names": ["a", "b"], "delimiter": ";"}, {"a": "1", "b": "2,5"}),
        ("1, x\n", {"names": ["a", "b"]}, {"a": "1", "b": "x"}),
        ('a\tb\n"So\t1\n', {"quoted": False}, {"a": '"So', "b": "1"}),
        (b"a,b\n1,\xeb\n", {"encoding": "cp1252"}, {"a": "1", "b": "ë"}),
        ("a, in m;b\n1;2\n", {}, {"a, in m": "1", "b": "2"}),
        (",a\n0,1\n", {}, {"": "0", "a": "1"}),
        ('a\n""\n', {}, {"a": ""}),
    ],
)
def test_options_and_unusual_headers(tmp_path, text, options, row):
    assert rows_of(tmp_path / "a.csv", text, fl.Csv(**options)) == [row]


def test_a_long_cell_needs_no_change_to_the_csv_module(tmp_path):
    cell = 'x"' * 100_000
    assert rows_of(tmp_path / "a.csv", f"a\n{cell}\n") == [{"a": cell}]
    assert csv.field_size_limit() < len(cell)


def test_each_file_has_its_own_header(tmp_path):
    for number, text in enumerate(["a,b\n1,2\n", "", "b;a\n4;3\n", "a,b\n", "a,b\n5,6\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
    rows = [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}, {"a": "5", "b": "6"}]
    assert list(fl.read(tmp_path)) == list(fl.stream(tmp_path, parallel=1)) == rows
    assert list(fl.read(tmp_path).batch(3)) == [{"a": ["1", "3", "5"], "b": ["2", "4", "6"]}]


@pytest.mark.parametrize(
    "options", [{"types": {"a": list}}, {"delimiter": "::"}, {"decimal": "x"}, {"names": "a"}, {"skip_rows": -1}]
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError)):
        fl.Csv(**options)
