"""Runs docs/datapipes.md: its code blocks, and each row of a table that has a result."""

import ast
import bz2
import gzip
import hashlib
import lzma
import re
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import epochs, write_tar

import feedline as fl

PAGE = (Path(__file__).parents[1] / "docs" / "datapipes.md").read_text(encoding="utf-8")
NAMES, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TABLE = [line[2:-2].split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
ROWS = [row for row in TABLE if len(row) == 3]
LINES = b"a\nb\n"

# Of torchdata 0.9.0, with those that it takes from torch. A class stands for an operator with no functional name.
OPERATORS = """
    Adapter CacheTimeout CheckpointableReadingServiceInterface DataLoader2 DataLoader2Iterator DistributedReadingService
    HuggingFaceHubReader InProcessReadingService IterDataPipe IterableWrapper MapDataPipe MultiProcessingReadingService
    PauseIteration PrototypeMultiProcessingReadingService ReadingServiceInterface SampleMultiplexer Sampler
    SequenceWrapper SequentialReadingService Shuffle ShuffleSpec add_index async_map_batches batch bucketbatch
    check_hash collate concat cycle dataframe decompress demux drop end_caching enumerate extract filter flatmap flatten
    fork from_state fullsync groupby header in_batch_shuffle in_memory_cache limit lines_to_paragraphs list_files
    list_files_by_ais list_files_by_fsspec list_files_by_iopath list_files_by_s3 load_files_by_ais load_files_by_s3
    load_from_bz2 load_from_rar load_from_tar load_from_tfrecord load_from_xz load_from_zip load_parquet_as_df
    load_state_dict map map_batches max_token_bucketize mux mux_longest on_disk_cache open_files open_files_by_fsspec
    open_files_by_iopath parse_csv parse_csv_as_dict parse_json_files pause pin_memory prefetch random_split
    read_from_gdrive read_from_http read_from_remote read_from_stream readlines repeat resume round_robin_demux
    routed_decode rows2columnar save_by_fsspec save_by_iopath save_to_disk seed set_length shard_expand sharding_filter
    sharding_round_robin_dispatch shuffle shuffled_flatmap shutdown slice state_dict threadpool_map to_iter_datapipe
    to_map_datapipe trace_as_dataframe unbatch unzip webdataset zip zip_longest zip_with_iter zip_with_map
"""


def code(cell):
    return re.findall("`(.+?)`", cell)


def shown(value):
    """As the page writes it: datasets, loaders and arrays become lists."""
    if isinstance(value, fl.Loader):
        with value:
            return shown(list(value))
    if isinstance(value, dict):
        return {key: shown(member) for key, member in value.items()}
    if isinstance(value, (list, fl.Dataset)):
        return list(map(shown, value))
    if isinstance(value, tuple):
        return tuple(map(shown, value))
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the page reads."""
    folder = tmp_path_factory.mktemp("datapipes")
    (folder / "texts").mkdir()
    for name, content in {
        "texts/0.txt": LINES,
        "texts/1.txt": b"c\n",
        "rows.csv": b"id,x\na,1\n",
        "rows.json": b'[{"x": 1}, {"x": 2}]',
        "lines.txt.gz": gzip.compress(LINES),
        "lines.txt.xz": lzma.compress(LINES),
        "lines.txt.bz2": bz2.compress(LINES),
    }.items():
        (folder / name).write_bytes(content)
    write_tar(folder / "shard.tar", [{"__key__": "a", "cls": b"7", "txt": b"cat"}])
    with zipfile.ZipFile(folder / "shard.zip", "w") as archive:
        archive.writestr("a.cls", "7")
        archive.writestr("a.txt", "cat")
    pq.write_table(pa.table({"id": ["a", "b"], "x": [1, 2]}), folder / "rows.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(folder / "indexes"))
        fl.write(fl.source([{"id": "a", "x": 1}]), folder / "rows.tfrecord")
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def names(folder, url, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"url": url, "checksums": {"0.txt": f"sha256:{hashlib.sha256(LINES).hexdigest()}"}}
    exec(NAMES, names)
    return names


def test_every_operator_has_a_row():
    assert {name for row in TABLE for name in code(row[0])} == set(OPERATORS.split())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0].replace("`", ""))
def test_a_line_gives_what_the_page_says(row, names):
    result = eval(code(row[1])[0], names)
    assert shown(result) == ast.literal_eval(row[2].strip("`"))
    if isinstance(result, fl.Dataset):
        fl.testing.assert_resumable(result, ways=[{"workers": 2, "method": "thread"}])


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_passes_its_own_assertions(example, names):
    assert "assert" in example
    exec(example, names)


def test_branches_share_their_order_and_draws():
    trunk = fl.range(20).shuffle(0).random_map(lambda x, rng: (x, rng.random()), 0).filter(lambda x: x[0] % 3)
    for epoch in epochs(fl.zip(trunk.map(lambda x: x), trunk), 2):
        assert [one for one, _ in epoch] == [other for _, other in epoch] != []


def test_a_generator_object_cannot_be_branched():
    once = fl.iterate(x for x in range(4))
    with pytest.raises((ValueError, RuntimeError), match="only once"):
        list(fl.zip(once, once.map(str)))


def test_the_line_for_check_hash_refuses_another_hash(names):
    (line,) = (code(row[1])[0] for row in ROWS if row[0] == "`check_hash`")
    with pytest.raises(fl.StorageError, match="checksum"):
        list(eval(line, names | {"checksums": {"0.txt": "sha256:" + "0" * 64}}))


def test_a_filled_cache_spares_a_branch_the_work():
    calls = []
    trunk = fl.range(6).map(lambda x: calls.append(x) or x).cache()
    assert [list(trunk.filter(lambda x, n=n: x % 2 == n)) for n in range(2)] == [[0, 2, 4], [1, 3, 5]]
    assert calls == list(range(6))
